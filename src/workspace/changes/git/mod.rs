//! Undoes changes to a git folder by what its files mean, and not by their bytes.

mod checkout;
mod logs;
mod objects;
pub mod reflog;
mod refs;
mod repository;
mod staging;
mod undo;

pub use objects::Objects;
pub use refs::PackedCache;
pub use undo::Repositories;

use super::Recorder;
use crate::git::{Index, hash_kind};
use std::path::Path;

impl Recorder {
    /// `None` if it is damaged, or is sparse, and so does not list every file.
    pub(super) fn parse_index(&self, path: &Path, bytes: &[u8]) -> Option<Index> {
        let git = path.parent()?;
        Index::parse(bytes, hash_kind(&self.folders, git), &self.folders, git).filter(|index| !index.is_sparse)
    }
}
