//! Reads the repositories in a share, which a guest can write: no program is run, and no object is taken on trust.

mod authorship;
mod index;
pub mod integrity;
mod merge;
pub mod refs;
pub mod reftable;
mod repository;
mod store;
mod walk;

pub use authorship::RECORD;
pub use index::{Files, Index, Staged};
pub use repository::{
    Repositories, Repository, Worktree, common_folder, git_folders, hash_kind, pointer_target, top_of,
};
pub use store::{Difference, Entry, Tree};
pub use walk::Walk;

/// A larger index, reflog or `packed-refs` is treated as any other file.
pub const MAX_FILE: u64 = 256 << 20;

/// The longest path, or name of a ref, that git on Linux can use.
pub const MAX_PATH: usize = 4096;
