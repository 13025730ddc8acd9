//! Finds what git already has of a work file, since there is no point in hiding that.

use super::{Masks, Replacement, Visibility, is_checkout_of};
use crate::git::{Entry, Tree, Worktree};
use gix::bstr::ByteSlice;
use gix::objs::Kind;
use gix::objs::tree::EntryKind;
use sbx_base::sync::lock;
use sbx_secret_scan::FileKind;
use std::collections::{BTreeSet, HashMap};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A larger file with a credential's name is hidden, even if it is committed.
pub const MAX_COMPARED: u64 = 16 << 20;
const TRUSTED_FOR: Duration = Duration::from_secs(1);

/// Each folder's entries in the user's last commit.
#[derive(Default)]
pub struct Listings {
    by_folder: HashMap<Vec<u8>, Option<Arc<Tree>>>,
    /// By git folder: that commit's tree.
    roots: HashMap<PathBuf, Option<gix::ObjectId>>,
    since: Option<Instant>,
}

impl Masks<'_> {
    /// The entry for `path` in the user's own commit that its worktree is on, or that guests have built on.
    fn committed_entry(&self, path: &Path, afresh: bool) -> Option<Entry> {
        let mut listings = lock(&self.cache.tracked);
        if afresh || listings.since.is_none_or(|since| since.elapsed() > TRUSTED_FOR) {
            *listings = Listings { since: Some(Instant::now()), ..Listings::default() };
        }
        let Listings { by_folder, roots, .. } = &mut *listings;
        // Every first lookup comes here, and to take a `Path` apart costs more than the rest.
        let (folder, name) = path.as_os_str().as_bytes().rsplit_once_str("/")?;
        let mut list = || {
            let worktree = self.worktree_of(path)?;
            let Worktree { repository, git, .. } = &worktree;
            let root = roots.entry(git.clone()).or_insert_with(|| {
                let base = *repository.bases(self.folders, repository.head(self.folders, git)?).first()?;
                repository.store.tree_of(Some(base))
            });
            let entry = repository.store.entry((*root)?, worktree.name_of(path.parent()?)?);
            repository.store.tree(entry.filter(Entry::is_tree)?.id)
        };
        if !by_folder.contains_key(folder) {
            by_folder.insert(folder.into(), list());
        }
        by_folder.get(folder)?.as_ref()?.get(name.as_bstr()).copied().filter(|entry| !entry.is_tree())
    }

    /// Whether the user has committed some version of it. A guest's own `git add` counts for nothing.
    pub fn is_tracked(&self, path: &Path, afresh: bool) -> bool {
        self.committed_entry(path, afresh).is_some()
    }

    /// What the guest's git has staged at `path`.
    fn staged_entry(&self, worktree: &Worktree, path: &Path) -> Option<Entry> {
        match self.guests_index(worktree) {
            Some(index) if !index.is_sparse => index.entry(worktree.name_of(path)?),
            _ => self.committed_entry(path, false),
        }
    }

    pub(super) fn is_in_index(&self, path: &Path) -> bool {
        self.worktree_of(path).and_then(|worktree| self.staged_entry(&worktree, path)).is_some()
    }

    pub(super) fn is_committed(&self, worktree: &Worktree, path: &Path, content: &[u8]) -> bool {
        let Some(name) = worktree.name_of(path) else { return false };
        let ids = [content, &content.replace("\r\n", "\n")].map(|bytes| worktree.store().id_of(Kind::Blob, bytes));
        let kinds = [EntryKind::Blob, EntryKind::BlobExecutable];
        let mut entries =
            BTreeSet::from_iter(ids).into_iter().flatten().flat_map(|id| kinds.map(|kind| Entry { kind, id }));
        entries.any(|entry| worktree.repository.is_committed(self.folders, name, entry))
    }

    /// Whether `content` has a secret that the user's committed version of that file has not. `None` if there is none.
    pub(super) fn adds_secret(&self, worktree: &Worktree, path: &Path, kind: FileKind, content: &[u8]) -> Option<bool> {
        let committed = self.committed_entry(path, true)?;
        Some(kind.is_suspect() && kind.adds_secret(&worktree.store().blob(committed.id).unwrap_or_default(), content))
    }

    /// For a file that holds a credential. `None` if git has no version of it to go by.
    pub(super) fn visibility_by_git(&self, path: &Path, kind: FileKind, content: &[u8]) -> Option<Visibility> {
        let worktree = self.worktree_of(path)?;
        if self.adds_secret(&worktree, path, kind, content) == Some(false)
            || self.is_committed(&worktree, path, content)
        {
            return Some(Visibility::Shown);
        }
        // The guest can read this blob anyway, whoever staged it. With anything else there, it would commit a change.
        let staged = self.staged_entry(&worktree, path).filter(|entry| entry.kind != EntryKind::Link)?;
        let blob = worktree.store().blob(staged.id).filter(|_| !self.hides_object(&worktree.repository, staged.id))?;
        Some(if is_checkout_of(content, &blob) {
            Visibility::Shown
        } else {
            Visibility::Replaced(Replacement::Staged, blob.into())
        })
    }
}
