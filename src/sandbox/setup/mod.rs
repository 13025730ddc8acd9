//! The steps that a command runs in a guest once that has started.

pub mod dotfiles;
pub mod env_placeholders;
pub mod kit_startup;
pub mod project_commands;
