//! Makes, changes and removes one entry.

use super::{GuestFile, Overlay};
use crate::changes::{Effect, Intent, OverlayKind, Recorder};
use crate::git::RECORD;
use crate::identity::Identity;
use crate::mask::{Replacement, Visibility};
use rustix::fs::{self, AtFlags, FileType, FlockOperation, Mode, OFlags};
use rustix::io::{Errno, Result};
use sbx_host::fs::{LockKind, Metadata, RangeLock, conflicting_range_lock};
use sbx_protocol::STUB_MODE;
use sbx_secret_scan::FileKind;
use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::Path;

#[derive(Clone, Copy)]
pub enum New<'a> {
    Folder(Mode),
    /// Made, and opened with these flags.
    File(Mode, OFlags),
    /// An empty file, a pipe or a socket.
    Node(FileType, Mode),
    Symlink(&'a [u8]),
}

impl New<'_> {
    fn kind(self) -> FileType {
        match self {
            Self::Folder(_) => FileType::Directory,
            Self::File(..) => FileType::RegularFile,
            Self::Node(kind, _) => kind,
            Self::Symlink(_) => FileType::Symlink,
        }
    }

    fn make(self, folder: &OwnedFd, name: &OsStr) -> Result<Option<File>> {
        match self {
            Self::File(mode, flags) => {
                return Ok(Some(
                    fs::openat(folder, name, flags | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC, mode)?.into(),
                ));
            }
            Self::Folder(mode) => fs::mkdirat(folder, name, mode),
            Self::Node(kind, mode) => sbx_host::fs::make_node(folder, name, kind, mode),
            Self::Symlink(target) => fs::symlinkat(target, folder, name),
        }
        .map(|()| None)
    }
}

impl Overlay {
    /// A file that is made open stays busy until [`Self::closed`].
    pub fn make(&mut self, path: &Path, new: New<'_>) -> Result<Option<File>> {
        let host = self.recorder.folders.metadata(path)?;
        if self.see_given(path, host)?.is_some() {
            return Err(Errno::EXIST);
        }
        let diverted = match (new, host.as_ref().map(Metadata::kind)) {
            (New::Folder(_), _)
                if self.is_apart(path, true)
                    || host.is_some_and(|host| self.visibility(path, &host) == Visibility::Hidden) =>
            {
                return self.recorder.add_stub(path).map(|()| None);
            }
            (New::Folder(mode), None) if mode == Mode::from_raw_mode(STUB_MODE as _) && !self.is_copying => {
                let is_allowed = self.recorder.rules.may_be_guest_only(&self.recorder.folders, path);
                return if is_allowed { self.recorder.add_stub(path).map(|()| None) } else { Err(Errno::PERM) };
            }
            // The guest deleted it, but it stayed for what is hidden or held in it.
            (New::Folder(_), Some(FileType::Directory)) => {
                return self.recorder.replace_overlay(path, None).map(|()| None);
            }
            (New::Folder(_), Some(_)) => return Err(Errno::PERM),
            (New::Folder(_), None) => self.recorder.forget_operation(path).map(|()| None)?,
            _ => self.hold_for_content(path, new.kind(), host.as_ref()).or(host.map(|_| OverlayKind::Held)),
        };
        let made = match diverted {
            Some(overlaid) => {
                let (object, file) = self.recorder.blob_store.make(|folder, name| new.make(folder, name.as_ref()))?;
                self.recorder.replace_overlay(path, Some((overlaid, Some(object))))?;
                self.recorder.being_written.insert(path.into());
                Ok(file)
            }
            None => {
                self.recorder.replace_overlay(path, None)?;
                self.recorder.before_given(path, None, Intent::Keep)?;
                self.recorder.mark_unseen(path, false)?;
                let made = self.recorder.folders.parent(path).and_then(|(folder, name)| new.make(&folder, name));
                match &made {
                    Ok(Some(file)) => self.recorder.wrote(path, &Metadata::of(file)?, 0),
                    Ok(None) => self.recorder.after(path),
                    // The host may have made it meanwhile.
                    Err(_) => self.recorder.close(path),
                }
                return made;
            }
        };
        if !matches!(made, Ok(Some(_))) {
            self.closed(path);
        }
        made
    }

    /// Makes a folder on the host, even where the guest has one of its own.
    pub fn make_hosts_folder(&mut self, path: &Path, mode: Mode) -> Result<()> {
        self.recorder.around(&[(path, Intent::Keep)], |folders| {
            folders.parent(path).and_then(|(folder, name)| fs::mkdirat(folder, name, mode))
        })
    }

    /// Readies the content or mode at `path` to be changed. Afterwards, what the guest sees there may be another file.
    pub fn admit(&mut self, path: &Path, intent: Intent) -> Result<()> {
        let mut seen = self.existing(path)?;
        if seen.object.is_some() {
            self.recorder.being_written.insert(path.into());
            return match self.entry_at(path) {
                Some(overlaid) if overlaid.kind == OverlayKind::View => {
                    self.recorder.set_overlay(path, Some((OverlayKind::Held, seen.object)))
                }
                // It is this run's change now.
                Some(overlaid) if overlaid.kind == OverlayKind::Held && overlaid.run != self.recorder.event_log.run => {
                    self.recorder.set_overlay(path, Some((OverlayKind::Held, seen.object)))
                }
                _ => Ok(()),
            };
        }
        if seen.kind().is_dir() {
            return self.recorder.before_given(path, Some(&seen.metadata), Intent::Keep);
        }
        let diverted = match intent {
            Intent::Keep if !self.has_other_names(&seen.metadata) => {
                self.hold_for_write(path, seen.kind(), Some(&seen.metadata))
            }
            _ => self.hold_for_content(path, seen.kind(), Some(&seen.metadata)),
        };
        if let Some(overlaid) = diverted {
            return self.copy_up(path, &seen, path, overlaid, true);
        }
        if self.has_other_names(&seen.metadata) {
            self.break_link(path, &seen)?;
            seen = self.existing(path)?;
            if seen.object.is_some() || self.has_other_names(&seen.metadata) {
                return self.copy_up(path, &seen, path, OverlayKind::Held, true);
            }
        }
        self.recorder.before_given(path, Some(&seen.metadata), intent)?;
        // A change of mode may be what lets it be read at all.
        let is_unread = intent == Intent::Keep && seen.metadata.mode & 0o400 == 0;
        self.recorder.mark_unseen(path, is_unread)
    }

    /// Whether the file has hard links that the guest did not make. Those may be guarded, or outside the share, so such
    /// a file is never written to.
    pub fn has_other_names(&self, file: &Metadata) -> bool {
        let is_linked_by_guest =
            || self.linked.run == self.recorder.event_log.run && self.linked.files.contains(&Identity::of(file));
        file.links > 1 && file.kind() == FileType::RegularFile && !is_linked_by_guest()
    }

    /// Replaces the host's file with a copy of itself. `BUSY` if anyone has a lock on it, which would not cover the copy.
    fn break_link(&mut self, path: &Path, seen: &GuestFile) -> Result<()> {
        // Its lock lasts until the copy is in place.
        let old = self.recorder.folders.open(path)?.reopen(OFlags::RDONLY)?;
        let whole = RangeLock { bytes: 0..RangeLock::UNBOUNDED, kind: LockKind::Write };
        if fs::flock(&old, FlockOperation::NonBlockingLockExclusive) == Err(Errno::AGAIN)
            || matches!(conflicting_range_lock(&old, whole), Ok(Some(_)))
        {
            return Err(Errno::BUSY);
        }
        self.copy_up(path, seen, path, OverlayKind::Held, true)?;
        self.closed(path);
        Ok(())
    }

    /// Gives the guest a copy of what it sees at `from`, at `to`. With `is_same`, open files follow it there.
    pub(super) fn copy_up(
        &mut self,
        from: &Path,
        seen: &GuestFile,
        to: &Path,
        overlaid: OverlayKind,
        is_same: bool,
    ) -> Result<()> {
        let Recorder { blob_store, folders, .. } = &self.recorder;
        let object = blob_store.add(
            &seen.object.map_or_else(|| folders.open(from), |object| blob_store.open(object))?,
            seen.metadata.mode & 0o1777,
            None,
        )?;
        let copy = Identity::of(&blob_store.open(object)?.metadata()?);
        self.recorder.replace_overlay(to, Some((overlaid, Some(object))))?;
        self.recorder.being_written.insert(to.into());
        if is_same {
            self.recorder.effects.push(Effect::Became(Identity::of(&seen.metadata), copy));
        }
        Ok(())
    }

    /// If either name is guarded, the new one is a copy: a write through the other would get past the guard.
    pub fn link(&mut self, from: &Path, to: &Path) -> Result<()> {
        let seen = self.existing(from)?;
        match (seen.kind().is_dir(), self.see(to)?) {
            (true, _) => return Err(Errno::PERM),
            (_, Some(_)) => return Err(Errno::EXIST),
            _ => {}
        }
        let host = self.recorder.folders.metadata(to)?;
        let enters_store = self.enters_store(from, &seen, to)?;
        let diverted = self.hold_for_content(to, seen.kind(), host.as_ref()).filter(|_| !enters_store);
        if diverted.is_some()
            || seen.object.is_some()
            || self.hold_for_write_at(from, seen.kind()).is_some()
            // Under its other name, a secret that the user puts in it later would not be taken for one.
            || FileKind::of(from).is_suspect()
            || host.is_some()
        {
            self.copy_up(from, &seen, to, diverted.unwrap_or(OverlayKind::Held), false)?;
            self.closed(to);
            return Ok(());
        }
        self.recorder.replace_overlay(to, None)?;
        // It may be overwritten through its new name, after the guest has forgotten the old one.
        self.recorder.around(&[(from, Intent::Destroy), (to, Intent::Keep)], |folders| {
            let source = folders.open(from)?;
            let (folder, name) = folders.parent(to)?;
            source.hard_link(folder, name)
        })?;
        if enters_store {
            self.closed(to);
        }
        if self.linked.run != self.recorder.event_log.run {
            self.linked = super::LinkedFiles { run: self.recorder.event_log.run, files: Default::default() };
        }
        let is_writable = seen.metadata.links == 1 && !enters_store && self.recorder.store_file(from).is_none();
        if is_writable {
            self.linked.files.insert(Identity::of(&seen.metadata));
        }
        Ok(())
    }

    pub fn remove(&mut self, path: &Path, is_folder: bool) -> Result<()> {
        let seen = self.existing(path)?;
        match (is_folder, seen.kind().is_dir()) {
            (true, false) => return Err(Errno::NOTDIR),
            (false, true) => return Err(Errno::ISDIR),
            (true, true) if seen.object.is_none() && !self.names(path)?.is_empty() => return Err(Errno::NOTEMPTY),
            _ => {}
        }
        if self.recorder.left_loose.remove(path) {
            return Ok(());
        }
        // While the guest sees other refs than the host, its `git gc` cannot tell what the host still needs.
        let is_needed = |git: &Path| self.recorder.has_held_pointers(git) && !self.recorder.is_guests_own(git);
        // A fetch marks its pack so only until the refs have moved.
        let has_objects = !is_folder && path.extension().is_none_or(|extension| extension != "keep");
        if has_objects && seen.object.is_none() && self.recorder.store_of(path).is_some_and(is_needed) {
            return Ok(());
        }
        if is_folder && seen.object.is_some() {
            // A stub. Whatever the host has there, the guest has not seen.
            self.recorder.replace_overlay(path, None)?;
        } else {
            self.take_from_host(path)?;
        }
        self.note_unlinked(&seen);
        Ok(())
    }

    pub(super) fn note_unlinked(&mut self, seen: &GuestFile) {
        if seen.metadata.links <= 1 || seen.kind().is_dir() {
            self.linked.files.remove(&Identity::of(&seen.metadata));
            self.recorder.effects.push(Effect::Deleted(Identity::of(&seen.metadata)));
        }
    }

    /// Leaves the guest with nothing at `path`. The host's entry goes too, unless it is hidden or guarded, or holds
    /// what is.
    pub(super) fn take_from_host(&mut self, path: &Path) -> Result<()> {
        let found = self.recorder.folders.metadata(path)?.map(|host| (host.kind(), self.visibility(path, &host)));
        let Some((host, visibility)) = found.filter(|(_, visibility)| *visibility != Visibility::Hidden) else {
            return self.recorder.replace_overlay(path, None);
        };
        let stays = match (visibility, self.recorder.guards(path, host)) {
            _ if host.is_dir() => !self.clear_folder(path)?,
            (Visibility::Replaced(Replacement::Settings | Replacement::Staged, _), _) => true,
            (_, Some(why)) => !self.recorder.is_harmless_to_remove(path, &why),
            _ => self.recorder.admit_removal(path).map(|()| false)?,
        };
        if !stays {
            let flags = if host.is_dir() { AtFlags::REMOVEDIR } else { AtFlags::empty() };
            self.recorder.around(&[(path, Intent::Delete)], |folders| folders.unlink(path, flags))?;
        }
        self.recorder.replace_overlay(path, stays.then_some((OverlayKind::Held, None)))
    }

    /// Takes what need not stay from a folder that the guest sees as empty. True if nothing is left.
    fn clear_folder(&mut self, folder: &Path) -> Result<bool> {
        self.recorder.auto_apply_removed_folder(folder)?;
        let left = self.recorder.folders.list(folder)?;
        if matches!(&left[..], [(name, _)] if name == RECORD) {
            let record = folder.join(RECORD);
            let unlink = |folders: &crate::rooted_dirs::RootedDirs| folders.unlink(&record, AtFlags::empty());
            match self.recorder.around(&[(&record, Intent::Delete)], unlink) {
                // Nothing of the user's is lost with it.
                Err(Errno::DQUOT) if self.recorder.is_guests_own(folder) => unlink(&self.recorder.folders)?,
                other => other?,
            }
            return Ok(true);
        }
        Ok(left.is_empty())
    }
}
