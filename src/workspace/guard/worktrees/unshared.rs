//! Compares indexes and commits in the part of a worktree that the guest cannot write.

use super::checkout::Checkout;
use crate::rooted_dirs::RootedDirs;
use anyhow::{Result, ensure};
use gix::ObjectId;
use gix::index::entry::{Flags, Mode};
use gix::objs::FindExt;
use gix::objs::tree::EntryKind;
use rustix::fs::FileType;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const MAX_ALLOCATION: usize = 512 << 20;
/// A few small trees can name one another so often that a walk would never end.
const MAX_TREES: usize = 100_000;

/// What an index says of a file, without the times and sizes that any `git status` may refresh.
#[derive(PartialEq)]
struct Staged {
    path: PathBuf,
    mode: Mode,
    id: ObjectId,
    flags: Flags,
}

type Tree = BTreeMap<OsString, (EntryKind, ObjectId)>;

pub struct UnsharedFiles<'a> {
    pub folders: &'a RootedDirs,
    pub checkout: &'a Checkout,
    pub shared: &'a [PathBuf],
}

impl UnsharedFiles<'_> {
    fn contains(&self, path: &Path) -> bool {
        !self.shared.iter().any(|shared| path.starts_with(shared))
    }

    fn hash(&self) -> gix::hash::Kind {
        match self.checkout.setting(self.folders, "extensions.objectformat").as_deref() {
            Some("sha256") => gix::hash::Kind::Sha256,
            _ => gix::hash::Kind::Sha1,
        }
    }

    fn staged(&self, index: &Path) -> Result<Vec<Staged>> {
        let Some(found) = self.folders.metadata(index)? else { return Ok(Vec::new()) };
        ensure!(found.kind() == FileType::RegularFile, "the index is not a file");
        let options = gix::index::decode::Options {
            thread_limit: Some(1),
            alloc_limit_bytes: Some(MAX_ALLOCATION),
            ..Default::default()
        };
        let index = gix::index::File::at(index, self.hash(), true, options)?;
        let meaningful = Flags::STAGE_MASK | Flags::ASSUME_VALID | Flags::INTENT_TO_ADD | Flags::SKIP_WORKTREE;
        let entries = index.entries().iter().map(|entry| Staged {
            path: OsStr::from_bytes(entry.path(&index)).into(),
            mode: entry.mode,
            id: entry.id,
            flags: entry.flags & meaningful,
        });
        Ok(entries.filter(|entry| self.contains(&entry.path)).collect())
    }

    /// Whether the index at `new` says the same of these files as the present one.
    pub fn is_kept_by_index(&self, new: &Path) -> Result<bool> {
        Ok(self.staged(new)? == self.staged(&self.checkout.admin.join("index"))?)
    }

    /// Whether moving HEAD from `old` to `new` changes none of these files, but to what the user has staged.
    pub fn is_kept_by_commit(&self, old: &[u8], new: &[u8]) -> Result<bool> {
        let options = gix::odb::store::init::Options {
            alloc_limit_bytes: Some(MAX_ALLOCATION),
            // The file server may not ask for its own.
            current_dir: Some("/".into()),
            ..Default::default()
        };
        let objects = gix::odb::at_opts(self.checkout.common.join("objects"), self.hash(), None, options)?;
        let root = |commit: &[u8]| {
            anyhow::Ok(objects.find_commit_iter(&ObjectId::from_hex(commit)?, &mut Vec::new())?.tree_id()?)
        };
        let staged = self.staged(&self.checkout.admin.join("index"))?;
        let staged = BTreeMap::from_iter(staged.into_iter().map(|entry| {
            let file = entry.mode.to_tree_entry_mode().map(|mode| (mode.kind(), entry.id));
            (entry.path, file)
        }));

        let mut pending = vec![(PathBuf::new(), Some(root(old)?), Some(root(new)?))];
        for _ in 0..MAX_TREES {
            let Some((folder, old, new)) = pending.pop() else { return Ok(true) };
            let old = read_tree(&objects, old)?;
            let new = read_tree(&objects, new)?;
            for name in BTreeSet::from_iter(old.keys().chain(new.keys())) {
                let path = folder.join(name);
                let sides = [old.get(name).copied(), new.get(name).copied()];
                if sides[0] == sides[1] || !self.contains(&path) {
                    continue;
                }
                let [old_file, new_file] = sides.map(|side| side.filter(|(kind, _)| *kind != EntryKind::Tree));
                if old_file != new_file && new_file != staged.get(&path).copied().flatten() {
                    return Ok(false);
                }
                let [old_tree, new_tree] =
                    sides.map(|side| side.filter(|(kind, _)| *kind == EntryKind::Tree).map(|(_, id)| id));
                if old_tree != new_tree {
                    pending.push((path, old_tree, new_tree));
                }
            }
        }
        Ok(false)
    }
}

fn read_tree(objects: &gix::odb::Handle, id: Option<ObjectId>) -> Result<Tree> {
    // Git knows the empty tree without storing it.
    let Some(id) = id.filter(|id| !id.is_empty_tree()) else { return Ok(Tree::new()) };
    let mut buffer = Vec::new();
    let entries = objects.find_tree(&id, &mut buffer)?.entries;
    let named =
        entries.iter().map(|entry| (OsStr::from_bytes(entry.filename).into(), (entry.mode.kind(), entry.oid.into())));
    Ok(named.collect())
}
