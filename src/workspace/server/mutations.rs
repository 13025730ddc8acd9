//! Every request that alters something. Each starts from [`Server::writable`], and is carried out by the overlay.

use super::Server;
use super::cache::Known;
use super::nodes::NodeId;
use super::tree::Resolved;
use crate::changes::{Intent, Owner};
use crate::fuse::translate::safe_permissions;
use crate::fuse::{EntryOut, Name, SetAttr, set};
use crate::guard::worktrees::Action;
use crate::identity::Identity;
use crate::overlay::New;
use rustix::fs::Mode;
use rustix::fs::{self, Timespec, Timestamps};
use rustix::io::{Errno, Result};
use sbx_host::fs::RenameMode;
use sbx_protocol::shares::CacheHint;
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
    node: Option<NodeId>,
    is_watched: bool,
}

impl Server {
    pub(super) fn writable(&self, node: NodeId) -> Result<Resolved> {
        match self.find(node)? {
            found if found.read_only => Err(Errno::ROFS),
            // The host has moved it, perhaps to a guarded name or out of the share.
            Resolved { path: None, metadata, .. } if metadata.links > 0 => Err(Errno::STALE),
            // The host has deleted or replaced it, and the guest may have opened it only since.
            Resolved { path: None, .. }
                if !self.tree.nodes.get(node).is_ok_and(|it| it.open.has_written || it.open.is_deleted) =>
            {
                Err(Errno::STALE)
            }
            found => Ok(found),
        }
    }

    /// Readies a node to be changed, and returns the file to change. [`Self::changed`] and [`Self::finish`] follow.
    pub(super) fn admit(&mut self, node: NodeId, edit: Edit) -> Result<Resolved> {
        let found = self.writable(node)?;
        self.observe(node, &found.metadata);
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
                self.note_own_change(node, &now);
                if bytes > 0 {
                    self.note_pages(node, &now);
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
        node: NodeId,
        edit: Edit,
        length: u64,
        write: impl FnOnce(&File) -> Result<T>,
    ) -> Result<T> {
        if !self.tree.nodes.get(node)?.open.has_written {
            self.find_shown(node)?;
        }
        let admitted = self.admit(node, edit)?;
        let written = self.writer(node, &admitted).and_then(write);
        self.changed(node, &admitted, length);
        let open = &mut self.tree.nodes.get_mut(node)?.open;
        open.is_writing |= written.is_ok();
        open.has_written |= written.is_ok() && length > 0;
        self.finish(node);
        written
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
        self.finish_closed(None)?;
        self.exclusively(|server| server.overlay.recorder.close_all_steps().and_then(|()| server.overlay.flush_idle()))
    }

    fn place(&mut self, folder: NodeId, name: Name<'_>) -> Result<Place> {
        let found = self.writable(folder)?;
        let path = found.join(name)?;
        if found.file.metadata_at(name.bytes()).is_ok_and(|host| self.tree.pinned.contains(&Identity::of(&host))) {
            return Err(Errno::BUSY);
        }
        self.watch_folder(folder, &found);
        let seen = self.overlay.see(&path)?;
        self.follow_effects();
        let occupant = seen.map(|seen| Identity::of(&seen.metadata));
        let node = occupant.and_then(|identity| self.tree.nodes.with_identity(found.share, identity));
        if let Some((node, seen)) = node.zip(seen) {
            self.observe(node, &seen.metadata);
            // The guest may have it open. If it cannot be read, it is pinned all the same.
            let _ = self.pin(node);
        }
        let is_watched = self.tree.nodes.get(folder)?.cached.folder.as_ref().is_some_and(|it| it.watch.is_some());
        Ok(Place { share: found.share, occupant, node, is_watched, path })
    }

    /// A program mostly closes a file just before it gives it its name, and init may not have said so yet. If it writes
    /// more, that is admitted anew.
    fn finish_before_naming(&mut self, node: NodeId) {
        if let Ok(found) = self.tree.nodes.get_mut(node) {
            found.open.is_writing = false;
        }
        if self.tree.nodes.get(node).is_ok_and(|node| node.identity.kind().is_file()) {
            self.finish(node);
        }
    }

    /// Notes that the guest's own request has taken a name from the file that had it.
    fn note_unnamed(&mut self, place: &Place, folder: NodeId, name: Name<'_>) -> Option<Known> {
        self.note_own_entries(folder);
        let known = self.tree.nodes.cached(folder)?.folder.as_mut().and_then(|cached| cached.set(name.bytes(), None));
        if let Some(identity) = place.occupant {
            self.note_own_removal(folder, name);
            self.tree.nodes.removed(place.share, identity, folder, name);
        }
        known
    }

    fn note_deleted(&mut self, place: &Place) {
        let Some(node) = place.node else { return };
        if let Some(metadata) = self.pinned_metadata(node) {
            self.note_own_change(node, &metadata);
        }
        if let Ok(node) = self.tree.nodes.get_mut(node) {
            node.open.is_deleted = true;
        }
    }

    /// Notes that the guest's own request has moved a file here. What it knew of the old name it now holds of this.
    fn note_moved(&mut self, moved: &Place, folder: NodeId, name: Name<'_>, known: Option<Known>) {
        // The host has just replaced it, and the guest takes the former file to have moved.
        let believed = if let Some(Known::Node { node, .. }) = known { Some(node) } else { None };
        if moved.is_watched && (believed.is_none() || believed != moved.node) {
            self.cache.hints.add(CacheHint::Name(folder, name.bytes().into()));
            self.ring();
        }
        let Some((identity, node)) = moved.occupant.zip(moved.node) else { return };
        self.tree.nodes.placed(moved.share, identity, folder, name);
        self.note_renamed(folder, name, node, known);
    }

    pub(super) fn make(&mut self, folder: NodeId, name: Name<'_>, new: New<'_>) -> Result<EntryOut> {
        let name = self.real_name(folder, name)?;
        let found = self.writable(folder)?;
        let name = Name::new(&name)?;
        let action = if matches!(new, New::Folder(_)) { Action::MakeFolder } else { Action::Alter };
        let path = found.join(name)?;
        self.protect_worktrees(&path, action)?;
        self.watch_folder(folder, &found);
        let file = self.overlay.make(&path, new)?;
        log_lost_owner(self.overlay.recorder.note_maker(&path, self.caller));
        self.follow_effects();
        self.enter_made(&found, folder, name, file)
    }

    fn enter_made(&mut self, found: &Resolved, folder: NodeId, name: Name<'_>, file: Option<File>) -> Result<EntryOut> {
        self.note_own_entries(folder);
        let host = found.file.metadata_at(name.bytes()).ok();
        if host.is_some() {
            self.learn_letter_case(folder, found, name)?;
        }
        Some(self.enter(found, folder, name, host, file)?).filter(|entry| entry.node != 0).ok_or(Errno::NOENT)
    }

    /// The new name could be written through, so the old one must be writable too.
    pub(super) fn link(&mut self, source: NodeId, folder: NodeId, name: Name<'_>) -> Result<EntryOut> {
        let name = self.real_name(folder, name)?;
        self.check_free(folder, Name::new(&name)?)?;
        self.finish_before_naming(source);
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
        self.watch_folder(folder, &found);
        self.enter_made(&found, folder, name, None)
    }

    pub(super) fn remove(&mut self, folder: NodeId, name: Name<'_>, is_folder: bool) -> Result<()> {
        let place = self.place(folder, name)?;
        self.protect_worktrees(&place.path, Action::Remove)?;
        if is_folder {
            self.unpin_deleted();
        }
        self.overlay.remove(&place.path, is_folder)?;
        log_lost_owner(self.overlay.recorder.take_owners(&place.path).map(drop));
        self.note_unnamed(&place, folder, name);
        self.note_deleted(&place);
        Ok(())
    }

    pub(super) fn rename(
        &mut self,
        (old_folder, old_name): (NodeId, Name<'_>),
        (new_folder, new_name): (NodeId, Name<'_>),
        mode: RenameMode,
    ) -> Result<()> {
        let mut old = self.place(old_folder, old_name)?;
        let is_unfinished = self.overlay.recorder.is_busy(&old.path) || self.overlay.entry_at(&old.path).is_some();
        if let Some(node) = old.node.filter(|_| is_unfinished) {
            self.finish_before_naming(node);
            old = self.place(old_folder, old_name)?;
        }
        let new = self.place(new_folder, new_name)?;
        let share = old.share;
        if new.share != share {
            return Err(Errno::XDEV);
        }
        if self.discards_rename(&old.path, &new.path, mode)? {
            // The guest takes the deleted file to have the new name.
            self.cache.hints.add(CacheHint::Name(new_folder, new_name.bytes().into()));
            self.ring();
            return self.remove(old_folder, old_name, false);
        }
        let held = self.overlay.rename(&old.path, &new.path, mode)?;
        // Two links to one file both stay.
        if old.occupant != new.occupant {
            log_lost_owner(self.overlay.recorder.move_owners(&old.path, &new.path, mode == RenameMode::Exchange));
            let was_old = self.note_unnamed(&old, old_folder, old_name);
            let was_new = self.note_unnamed(&new, new_folder, new_name);
            self.note_moved(&old, new_folder, new_name, was_old);
            if mode == RenameMode::Exchange {
                self.note_moved(&new, old_folder, old_name, was_new);
            } else {
                self.note_deleted(&new);
            }
        }
        self.follow_effects();
        for path in held {
            let node = self
                .overlay
                .see(&path)?
                .and_then(|seen| self.tree.nodes.with_identity(share, Identity::of(&seen.metadata)));
            if !node.is_some_and(|node| self.tree.nodes.get(node).is_ok_and(|node| node.open.is_writing)) {
                self.overlay.closed(&path);
            }
        }
        Ok(())
    }

    /// A change of owner is only recorded. The host's file stays the user's.
    pub(super) fn set_attributes(&mut self, node: NodeId, wanted: &SetAttr) -> Result<Resolved> {
        self.find_shown(node)?;
        let found = self.writable(node)?;
        let has = |field| wanted.valid & field != 0;
        if let Some(path) = found.path.as_deref().filter(|_| has(set::UID | set::GID)) {
            let old = self.overlay.recorder.owner_of(path);
            let uid = if has(set::UID) { wanted.uid } else { old.uid };
            let gid = if has(set::GID) { wanted.gid } else { old.gid };
            self.overlay.recorder.change_owner(path, found.kind().is_dir(), Owner { uid, gid })?;
        }
        if has(set::SIZE) {
            // The guest has mostly just opened the file, and its writes are yet to come.
            self.write_through(node, Edit::From(wanted.size), 0, |file| fs::ftruncate(file, wanted.size))?;
        }
        let mode = Some(safe_permissions(wanted.mode, found.kind())).filter(|_| has(set::MODE));
        let old_mode = Mode::from_raw_mode(found.metadata.mode.into());
        if let Some(mode) = mode.filter(|mode| *mode != old_mode) {
            self.tree.nodes.get_mut(node)?.open.was_writable |= old_mode.contains(Mode::WUSR);
            let changed = self.admit(node, Edit::Mode).and_then(|found| {
                let changed = if found.kind().is_symlink() { Err(Errno::OPNOTSUPP) } else { found.file.set_mode(mode) };
                self.changed(node, &found, 0);
                changed
            });
            self.finish(node);
            changed?;
        }
        let mut found = if has(set::SIZE | set::MODE) { self.writable(node)? } else { found };
        if has(set::ATIME | set::MTIME) {
            self.observe(node, &found.metadata);
            match &found.path {
                Some(path) => self.overlay.recorder.retime(path, || set_times(&found, wanted))?,
                None => set_times(&found, wanted)?,
            }
            found.metadata = found.file.metadata()?;
            self.note_own_change(node, &found.metadata);
        }
        Ok(found)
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
