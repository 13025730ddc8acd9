//! Lets a file into a repository's object store only if it is what its name says.
//!
//! Git writes one under a temporary name, and it is checked as it gets its own. Whatever else writes to such a name has
//! a version in the blob store, which is checked when it is closed. One that fails stays the guest's own.

use crate::changes::{Intent, OverlayEntry, OverlayKind, Recorder};
use crate::copy::{Durability, land};
use crate::git::integrity::{self, StoreFile};
use crate::mask::Visibility;
use rustix::fs::AtFlags;
use rustix::io::{Errno, Result};
use sbx_base::path_patterns::folded;
use sbx_host::fs::FileRef;
use std::path::Path;

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Genuine,
    Forged,
    /// It is not to be told, or not until its pack is there.
    Unchecked,
    /// Git does without it, so neither side keeps one.
    Dispensable,
}

impl Recorder {
    /// What `path` is, if git takes it on trust and the guard is on.
    pub fn store_file(&self, path: &Path) -> Option<StoreFile> {
        let git = self.rules.git_folder_of(path).filter(|_| self.rules.scan.settings.guard)?;
        let names = folded(path.strip_prefix(git).ok()?);
        StoreFile::named(&Vec::from_iter(names.iter().map(String::as_str)))
    }

    /// `was` is what the host has it as now, under another name.
    fn check(&self, source: &FileRef, was: Option<StoreFile>, path: &Path, file: StoreFile) -> Verdict {
        let has_multi_pack_index = || {
            let names = ["multi-pack-index", "multi-pack-index.d/multi-pack-index-chain"];
            names.iter().any(|name| !self.folders.is_absent(&path.with_file_name(name)))
        };
        let is_genuine = match file {
            // That has offsets into packs by their names, so no other pack may get one of those.
            StoreFile::Pack if has_multi_pack_index() => integrity::checksum(source)
                .is_some_and(|checksum| path.to_string_lossy().ends_with(&format!("{checksum}.pack"))),
            StoreFile::MultiPackIndex => return Verdict::Dispensable,
            StoreFile::Resolution => return Verdict::Unchecked,
            _ if was == Some(file) => true,
            StoreFile::CommitGraph => return Verdict::Dispensable,
            StoreFile::Loose(id) => integrity::is_loose_object(source, id),
            StoreFile::Lfs(id) => integrity::is_lfs_object(source, id),
            StoreFile::SharedIndex(id) => integrity::checksum(source) == Some(id),
            StoreFile::Pack => integrity::checksum(source).is_some(),
            StoreFile::PackIndex => match self.folders.open(&path.with_extension("pack")) {
                Ok(pack) if pack.metadata().is_ok_and(|found| found.kind().is_file()) => {
                    integrity::is_index_of(source, &pack)
                }
                _ => return Verdict::Unchecked,
            },
        };
        if is_genuine { Verdict::Genuine } else { Verdict::Forged }
    }

    /// Whether the host's regular file at `from` may simply get the name `to`. If not, the guest gets a copy there.
    ///
    /// A forgery is refused outright. A `git gc` that took it for stored would go on to delete the old packs.
    pub fn admits_to_store(&self, from: &Path, to: &Path, file: StoreFile) -> Result<bool> {
        match self.check(&self.folders.open(from)?, self.store_file(from), to, file) {
            Verdict::Forged => Err(Errno::ROFS),
            verdict => Ok(verdict == Verdict::Genuine),
        }
    }

    /// The guest has no more to write to the store's file at `path`, for now.
    pub fn auto_apply_store_file(&mut self, path: &Path, file: StoreFile) -> Result<()> {
        self.being_written.remove(path);
        if let Some(OverlayEntry { kind: OverlayKind::Private, object: Some(object), .. }) =
            self.event_log.overlay_entries.get(path)
            && self.blob_store.is_regular(*object)
            && self.visibility(path) == Visibility::Shown
        {
            let source = self.blob_store.open(*object)?;
            match self.check(&source, None, path, file) {
                Verdict::Forged | Verdict::Unchecked => return Ok(()),
                Verdict::Genuine => {
                    let mode = source.metadata()?.mode;
                    self.around(&[(path, Intent::Destroy)], |folders| {
                        land(folders, path, &source, mode, None, Durability::Buffered)
                    })?
                }
                Verdict::Dispensable if self.folders.is_absent(path) => {}
                // The host's may name what the guest's git has just pruned.
                Verdict::Dispensable => {
                    self.around(&[(path, Intent::Delete)], |folders| folders.unlink(path, AtFlags::empty()))?
                }
            }
            self.end_overlay(path)?;
        }
        let index = path.with_extension("idx");
        if file == StoreFile::Pack && !self.being_written.contains(&*index) {
            self.auto_apply_store_file(&index, StoreFile::PackIndex)?;
        }
        Ok(())
    }
}
