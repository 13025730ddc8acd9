//! Starts and stops sandboxes as processes on this host.

pub mod ports;
pub mod start;
pub mod stop;
