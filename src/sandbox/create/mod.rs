//! Turns flags, `sbx.toml`, `config.toml` and kits into a sandbox.

pub mod api_scope;
pub mod find_or_create;
pub mod new_sandbox;
pub mod options;
pub mod plan;
pub mod resolve_kits;
pub mod update;

pub use find_or_create::{RunningSandbox, find_or_create};
pub use options::{CreateOptions, GrantedScope, GuardOptions, network_rules};
pub use plan::{kits_and_image, policy_of_new};
pub use resolve_kits::{KitOptions, check_arguments, fill_in_arguments, get_approval, look_up_kit};
