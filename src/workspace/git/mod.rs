//! Reads the repositories in a share, which a guest can write: no program is run, and no object is taken on trust.

pub(crate) mod authorship;
pub mod config;
mod index;
pub mod integrity;
mod layout;
pub mod ref_store;
pub mod refs;
pub mod reftable;
mod repository;
mod store;
pub mod text_merge;

pub use authorship::RECORD;
pub use config::hash_kind;
pub use index::{Files, Index, Staged};
pub use layout::{common_folder, git_folders, pointer_target, reflog_of};
pub use repository::{Repositories, Repository, Worktree, top_of};
pub use store::{Difference, Entry, Store, Tree, Walk};

/// A larger index, reflog or `packed-refs` is treated as any other file.
pub const MAX_FILE: u64 = 256 << 20;

/// The longest path, or name of a ref, that git on Linux can use.
pub const MAX_PATH: usize = 4096;
