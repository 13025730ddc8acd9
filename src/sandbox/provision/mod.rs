//! The files and environment variables that a guest is given.

pub mod git_config;
mod git_signing;
pub mod guest_config;
pub mod guest_defaults;
mod locale;
pub mod mcp_config;
pub(crate) use git_config::scan_context;
