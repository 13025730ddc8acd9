//! Makes, reads and writes files, and finishes those that the guest has closed.

use super::Server;
use super::buffers::Buffers;
use super::mutations::Edit;
use super::nodes::NodeId;
use crate::fuse::translate::{OpenFlags, safe_permissions};
use crate::fuse::{self, EntryOut, Name, Transfer};
use crate::identity::{Fingerprint, Identity};
use crate::overlay::New;
use rustix::fs::{FileType, OFlags};
use rustix::io::{Errno, Result};
use sbx_host::fs::{Metadata, WriteAt, errno};
use sbx_secret_scan::MAX_SCANNED;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Instant;

/// Past this many, closed files are finished at once.
const MAX_UNFINISHED: usize = 10_000;

/// A file that the guest has closed. The guest may forget its node before it is finished.
pub struct Closed {
    node: NodeId,
    identity: Identity,
    paths: Vec<PathBuf>,
}

impl Server {
    pub(super) fn create(&mut self, folder: NodeId, name: Name<'_>, flags: OpenFlags, mode: u32) -> Result<EntryOut> {
        if flags.is_exclusive {
            self.check_free(folder, name)?;
        }
        match self.make(folder, name, New::File(safe_permissions(mode, FileType::RegularFile), OFlags::RDWR)) {
            Ok(entry) => {
                let open = &mut self.tree.nodes.get_mut(entry.node)?.open;
                open.is_writing = flags.can_write;
                open.has_written = flags.can_write;
                if flags.can_write {
                    self.pin_writable(entry.node);
                } else {
                    self.finish(entry.node);
                }
                Ok(entry)
            }
            // The host made it since the guest last looked. This has the guest look again, and open that.
            Err(Errno::EXIST) if !flags.is_exclusive => Err(Errno::STALE),
            Err(error) => Err(error),
        }
    }

    /// The user may put a secret in a file that the guest has open. So a small one is checked after it is read, and
    /// before the guest gets what was read.
    pub(super) fn read(&mut self, node: NodeId, request: &Transfer, room: &mut Buffers<'_>) -> Result<usize> {
        let wanted = (request.size as usize).min(fuse::MAX_DATA);
        // The check may put another file in its place, and that is then read.
        for _ in 0..2 {
            let file = self.reader(node)?;
            let mut metadata = Metadata::of(file)?;
            let mut small = None;
            if metadata.size <= MAX_SCANNED {
                let mut bytes = vec![0; wanted.min(metadata.size.saturating_sub(request.offset) as usize)];
                let count = file.read_at(&mut bytes, request.offset).map_err(errno)?;
                bytes.truncate(count);
                small = Some(bytes);
                metadata = Metadata::of(file)?;
            }
            if self.is_still_shown(node, &metadata, request.offset == 0)? {
                self.observe(node, &metadata);
                self.note_pages(node, &metadata);
                return match small {
                    Some(bytes) => Ok(room.copy_in(&bytes)),
                    None => room.take(wanted).read_from(self.reader(node)?, request.offset),
                };
            }
        }
        Err(Errno::STALE)
    }

    /// Asks the masks again at the start of a file, and whenever it may have changed. False if the node now stands for
    /// another file than the one with this metadata.
    fn is_still_shown(&mut self, node: NodeId, metadata: &Metadata, is_start: bool) -> Result<bool> {
        let now = Fingerprint::of(metadata);
        let open = &self.tree.nodes.get(node)?.open;
        let checked = open.checked;
        let may_differ = checked != Some(now) || (metadata.size <= MAX_SCANNED && !now.is_stable());
        if metadata.links == 0 || !(is_start || may_differ || open.must_check) {
            return Ok(true);
        }
        let found = self.find_shown(node)?;
        if Identity::of(&found.metadata) != Identity::of(metadata) {
            return Ok(false);
        }
        // The host has moved it, perhaps to a name that would hide it.
        let is_unchanged = checked.is_some_and(|checked| checked.has_same_content(&now));
        if found.path.is_none() && !is_unchanged && metadata.size <= MAX_SCANNED {
            return Err(Errno::STALE);
        }
        let open = &mut self.tree.nodes.get_mut(node)?.open;
        open.checked = Some(now);
        open.must_check = false;
        Ok(true)
    }

    pub(super) fn write(&mut self, node: NodeId, request: &Transfer, given: &mut Buffers<'_>) -> Result<usize> {
        self.quota.spend(request.size.into())?;
        let data = given.take((request.size as usize).min(fuse::MAX_DATA));
        if data.size() != request.size as usize {
            return Err(Errno::INVAL);
        }
        // The guest's idea of the end may be out of date, and the host may be appending too.
        let appends = OpenFlags::from_wire(request.open_flags).appends && request.flags & fuse::WRITE_FROM_CACHE == 0;
        let (edit, at) = if appends {
            (Edit::AtEnd, WriteAt::End)
        } else {
            (Edit::From(request.offset), WriteAt::Offset(request.offset))
        };
        let count = self.write_through(node, edit, request.size.into(), |file| data.write_to(file, at))?;
        self.preview_lock_file(node).map(|()| count)
    }

    pub(super) fn flush_to_disk(&mut self, node: NodeId) -> Result<()> {
        let found = self.find(node)?;
        let file = found.file.reopen(OFlags::RDONLY).or_else(|_| self.open_to_write(node, &found, OFlags::WRONLY))?;
        sbx_host::fs::sync_file(file)
    }

    /// Notes that the guest has closed a file that it had open for writing. [`Self::finish_closed`] follows.
    pub(super) fn note_closed(&mut self, node: NodeId) -> Result<()> {
        self.close_writer(node);
        let Ok(found) = self.tree.nodes.get_mut(node) else { return Ok(()) };
        found.open.has_written = false;
        if std::mem::take(&mut found.open.is_writing) {
            let identity = found.identity;
            self.closed.push_back(Closed { node, identity, paths: self.tree.paths(node) });
        }
        self.unpin_writable(node);
        if self.closed.len() > MAX_UNFINISHED { self.finish_closed(None) } else { Ok(()) }
    }

    /// Finishes the files that the guest has closed, or as many as it can by `deadline`.
    pub(crate) fn finish_closed(&mut self, deadline: Option<Instant>) -> Result<()> {
        if self.closed.is_empty() {
            return Ok(());
        }
        self.exclusively(|server| {
            while let Some(Closed { node, identity, paths }) = server.closed.pop_front() {
                if server.tree.nodes.get(node).is_ok() {
                    server.finish(node);
                } else {
                    server.finish_paths(identity, paths);
                }
                if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                    break;
                }
            }
            Ok(())
        })
    }

    /// Ends the change to a file, unless the guest is still writing to it.
    pub(super) fn finish(&mut self, node: NodeId) {
        if let Some(identity) = self.tree.nodes.get(node).ok().filter(|it| !it.open.is_writing).map(|it| it.identity) {
            self.close_writer(node);
            self.finish_paths(identity, self.tree.paths(node));
        }
    }

    fn finish_paths(&mut self, identity: Identity, paths: Vec<PathBuf>) {
        for path in paths {
            let is_busy = self.overlay.recorder.is_busy(&path) || self.overlay.entry_at(&path).is_some();
            // A place that the file has lost may be another's by now.
            if is_busy
                && self.overlay.see(&path).ok().flatten().map(|seen| Identity::of(&seen.metadata)) == Some(identity)
            {
                self.overlay.closed(&path);
            }
        }
        self.follow_effects();
    }
}
