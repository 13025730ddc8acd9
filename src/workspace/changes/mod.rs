//! What a guest has done to its shares, and how to show it, let it through or take it back.
//!
//! All of it is in one folder: a ledger of events, and a vault with the files that the ledger names.
//! The file server adds to it through `record`. Commands plan with `undo`, `git` and `apply`, and act through `replace`.

mod apply;
mod blobs;
mod entry;
mod feed;
mod flusher;
mod git;
mod hold;
mod journal;
mod ledger;
mod merge;
mod migrate;
mod plan;
mod record;
mod rekey;
mod replace;
mod report;
mod retention;
mod stand_in;
mod state;
#[cfg(test)]
mod tests;
mod undo;
mod vault;
mod versions;

pub use apply::Applied;
pub use feed::{Deed, Feed};
pub use hold::{Effect, HeldCommits, Pointer};
pub use journal::Journal;
pub use ledger::{Event, Shadow, ShadowKind, Shortage, beneath};
pub use merge::text as merge_lines;
pub use plan::Conflict;
pub use record::Intent;
pub use rekey::Renames;
pub use report::{Change, ChangeKind, Changes, Runs, Shown, is_chosen};
pub use retention::Retention;
pub use state::{ReplacedBy, Stamp};
pub use undo::{Scope, Undone};
pub use vault::{Object, land, write_file};
pub use versions::KeptVersion;
