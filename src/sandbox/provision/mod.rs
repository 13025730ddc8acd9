//! The files and environment variables that a guest is given.

pub mod git_config;
pub mod guest_config;
pub mod guest_defaults;
pub mod mcp_config;
pub(crate) use git_config::scan_context;
