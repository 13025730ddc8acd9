//! Sandboxes: what is stored about them, and how the other areas are wired together to run one.

pub mod access;
mod amend;
mod approval;
mod booted;
mod cloning;
mod console;
mod control;
mod copy;
mod create;
mod credentials;
mod draft;
pub mod env;
mod environment;
mod exits;
mod fetch;
mod fork;
mod governance;
mod grants;
mod guest;
pub mod health;
mod host_git;
mod imaging;
pub mod jobs;
mod launch;
mod layers;
mod lease;
mod leftovers;
mod lifecycle;
mod limits;
mod live;
mod locked;
mod login;
mod machine;
mod mcp;
mod memory;
#[cfg(test)]
mod model;
mod moved;
mod name;
mod obtain;
pub mod offer;
mod outfit;
mod parcel;
mod personal;
mod ports;
mod prepare;
pub mod process;
mod provision;
mod relink;
mod removal;
mod restore;
mod room;
mod setup;
mod sharing;
mod shelf;
mod siblings;
mod snapshot;
mod space;
mod spec;
pub mod ssh;
mod stacking;
mod stand_in;
mod startup;
pub mod stats;
mod store;
pub mod supervisor;
mod system_log;
mod template;
mod transfer;
mod trash;
mod unclean;
mod watched;
mod wishes;

pub use approval::{Approval, Choice};
pub use control::{Pids, Status, Unreachable};
pub use credentials::{Purpose, exported_tokens};
pub use environment::Environment;
pub use fetch::Fetch;
pub use lease::Lease;
pub use lifecycle::{Command, Urgency};
pub use limits::{Limit, Limits, Usage, check_disk_size};
pub use moved::Role;
pub use name::Name;
pub use obtain::Obtained;
pub use relink::History;
pub use removal::{Keep, RemoveError};
pub use shelf::Shelf;
pub use space::Item;
pub use spec::Spec;
pub use stacking::{KitWishes, check_arguments};
pub use store::{Sandbox, Store};
pub use trash::TrashEntry;
pub use wishes::{GuardWishes, Wishes, wished_rules};

/// Runs `work` on this thread, which is thus the parent of any process that it starts.
pub fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(work);
    // A name lookup or a blocked write may never return.
    runtime.shutdown_background();
    result
}
