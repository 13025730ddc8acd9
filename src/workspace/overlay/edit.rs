//! Makes, changes and removes one entry.

use super::{Effect, Overlay, Seen};
use crate::workspace::changes::{Intent, Journal, ShadowKind};
use crate::workspace::folders::{kind, magic_path, status};
use crate::workspace::identity::Identity;
use rustix::fs::{self, AtFlags, CWD, FileType, Mode, OFlags, Statx};
use rustix::io::{Errno, Result};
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
            Self::Node(kind, mode) => fs::mknodat(folder, name, kind, mode, 0),
            Self::Symlink(target) => fs::symlinkat(target, folder, name),
        }
        .map(|()| None)
    }
}

impl Overlay {
    /// A file that is made open stays busy until [`Self::closed`].
    pub fn make(&mut self, path: &Path, new: New<'_>) -> Result<Option<File>> {
        let host = self.journal.folders.status(path)?;
        if self.see_given(path, host)?.is_some() {
            return Err(Errno::EXIST);
        }
        let diverted = match (new, host.as_ref().map(kind)) {
            (New::Folder(_), host)
                if self.hides(path, true) || host.is_some_and(|kind| self.hides(path, kind.is_dir())) =>
            {
                return self.journal.add_stub(path).map(|()| None);
            }
            // The guest deleted it, but it stayed for what is hidden or held in it.
            (New::Folder(_), Some(FileType::Directory)) => {
                return self.journal.replace_shadow(path, None).map(|()| None);
            }
            (New::Folder(_), Some(_)) => return Err(Errno::PERM),
            (New::Folder(_), None) => None,
            (_, host) => self.diverts(path, new.kind()).or(host.map(|_| ShadowKind::Held)),
        };
        let made = match diverted {
            Some(shadow) => {
                let (object, file) = self.journal.vault.make(|folder, name| new.make(folder, name.as_ref()))?;
                self.journal.replace_shadow(path, Some((shadow, Some(object)))).map(|()| file)
            }
            None => {
                self.journal.replace_shadow(path, None)?;
                self.journal.before_given(path, None, Intent::Keep)?;
                let made = self.journal.folders.parent(path).and_then(|(folder, name)| new.make(&folder, name));
                match &made {
                    Ok(Some(file)) => self.journal.wrote(path, &status(file, "")?, 0),
                    Ok(None) => self.journal.after(path),
                    // The host may have made it meanwhile.
                    Err(_) => self.journal.close(path),
                }
                return made;
            }
        };
        if !matches!(made, Ok(Some(_))) {
            self.closed(path);
        }
        made
    }

    /// Readies the content or mode at `path` to be changed. Afterwards, what the guest sees there may be another file.
    pub fn admit(&mut self, path: &Path, intent: Intent) -> Result<()> {
        let seen = self.existing(path)?;
        if seen.object.is_some() {
            return match self.shadow(path) {
                Some(shadow) if shadow.kind == ShadowKind::View => {
                    self.journal.shadow(path, Some((ShadowKind::Held, seen.object)))
                }
                // It is this run's change now.
                Some(shadow) if shadow.kind == ShadowKind::Held && shadow.run != self.journal.ledger.run => {
                    self.journal.shadow(path, Some((ShadowKind::Held, seen.object)))
                }
                _ => Ok(()),
            };
        }
        if seen.kind().is_dir() {
            return self.journal.before_given(path, Some(&seen.status), Intent::Keep);
        }
        match self.diverts(path, seen.kind()).or(self.has_other_names(&seen.status).then_some(ShadowKind::Held)) {
            Some(shadow) => self.copy_to_shadow(path, &seen, path, shadow, true),
            None => self.journal.before_given(path, Some(&seen.status), intent),
        }
    }

    /// Those may be guarded, or outside the share. So such a file is replaced when it is closed, not written to.
    pub fn has_other_names(&self, file: &Statx) -> bool {
        let is_linked_by_guest =
            || self.linked.0 == self.journal.ledger.run && self.linked.1.contains(&Identity::of(file));
        file.stx_nlink > 1 && kind(file) == FileType::RegularFile && !is_linked_by_guest()
    }

    /// Gives the guest a copy of what it sees at `from`, at `to`. With `is_same`, open files follow it there.
    pub(super) fn copy_to_shadow(
        &mut self,
        from: &Path,
        seen: &Seen,
        to: &Path,
        shadow: ShadowKind,
        is_same: bool,
    ) -> Result<()> {
        let Journal { vault, folders, .. } = &self.journal;
        let (object, file) = vault.add(
            seen.object.map_or_else(|| folders.open(from), |object| vault.open(object))?,
            seen.status.stx_mode & 0o1777,
            None,
        )?;
        let copy = Identity::of(&status(vault.open(object)?, "")?);
        self.journal.replace_shadow(to, Some((shadow, Some(object))))?;
        self.effects.extend(is_same.then(|| Effect::Became(Identity::of(&seen.status), copy, file)));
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
        let diverted = self.diverts(to, seen.kind());
        if diverted.is_some()
            || seen.object.is_some()
            || self.diverts(from, seen.kind()).is_some()
            || self.journal.folders.status(to)?.is_some()
        {
            self.copy_to_shadow(from, &seen, to, diverted.unwrap_or(ShadowKind::Held), false)?;
            self.closed(to);
            return Ok(());
        }
        self.journal.replace_shadow(to, None)?;
        // It may be overwritten through its new name, after the guest has forgotten the old one.
        self.journal.around(&[(from, Intent::Destroy), (to, Intent::Keep)], |folders| {
            let (source, (folder, name)) = (folders.open(from)?, folders.parent(to)?);
            fs::linkat(CWD, magic_path(&source), folder, name, AtFlags::SYMLINK_FOLLOW)
        })?;
        if self.linked.0 != self.journal.ledger.run {
            self.linked = (self.journal.ledger.run, Default::default());
        }
        self.linked.1.extend((seen.status.stx_nlink == 1).then(|| Identity::of(&seen.status)));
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
        self.take_from_host(path)?;
        self.note_unlinked(&seen);
        Ok(())
    }

    pub(super) fn note_unlinked(&mut self, seen: &Seen) {
        if seen.status.stx_nlink <= 1 || seen.kind().is_dir() {
            self.linked.1.remove(&Identity::of(&seen.status));
            self.effects.push(Effect::Deleted(Identity::of(&seen.status)));
        }
    }

    /// Leaves the guest with nothing at `path`. The host's entry goes too, unless it is hidden or guarded, or holds what is.
    pub(super) fn take_from_host(&mut self, path: &Path) -> Result<()> {
        let Journal { rules, folders, .. } = &self.journal;
        let Some(host) = folders.status(path)?.map(|host| kind(&host)).filter(|kind| !self.hides(path, kind.is_dir()))
        else {
            return self.journal.replace_shadow(path, None);
        };
        let stays = match rules.guards(folders, path, host) {
            _ if host.is_dir() => !folders.list(path)?.is_empty(),
            Some(why) if rules.survey.settings.guard => {
                !rules.is_harmless_to_remove(folders, path, &why, self.journal.is_guests_own(path))
            }
            _ => false,
        };
        if !stays {
            let flags = if host.is_dir() { AtFlags::REMOVEDIR } else { AtFlags::empty() };
            self.journal.around(&[(path, Intent::Delete)], |folders| folders.unlink(path, flags))?;
        }
        self.journal.replace_shadow(path, stays.then_some((ShadowKind::Held, None)))
    }
}
