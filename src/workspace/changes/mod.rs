//! What a guest has done to its shares, and how to show it, let it through or take it back.
//!
//! All of it is in one folder: an event log (`ledger.jsonl`), and a blob store (`vault/`) with the files that the log
//! names. The file server adds to it through `steps` and `held`. Commands plan with `undo`, `git` and `apply`, and act
//! through `execute`.

mod accept;
mod apply;
mod blob_store;
mod blobs;
mod dotenv_merge;
mod entry;
mod event_log;
mod execute;
mod flusher;
mod git;
mod held;
mod migrate;
mod moved_folders;
mod opened;
mod outcome;
mod owners;
mod patch;
mod placeholders;
mod plan;
mod recorder;
mod report;
mod retention;
mod state;
mod steps;
mod tail;
#[cfg(test)]
mod tests;
mod undo;
mod undo_hunks;
mod versions;

pub use accept::Accepted;
pub use blob_store::Object;
pub use entry::Shown;
pub use event_log::{Event, OverlayEntry, OverlayKind, Shortage, beneath};
pub use held::{Effect, HeldCommits, Pointer};

pub use moved_folders::Renames;
pub use outcome::{Applied, Conflict};
pub use owners::Owner;
pub use patch::{CONTEXT, FileChange, FilePatch, Hunk, LineDiff, Omission, PatchFormat, pair_renames};
pub use report::{Change, ChangeKind, Changes, Runs, is_chosen};
pub use retention::Retention;
pub use state::{ReplacedBy, Stamp};
pub use steps::Intent;
pub use tail::{EventTail, FileEvent};

pub use undo::{Scope, Undone};
pub use undo_hunks::Selection;
pub use versions::KeptVersion;

use crate::git::Repositories;
use crate::guard::Rules;
use crate::identity::Fingerprint;
use crate::mask;
use crate::path_key::PathKey;
use crate::rooted_dirs::RootedDirs;
use blob_store::BlobStore;
use event_log::EventLog;
use flusher::Flusher;
use git::PackedCache;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::PathBuf;
use steps::Writing;

/// Records what is done to the shares, for undo. It has the shares and the rules about them too.
pub struct Recorder {
    pub folders: RootedDirs,
    pub event_log: EventLog,
    pub blob_store: BlobStore,
    pub rules: Rules,
    /// The open steps that this process is making.
    writing: HashMap<PathKey, Writing>,
    packed: PackedCache,
    flusher: Flusher,
    repositories: Repositories,
    mask_cache: mask::Cache,
    unscanned: Unscanned,
    /// The held files that the guest has open to write.
    pub being_written: HashSet<PathKey>,
    /// The held refs that the guest's git believes it has packed. It deletes their files next, which must stay.
    pub left_loose: HashSet<PathBuf>,
    /// For each ref that is held, the commit to which this process has given a ref of its own.
    kept_commits: HashMap<PathKey, gix::ObjectId>,
    /// By git folder, its folder of packs as it was when what is held there was last checked.
    packs_seen: HashMap<PathBuf, Option<Fingerprint>>,
    pub effects: Vec<Effect>,
    is_locked: bool,
    has_own_scan: bool,
}

/// What this process has let land, and the scan may not know yet.
#[derive(Default)]
struct Unscanned {
    /// The files that triggers run.
    references: Vec<PathBuf>,
    /// The top of each git folder's worktree.
    worktrees: BTreeMap<PathBuf, PathBuf>,
}
