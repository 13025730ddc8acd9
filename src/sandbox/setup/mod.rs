//! The steps that a command runs in a guest once that has started.

pub mod dotfiles;
pub mod env_placeholders;
pub mod kit_startup;
pub mod project_commands;
pub(crate) use dotfiles::copy_dotfiles;
pub use env_placeholders::place_env_placeholders;
pub(crate) use kit_startup::run_kit_startup;
pub(crate) use project_commands::run_project_setup;
