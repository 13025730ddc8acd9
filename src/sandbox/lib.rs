//! Sandboxes: what is stored about them, and how the other areas are wired together to run one.

pub mod access;
pub mod build;
pub mod client;
pub mod config;
mod context;
pub mod create;
pub mod diagnostics;
pub mod driver;
pub mod git;
#[cfg(test)]
mod history_tests;
pub mod machine;
pub mod model;
pub mod project;
pub mod provision;
pub mod removal;
mod rpc;
pub mod setup;
pub mod shares;
pub mod snapshot;
#[cfg(test)]
mod stored_formats;
pub mod supervisor;
pub mod transfer;

pub use access::agent_auth::{Purpose, exported_tokens};
pub use client::approval::{Approval, Choice};
pub use context::Environment;
pub use create::find_or_create::RunningSandbox;
pub use create::options::{CreateOptions, GuardOptions, wished_rules};
pub use create::resolve_kits::{KitOptions, check_arguments};
pub use diagnostics::disk_usage::Item;
pub use driver::stop::{Command, StopMode};
pub use model::folder_ids::Role;
pub use model::lease::Lease;
pub use model::limits::{Limit, Limits, Usage, check_disk_size};
pub use model::name::Name;
pub use model::snapshot_store::Shelf;
pub use model::spec::Spec;
pub use model::store::{Sandbox, Store};
pub use removal::remove::{Keep, RemoveError};
pub use removal::trash::TrashEntry;
pub use rpc::{Pids, Status, Unreachable};
pub use shares::relink::History;
pub use transfer::fetch::Fetch;

/// Runs `work` on this thread, which is thus the parent of any process that it starts.
pub fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(work);
    // A name lookup or a blocked write may never return.
    runtime.shutdown_background();
    result
}
