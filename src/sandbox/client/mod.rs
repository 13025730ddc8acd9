//! A command's requests to a running supervisor.

pub mod approval;
pub mod asking;
pub mod connection;
pub mod exec_capture;
pub mod exec_stream;
mod git_script;
mod listening_ports;
pub mod network_log;
pub mod ssh;
pub use approval::{answer_approval, approvals};
pub use connection::{announce_change, attached, exec, interrupted, measure, status};
pub(crate) use connection::{call, unreachable};
pub use exec_capture::{capture, capture_exec};
pub(crate) use exec_capture::{capture_command, flush_disk, run_within};
pub use exec_stream::spawn;
pub(crate) use git_script::{run_git, run_git_text};
pub use listening_ports::listening_ports;
pub use network_log::{read_network_log, rejected_keys, still_blocked};
