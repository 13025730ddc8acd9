//! The steps that a command runs in a guest once that has started.

pub mod dotfiles;
pub mod env_placeholders;
mod project_commands;
mod startup;
pub(crate) use dotfiles::copy_dotfiles;
pub use env_placeholders::place_env_placeholders;
pub(crate) use startup::run_startup;
