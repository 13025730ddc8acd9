//! Copies files and commits between a guest and the host.

pub mod cp;
pub mod fetch;
