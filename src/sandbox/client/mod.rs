//! A command's requests to a running supervisor.

pub mod approval;
pub mod exec_capture;
pub mod exec_stream;
pub mod ssh;
