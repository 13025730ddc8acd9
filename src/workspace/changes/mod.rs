//! What a guest has done to its shares, and how to show it, let it through or take it back.
//!
//! All of it is in one folder: a ledger of events, and a vault with the files that the ledger names.
//! The file server adds to it through `record`. Commands plan with `undo`, `git` and `apply`, and act through `replace`.

mod apply;
mod blob_store;
mod blobs;
mod entry;
mod event_log;
mod flusher;
mod git;
mod hold;
mod journal;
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
mod tail;
#[cfg(test)]
mod tests;
mod undo;
mod versions;

pub use apply::Applied;
pub use blob_store::{Object, land, write_file};
pub use event_log::{Event, Shadow, ShadowKind, Shortage, beneath};
pub use hold::{Effect, HeldCommits, Pointer};
pub use journal::Journal;
pub use merge::text as merge_lines;
pub use plan::Conflict;
pub use record::Intent;
pub use rekey::Renames;
pub use report::{Change, ChangeKind, Changes, Runs, Shown, is_chosen};
pub use retention::Retention;
pub use state::{ReplacedBy, Stamp};
pub use tail::{Feed, FileEvent};
pub use undo::{Scope, Undone};
pub use versions::KeptVersion;
