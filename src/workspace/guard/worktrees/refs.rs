//! Resolves refs from their files, as they are or as they would be after one change.

use crate::rooted_dirs::RootedDirs;
use gix::bstr::ByteSlice;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const MAX_REF_BYTES: u64 = 4096;
const MAX_PACKED_BYTES: u64 = 512 << 20;
/// Git's own limit.
const MAX_SYMBOLIC_DEPTH: usize = 5;

pub struct Refs<'a> {
    folders: &'a RootedDirs,
    common: &'a Path,
    /// A file, and the one that is read in its place, if any.
    replaced: Option<(&'a Path, Option<&'a Path>)>,
}

impl<'a> Refs<'a> {
    pub fn new(folders: &'a RootedDirs, common: &'a Path) -> Self {
        Self { folders, common, replaced: None }
    }

    pub fn replacing(self, file: &'a Path, source: Option<&'a Path>) -> Self {
        Self { replaced: Some((file, source)), ..self }
    }

    pub fn packed(&self) -> PathBuf {
        self.common.join("packed-refs")
    }

    fn read(&self, file: &Path, limit: u64) -> Option<Vec<u8>> {
        let file = match self.replaced {
            Some((replaced, source)) if replaced == file => source?,
            _ => file,
        };
        self.folders.read(file, limit).ok()
    }

    fn file_of(&self, name: &[u8]) -> Option<PathBuf> {
        let name = name.trim_ascii();
        name.starts_with(b"refs/").then(|| self.common.join(OsStr::from_bytes(name)))
    }

    /// A worktree's HEAD, and the branch that it is rebasing.
    pub fn in_use_by(&self, admin: &Path) -> Vec<PathBuf> {
        let rebased = ["rebase-merge/head-name", "rebase-apply/head-name"]
            .into_iter()
            .filter_map(|name| self.file_of(&self.read(&admin.join(name), MAX_REF_BYTES)?));
        rebased.chain([admin.join("HEAD")]).collect()
    }

    /// `start`, and the file of each ref that it leads to. The last need not exist.
    pub fn chain(&self, start: &Path) -> Vec<PathBuf> {
        let target = |file: &PathBuf| self.file_of(self.read(file, MAX_REF_BYTES)?.strip_prefix(b"ref:")?);
        std::iter::successors(Some(start.to_owned()), target).take(MAX_SYMBOLIC_DEPTH + 1).collect()
    }

    pub fn reflog_of_branch(&self, file: &Path) -> Option<PathBuf> {
        let name = file.strip_prefix(self.common).ok().filter(|name| name.starts_with("refs"))?;
        Some(self.common.join("logs").join(name))
    }

    /// The text that should be its commit's id. `None` for a branch that does not exist.
    pub fn resolve(&self, start: &Path) -> Option<Vec<u8>> {
        let file = self.chain(start).pop()?;
        if let Some(loose) = self.read(&file, MAX_PACKED_BYTES) {
            return Some(loose.trim_ascii().into());
        }
        let name = file.strip_prefix(self.common).ok()?.as_os_str().as_bytes();
        let packed = self.read(&self.packed(), MAX_PACKED_BYTES)?;
        let mut rows = packed.lines().filter_map(|line| line.split_once_str(" "));
        rows.find(|(_, listed)| *listed == name).map(|(id, _)| id.into())
    }
}
