//! Turns flags, `sbx.toml`, `config.toml` and kits into a sandbox.

pub mod api_scope;
pub mod find_or_create;
pub mod new_sandbox;
pub mod options;
pub mod resolve_kits;
pub mod update;
