//! The tracked files that differ from the last commit. No filter is run to find out, so one may be counted needlessly.

use super::{Repository, as_path};
use crate::rooted_dirs::RootedDirs;
use anyhow::Result;
use gix::objs::tree::EntryKind;
use rustix::fs::{FileType, OFlags};
use sbx_secret_scan::{FileKind, MAX_SCANNED};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

impl Repository {
    pub fn uncommitted(&self) -> Result<Vec<PathBuf>> {
        let Some(index) = self.git.try_index().map_err(|error| self.corrupt(error.into()))? else {
            return Ok(Vec::new());
        };
        let committed = self.head()?.map(|head| self.files(head)).transpose()?.unwrap_or_default();
        let mut committed: BTreeMap<_, _> = committed.into_iter().map(|(path, kind, id)| (path, (kind, id))).collect();
        let tree = RootedDirs::at(&self.top)?;
        let mut changed = Vec::new();
        for entry in index.entries() {
            let name = as_path(entry.path(&index));
            let path = self.top.join(as_path(entry.path(&index)));
            if entry.mode.is_sparse() {
                committed.retain(|inside, _| !inside.starts_with(name));
            }
            let then = committed.remove(name);
            if entry.mode.is_submodule() || entry.flags.contains(gix::index::entry::Flags::SKIP_WORKTREE) {
                continue;
            }
            let is_same = then.zip(tree.metadata(&path).unwrap_or_default()).is_some_and(|((then, id), now)| {
                let stat = entry.stat;
                let time = now.modified;
                let is_untouched = (stat.size, stat.mtime.secs, stat.mtime.nsecs)
                    == (now.size as u32, time.seconds as u32, time.nanoseconds);
                let hash = || {
                    gix::objs::compute_hash(id.kind(), gix::objs::Kind::Blob, &tree.read(&path, 64 << 20).ok()?).ok()
                };
                let has_same_mode =
                    then == EntryKind::Link || (then == EntryKind::BlobExecutable) == (now.mode & 0o100 != 0);
                (has_same_mode || self.git.config_snapshot().boolean("core.filemode") == Some(false))
                    && ((is_untouched && entry.id == id) || hash() == Some(id))
            });
            if !is_same {
                changed.push(name.to_owned());
            }
        }
        changed.extend(committed.into_iter().filter(|(_, (kind, _))| *kind != EntryKind::Commit).map(|(path, _)| path));
        changed.dedup();
        Ok(changed)
    }

    /// Whether the file has a secret that the last commit has not, and so would be kept from a guest that shares it.
    pub fn adds_secret(&self, name: &Path) -> bool {
        let kind = FileKind::of(name);
        let content = RootedDirs::at(&self.top).ok().and_then(|tree| tree.read(&self.top.join(name), MAX_SCANNED).ok());
        let Some(content) = content else { return kind.is_suspect() && self.top.join(name).is_file() };
        let committed = || {
            let entry = self.git.head_commit().ok()?.tree().ok()?.lookup_entry_by_path(name).ok()??;
            Some(entry.object().ok()?.detach().data)
        };
        kind.holds_credential(&content) && committed().is_none_or(|committed| kind.adds_secret(&committed, &content))
    }

    /// Writes `changes.tar` with those files as they are now, and `deleted` with the names of those that are no more.
    pub fn export_uncommitted(&self, names: &[PathBuf], source: &Path) -> Result<()> {
        let tree = RootedDirs::at(&self.top)?;
        let tracked = std::collections::HashSet::<PathBuf>::from_iter(super::tracked_files(&self.top));
        let mut archive = tar::Builder::new(File::create(source.join("changes.tar"))?);
        let mut deleted = File::create(source.join("deleted"))?;
        for (name, path) in names.iter().map(|name| (name, self.top.join(name))) {
            // After `git rm --cached`, the file that is still there is no longer tracked, and is not shown.
            let now = tree.metadata(&path)?.filter(|_| tracked.contains(&path));
            let mut header = tar::Header::new_gnu();
            header.set_mode(now.map_or(0, |now| u32::from(now.mode) & 0o777));
            header.set_mtime(now.map_or(0, |now| now.modified.seconds.max(0) as u64));
            header.set_size(0);
            match now.map(|now| (now.kind(), now.size)) {
                Some((FileType::RegularFile, size)) => {
                    header.set_size(size);
                    archive.append_data(
                        &mut header,
                        name,
                        std::io::Read::take(tree.open(&path)?.reopen(OFlags::RDONLY)?, size),
                    )?;
                }
                Some((FileType::Symlink, _)) => {
                    header.set_entry_type(tar::EntryType::Symlink);
                    archive.append_link(&mut header, name, as_path(&tree.read(&path, 0)?))?;
                }
                _ => deleted.write_all(&[name.as_os_str().as_bytes(), b"\0"].concat())?,
            }
        }
        Ok(archive.finish()?)
    }
}
