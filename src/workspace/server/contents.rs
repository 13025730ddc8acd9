//! Opens, reads, writes and closes files.

use super::Server;
use super::buffers::Buffers;
use super::handles::Handle;
use super::mutations::Edit;
use super::nodes::NodeId;
use crate::fuse::translate::{OpenFlags, safe_permissions};
use crate::fuse::{self, EntryOut, Name, OpenOut, Transfer};
use crate::identity::{Fingerprint, Identity};
use crate::overlay::New;
use rustix::fs::{FileType, OFlags};
use rustix::io::{Errno, Result};
use sbx_host::fs::{Metadata, WriteAt, errno};
use sbx_secret_scan::MAX_SCANNED;
use std::os::unix::fs::FileExt;

impl Server {
    pub(super) fn open(&mut self, node: NodeId, flags: OpenFlags) -> Result<OpenOut> {
        let can_write = flags.host != OFlags::RDONLY;
        let known = self.tree.nodes.get(node)?.identity;
        let shown = self.find_shown(node)?;
        // What is shown in place of a host's file has just been made anew. The guest looks it up again, and so learns
        // its size.
        if self.tree.nodes.get(node)?.identity != known {
            return Err(Errno::STALE);
        }
        // Until it is written to, a file that is open to write has not changed.
        let found = if flags.truncates() {
            self.admit(node, Edit::From(0))
        } else if can_write {
            self.writable(node)
        } else {
            Ok(shown)
        }?;
        let opened = found.file.reopen(flags.host).and_then(|file| {
            // Opened to write, one of several hard links on overlayfs becomes a file of its own. The guest looks it up
            // again.
            let is_split = can_write
                && found.metadata.links > 1
                && Identity::of(&Metadata::of(&file)?) != Identity::of(&found.metadata);
            if is_split { Err(Errno::STALE) } else { Ok(file) }
        });
        let file = opened.inspect_err(|_| {
            if flags.truncates() {
                self.finish(node)
            }
        })?;
        if flags.truncates() {
            self.changed(node, &found, 0);
        }
        let state = Some((found.metadata.changed.seconds, found.metadata.changed.nanoseconds, found.metadata.size));
        let is_unchanged = std::mem::replace(&mut self.tree.nodes.get_mut(node)?.opened_as, state) == state;
        // A page that was cached just as a write went past the cache could hide that write.
        let has_direct_writer = self.handles.of(node).any(|handle| handle.is_direct && handle.can_write);
        let cached = &mut self.tree.nodes.get_mut(node)?.cached;
        if flags.truncates() {
            cached.note_write();
        }
        // Through its cache, the guest would read only as far as the size that it remembers.
        let is_direct = has_direct_writer || cached.has_stale_size(&found.metadata);
        let caching = match is_direct {
            true => fuse::DIRECT_IO,
            false if is_unchanged => fuse::KEEP_CACHE,
            false => 0,
        };
        let checked = Some(Fingerprint::of(&found.metadata)).filter(|_| !flags.truncates());
        let handle = self.handles.add(Handle { node, file, read_only: found.read_only, can_write, is_direct, checked });
        // Most files are only read, and a flush would cost each of them another request. A read lock that was taken
        // through such a handle ends with its release instead.
        let flushing = if can_write { 0 } else { fuse::NO_FLUSH };
        Ok(OpenOut { handle, flags: caching | flushing, padding: 0 })
    }

    pub(super) fn create_and_open(
        &mut self,
        folder: NodeId,
        name: Name<'_>,
        flags: OpenFlags,
        mode: u32,
    ) -> Result<(EntryOut, OpenOut)> {
        match self.make(folder, name, New::File(safe_permissions(mode, FileType::RegularFile), flags.host)) {
            Ok((entry, file)) => {
                // The guest drops what it has cached of a changed file at the next open, so it need not fill that
                // cache.
                let is_direct = flags.host & OFlags::RWMODE == OFlags::WRONLY;
                let handle = self.handles.add(Handle {
                    node: entry.node,
                    file: file.ok_or(Errno::IO)?,
                    read_only: false,
                    can_write: true,
                    is_direct,
                    checked: None,
                });
                Ok((entry, OpenOut { handle, flags: if is_direct { fuse::DIRECT_IO } else { 0 }, padding: 0 }))
            }
            // The host made it since the guest last looked. This has the guest look again, and open that.
            Err(Errno::EXIST) if !flags.is_exclusive => Err(Errno::STALE),
            Err(error) => Err(error),
        }
    }

    /// The user may put a secret in a file that the guest has open. So a small one is checked after it is read, and
    /// before the guest gets what was read.
    pub(super) fn read(&mut self, request: &Transfer, room: &mut Buffers<'_>) -> Result<usize> {
        let handle = self.handles.get(request.handle)?;
        let wanted = (request.size as usize).min(fuse::MAX_DATA);
        let size = Metadata::of(&handle.file)?.size;
        if size > MAX_SCANNED {
            return room.take(wanted).read_from(&handle.file, request.offset);
        }
        let mut bytes = vec![0; wanted.min(size.saturating_sub(request.offset) as usize)];
        let count = handle.file.read_at(&mut bytes, request.offset).map_err(errno)?;
        let node = handle.node;
        let checked = handle.checked;
        let now = Metadata::of(&handle.file)?;
        let fingerprint = Fingerprint::of(&now);
        if (checked != Some(fingerprint) || !fingerprint.is_stable()) && now.links > 0 {
            let found = self.find_shown(node)?;
            let is_same_file = Identity::of(&found.metadata) == Identity::of(&now);
            // The host has moved it, perhaps to a name that would hide it.
            let is_unchanged = checked.is_some_and(|checked| checked.has_same_content(&fingerprint));
            if !is_same_file || (found.path.is_none() && !is_unchanged) {
                return Err(Errno::STALE);
            }
            self.handles.note_checked(request.handle, fingerprint);
        }
        Ok(room.copy_in(&bytes[..count]))
    }

    pub(super) fn write(&mut self, request: &Transfer, given: &mut Buffers<'_>) -> Result<usize> {
        self.quota.spend(request.size.into())?;
        if request.flags & fuse::WRITE_FROM_CACHE == 0
            && let Some(cached) = self.tree.nodes.cached(self.handles.get(request.handle)?.node)
        {
            cached.note_write();
        }
        let data = given.take((request.size as usize).min(fuse::MAX_DATA));
        if data.size() != request.size as usize {
            return Err(Errno::INVAL);
        }
        // The guest's idea of the end may be a second old, and the host may be appending too.
        let appends = OpenFlags::from_wire(request.open_flags).appends && request.flags & fuse::WRITE_FROM_CACHE == 0;
        let (edit, at) = if appends {
            (Edit::AtEnd, WriteAt::End)
        } else {
            (Edit::From(request.offset), WriteAt::Offset(request.offset))
        };
        self.write_through(request.handle, edit, request.size.into(), |file| data.write_to(file, at))
    }

    pub(super) fn release(&mut self, number: u64) -> Result<()> {
        let Some(handle) = self.handles.release(number) else { return Ok(()) };
        if handle.can_write {
            self.finish(handle.node);
        }
        self.unlock_handle(handle.node, number)
    }
}
