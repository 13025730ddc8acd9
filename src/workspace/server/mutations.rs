//! Alters a file's content or attributes. Each change starts from [`Server::writable`], and is admitted by the overlay.

use super::Server;
use super::nodes::NodeId;
use super::tree::Resolved;
use crate::changes::{Intent, Owner};
use crate::fuse::translate::safe_permissions;
use crate::fuse::{SetAttr, set};
use crate::guard::worktrees::Action;
use rustix::fs::Mode;
use rustix::fs::{self, Timespec, Timestamps};
use rustix::io::{Errno, Result};
use std::fs::File;

/// What part of a file a request changes.
#[derive(Clone, Copy)]
pub(super) enum Edit {
    Mode,
    /// Its content, from this offset on.
    From(u64),
    /// Nothing that it has now, however long that is.
    AtEnd,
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
        let may_be_another = self.overlay.entry_at(path).is_some() || found.metadata.links > 1;
        let found = if may_be_another { self.tree.find(node, &self.overlay)? } else { found };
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
        if open.has_written {
            self.pin_writable(node);
        }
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
        let old_mode = sbx_host::fs::permissions(found.metadata.mode);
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
