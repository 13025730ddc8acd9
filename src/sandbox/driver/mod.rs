//! Starts and stops sandboxes as processes on this host.

pub mod pause;
pub mod ports;
pub mod start;
pub mod stop;
pub use pause::{pause, pause_if_unused};
pub use ports::{publish, publish_same_port, published_ports, unpublish};
pub use start::{StartOptions, restart_for, start, start_with, while_running};
pub use stop::stop;
