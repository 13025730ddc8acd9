//! Every request that alters something. Each starts from [`Server::writable`], and is carried out by the overlay.

use super::Server;
use super::handles::Handle;
use super::nodes::NodeId;
use super::tree::Resolved;
use crate::changes::{Intent, Owner};
use crate::fuse::translate::safe_permissions;
use crate::fuse::{EntryOut, Name, SetAttr, set};
use crate::guard::worktrees::Action;
use crate::identity::Identity;
use crate::overlay::New;
use rustix::fs::Mode;
use rustix::fs::{self, FileType, OFlags, Timespec, Timestamps};
use rustix::io::{Errno, Result};
use sbx_host::fs::{Metadata, RenameMode};
use std::fs::File;
use std::path::PathBuf;

/// What part of a file a request changes.
#[derive(Clone, Copy)]
pub(super) enum Edit {
    Mode,
    /// Its content, from this offset on.
    From(u64),
    /// Nothing that it has now, however long that is.
    AtEnd,
}

/// A name that may be taken away, and what the guest sees under it.
struct Place {
    share: usize,
    path: PathBuf,
    occupant: Option<Identity>,
}

impl Server {
    pub(super) fn writable(&self, node: NodeId) -> Result<Resolved> {
        match self.find(node)? {
            found if found.read_only => Err(Errno::ROFS),
            // The host has moved it, perhaps to a guarded name or out of the share.
            Resolved { path: None, metadata, .. } if metadata.links > 0 => Err(Errno::STALE),
            found => Ok(found),
        }
    }

    /// Readies a node to be changed, and returns the file to change. [`Self::changed`] and [`Self::finish`] follow.
    pub(super) fn admit(&mut self, node: NodeId, edit: Edit) -> Result<Resolved> {
        let found = self.writable(node)?;
        let Some(path) = &found.path else { return Ok(found) };
        if !found.kind().is_dir() {
            self.protect_worktrees(path, Action::Alter)?;
        }
        let intent = match edit {
            Edit::Mode => Intent::Keep,
            Edit::From(offset) if offset < found.metadata.size => Intent::Destroy,
            Edit::From(_) | Edit::AtEnd => Intent::Append,
        };
        self.overlay.admit(path, intent)?;
        self.follow_effects();
        let found = if self.overlay.entry_at(path).is_some() { self.tree.find(node, &self.overlay)? } else { found };
        if found.metadata.links > 1 && !found.kind().is_dir() {
            self.tree.paths(node).iter().try_for_each(|path| self.overlay.recorder.before(path, intent))?;
        }
        Ok(found)
    }

    /// Tells the recorder that what it finds in this file now is the guest's doing.
    pub(super) fn changed(&mut self, node: NodeId, found: &Resolved, bytes: u64) {
        match found.file.metadata() {
            Ok(now) => {
                for path in self.tree.paths(node) {
                    self.overlay.recorder.wrote(&path, &now, bytes);
                }
            }
            Err(error) => {
                tracing::warn!(%error, path = ?found.path, "cannot record a write, so undo will take it for the user's")
            }
        }
    }

    /// Each write is admitted anew, since a file may have been renamed, or become guarded, while it was open.
    pub(super) fn write_through<T>(
        &mut self,
        number: u64,
        edit: Edit,
        length: u64,
        write: impl FnOnce(&File) -> Result<T>,
    ) -> Result<T> {
        let node = self.writing_handle(number)?.node;
        let admitted = self.admit(node, edit)?;
        let written = write(self.file_to_write(number, &admitted)?);
        self.changed(node, &admitted, length);
        written
    }

    fn writing_handle(&self, number: u64) -> Result<&Handle> {
        Some(self.handles.get(number)?).filter(|handle| handle.can_write).ok_or(Errno::BADF)
    }

    /// A handle's file, if that is the one that was admitted.
    fn file_to_write(&self, number: u64, admitted: &Resolved) -> Result<&File> {
        let file = &self.writing_handle(number)?.file;
        if Identity::of(&Metadata::of(file)?) == Identity::of(&admitted.metadata) {
            Ok(file)
        } else {
            Err(Errno::STALE)
        }
    }

    /// Does `work` while no command changes the shares.
    pub(super) fn exclusively<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let done = self.overlay.recorder.lock().and_then(|()| work(self));
        self.overlay.recorder.unlock();
        done
    }

    /// To be called every second or so.
    pub fn flush_idle(&mut self) -> Result<()> {
        if !self.overlay.has_idle_work() {
            return Ok(());
        }
        let flushed = self.exclusively(|server| server.overlay.flush_idle());
        self.follow_effects();
        flushed
    }

    /// To be called when the guest stops running, with files open or not.
    pub fn close_all_steps(&mut self) -> Result<()> {
        self.exclusively(|server| server.overlay.recorder.close_all_steps().and_then(|()| server.overlay.flush_idle()))
    }

    fn has_writer(&self, node: NodeId) -> bool {
        self.handles.of(node).any(|handle| handle.can_write)
    }

    pub(super) fn finish(&mut self, node: NodeId) {
        if !self.has_writer(node) {
            // A place that the node has lost may be another's by now.
            let is_busy = |path: &PathBuf| self.overlay.recorder.is_busy(path) || self.overlay.entry_at(path).is_some();
            let identity = self.tree.nodes.get(node).map(|node| node.identity).ok();
            for path in Vec::from_iter(self.tree.paths(node).into_iter().filter(is_busy)) {
                if self.overlay.see(&path).ok().flatten().map(|seen| Identity::of(&seen.metadata)) == identity {
                    self.overlay.closed(&path);
                }
            }
            self.follow_effects();
        }
    }

    fn place(&mut self, folder: NodeId, name: Name<'_>) -> Result<Place> {
        let found = self.writable(folder)?;
        let path = found.join(name)?;
        if found.file.metadata_at(name.bytes()).is_ok_and(|host| self.tree.pinned.contains(&Identity::of(&host))) {
            return Err(Errno::BUSY);
        }
        let occupant = self.overlay.see(&path)?.map(|seen| Identity::of(&seen.metadata));
        self.follow_effects();
        Ok(Place { share: found.share, occupant, path })
    }

    pub(super) fn make(&mut self, folder: NodeId, name: Name<'_>, new: New<'_>) -> Result<(EntryOut, Option<File>)> {
        let name = self.real_name(folder, name)?;
        let found = self.writable(folder)?;
        let name = Name::new(&name)?;
        let action = if matches!(new, New::Folder(_)) { Action::MakeFolder } else { Action::Alter };
        let path = found.join(name)?;
        self.protect_worktrees(&path, action)?;
        let file = self.overlay.make(&path, new)?;
        log_lost_owner(self.overlay.recorder.note_maker(&path, self.caller));
        self.follow_effects();
        Ok((self.look_in(&found, folder, name)?, file))
    }

    /// The new name could be written through, so the old one must be writable too.
    pub(super) fn link(&mut self, source: NodeId, folder: NodeId, name: Name<'_>) -> Result<EntryOut> {
        let name = self.real_name(folder, name)?;
        let source = self.writable(source)?;
        let found = self.writable(folder)?;
        let name = Name::new(&name)?;
        if source.share != found.share {
            return Err(Errno::XDEV);
        }
        self.protect_worktrees(source.path().map_err(|_| Errno::NOENT)?, Action::Alter)?;
        self.protect_worktrees(&found.join(name)?, Action::Alter)?;
        self.overlay.link(source.path().map_err(|_| Errno::NOENT)?, &found.join(name)?)?;
        self.follow_effects();
        self.look_in(&found, folder, name)
    }

    pub(super) fn remove(&mut self, folder: NodeId, name: Name<'_>, is_folder: bool) -> Result<()> {
        let place = self.place(folder, name)?;
        self.protect_worktrees(&place.path, Action::Remove)?;
        self.overlay.remove(&place.path, is_folder)?;
        log_lost_owner(self.overlay.recorder.take_owners(&place.path).map(drop));
        if let Some(identity) = place.occupant {
            self.tree.nodes.removed(place.share, identity, folder, name);
        }
        Ok(())
    }

    pub(super) fn rename(
        &mut self,
        (old_folder, old_name): (NodeId, Name<'_>),
        (new_folder, new_name): (NodeId, Name<'_>),
        mode: RenameMode,
    ) -> Result<()> {
        let old = self.place(old_folder, old_name)?;
        let new = self.place(new_folder, new_name)?;
        let share = old.share;
        if new.share != share {
            return Err(Errno::XDEV);
        }
        if self.discards_rename(&old.path, &new.path, mode)? {
            return self.remove(old_folder, old_name, false);
        }
        let held = self.overlay.rename(&old.path, &new.path, mode)?;
        // Two links to one file both stay.
        if old.occupant != new.occupant {
            log_lost_owner(self.overlay.recorder.move_owners(&old.path, &new.path, mode == RenameMode::Exchange));
            if let Some(moved) = old.occupant {
                self.tree.nodes.placed(share, moved, new_folder, new_name);
                self.tree.nodes.removed(share, moved, old_folder, old_name);
            }
            if let Some(displaced) = new.occupant {
                if mode == RenameMode::Exchange {
                    self.tree.nodes.placed(share, displaced, old_folder, old_name);
                }
                self.tree.nodes.removed(share, displaced, new_folder, new_name);
            }
        }
        self.follow_effects();
        for path in held {
            let node = self
                .overlay
                .see(&path)?
                .and_then(|seen| self.tree.nodes.with_identity(share, Identity::of(&seen.metadata)));
            if !node.is_some_and(|node| self.has_writer(node)) {
                self.overlay.closed(&path);
            }
        }
        Ok(())
    }

    /// A change of owner is only recorded. The host's file stays the user's.
    pub(super) fn set_attributes(&mut self, node: NodeId, wanted: &SetAttr) -> Result<Metadata> {
        self.find_shown(node)?;
        let found = self.writable(node)?;
        let has = |field| wanted.valid & field != 0;
        if let Some(path) = found.path.as_deref().filter(|_| has(set::UID | set::GID)) {
            let old = self.overlay.recorder.owner_of(path);
            let uid = if has(set::UID) { wanted.uid } else { old.uid };
            let gid = if has(set::GID) { wanted.gid } else { old.gid };
            self.overlay.recorder.change_owner(path, found.kind().is_dir(), Owner { uid, gid })?;
        }
        let is_change = has(set::SIZE)
            || (has(set::MODE)
                && safe_permissions(wanted.mode, found.kind()) != Mode::from_raw_mode(found.metadata.mode.into()));
        if is_change {
            let edit = if has(set::SIZE) { Edit::From(wanted.size) } else { Edit::Mode };
            let changed = self.admit(node, edit).and_then(|found| {
                let changed = self.change(node, &found, wanted);
                self.changed(node, &found, 0);
                changed
            });
            self.finish(node);
            changed?;
            return self.find(node).map(|found| found.metadata);
        }
        match &found.path {
            Some(path) => self.overlay.recorder.retime(path, || set_times(&found, wanted))?,
            None => set_times(&found, wanted)?,
        }
        found.file.metadata()
    }

    fn change(&self, node: NodeId, found: &Resolved, wanted: &SetAttr) -> Result<()> {
        let has = |field| wanted.valid & field != 0;
        if has(set::MODE) {
            match found.kind() {
                FileType::Symlink => Err(Errno::OPNOTSUPP),
                kind => found.file.set_mode(safe_permissions(wanted.mode, kind)),
            }?;
        }
        if has(set::SIZE) {
            // Through its handle, a file can be cut even after it has lost its write permission.
            if has(set::HANDLE) && self.handles.get(wanted.handle).is_ok_and(|handle| handle.node == node) {
                fs::ftruncate(self.file_to_write(wanted.handle, found)?, wanted.size)?;
            } else {
                fs::ftruncate(found.file.reopen(OFlags::WRONLY)?, wanted.size)?;
            }
        }
        set_times(found, wanted)
    }
}

/// The change itself has been made, so the request must not fail.
fn log_lost_owner(recorded: Result<()>) {
    if let Err(error) = recorded {
        tracing::warn!(%error, "cannot record a file's owner, so the guest may see another");
    }
}

fn set_times(found: &Resolved, wanted: &SetAttr) -> Result<()> {
    let time = |index: usize, given, now| match wanted.valid {
        valid if valid & now != 0 => Ok(Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW }),
        valid if valid & given != 0 => {
            let nanoseconds = wanted.nanoseconds[index];
            // Above this lie the host's own markers for "now" and "leave it".
            if nanoseconds >= 1_000_000_000 {
                return Err(Errno::INVAL);
            }
            Ok(Timespec { tv_sec: wanted.seconds[index], tv_nsec: nanoseconds.into() })
        }
        _ => Ok(Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT }),
    };
    let last_access = time(0, set::ATIME, set::ATIME_NOW)?;
    let last_modification = time(1, set::MTIME, set::MTIME_NOW)?;
    found.file.set_times(&Timestamps { last_access, last_modification })
}
