//! Opens, reads, writes and closes files.

use super::Server;
use super::buffers::Buffers;
use super::change::{Edit, harmless};
use super::fuse::{self, EntryOut, Name, OpenOut, Transfer};
use super::handles::Handle;
use super::nodes::NodeId;
use crate::folders::{errno, reopen, status};
use crate::identity::{Fingerprint, Identity};
use crate::overlay::New;
use rustix::fs::{FileType, OFlags};
use rustix::io::{Errno, ReadWriteFlags, Result};
use sbx_secret_scan::MAX_SCANNED;
use std::os::unix::fs::FileExt;

/// Of the guest's flags, those that mean something on the host. Appending is decided write by write.
fn host_flags(flags: u32) -> OFlags {
    OFlags::from_bits_retain(flags) & (OFlags::RWMODE | OFlags::TRUNC)
}

impl Server {
    pub(super) fn open(&mut self, node: NodeId, flags: u32) -> Result<OpenOut> {
        let (flags, can_write) = (host_flags(flags), host_flags(flags) != OFlags::RDONLY);
        let (known, shown) = (self.tree.nodes.get(node)?.identity, self.find_shown(node)?);
        // What stands in for a host's file has just been made anew. The guest looks it up again, and so learns its size.
        if self.tree.nodes.get(node)?.identity != known {
            return Err(Errno::STALE);
        }
        // Until it is written to, a file that is open to write has not changed.
        let found = if flags.contains(OFlags::TRUNC) {
            self.admit(node, Edit::From(0))
        } else if can_write {
            self.writable(node)
        } else {
            Ok(shown)
        }?;
        let opened = reopen(&found.descriptor, flags).and_then(|file| {
            // Opened to write, one of several hard links on overlayfs becomes a file of its own. The guest looks it up again.
            let is_split = can_write
                && found.status.stx_nlink > 1
                && Identity::of(&status(&file, "")?) != Identity::of(&found.status);
            if is_split { Err(Errno::STALE) } else { Ok(file) }
        });
        let file = opened.inspect_err(|_| {
            if flags.contains(OFlags::TRUNC) {
                self.finish(node)
            }
        })?;
        if flags.contains(OFlags::TRUNC) {
            self.changed(node, &found, 0);
        }
        let state = Some((found.status.stx_ctime.tv_sec, found.status.stx_ctime.tv_nsec, found.status.stx_size));
        let is_unchanged = std::mem::replace(&mut self.tree.nodes.get_mut(node)?.opened_as, state) == state;
        // A page that was cached just as a write went past the cache could hide that write.
        let has_direct_writer = self.handles.of(node).any(|handle| handle.is_direct && handle.can_write);
        let cached = &mut self.tree.nodes.get_mut(node)?.cached;
        if flags.contains(OFlags::TRUNC) {
            cached.note_write();
        }
        // Through its cache, the guest would read only as far as the size that it remembers.
        let is_direct = has_direct_writer || cached.has_stale_size(&found.status);
        let caching = match is_direct {
            true => fuse::DIRECT_IO,
            false if is_unchanged => fuse::KEEP_CACHE,
            false => 0,
        };
        let judged = Some(Fingerprint::of(&found.status)).filter(|_| !flags.contains(OFlags::TRUNC));
        let handle = self.handles.add(Handle { node, file, read_only: found.read_only, can_write, is_direct, judged });
        // Most files are only read, and a flush would cost each of them another request. A read lock that was taken
        // through such a handle ends with its release instead.
        let flushing = if can_write { 0 } else { fuse::NO_FLUSH };
        Ok(OpenOut { handle, flags: caching | flushing, padding: 0 })
    }

    pub(super) fn create_and_open(
        &mut self,
        folder: NodeId,
        name: Name<'_>,
        flags: u32,
        mode: u32,
    ) -> Result<(EntryOut, OpenOut)> {
        match self.make(folder, name, New::File(harmless(mode, FileType::RegularFile), host_flags(flags))) {
            Ok((entry, file)) => {
                // The guest drops what it has cached of a changed file at the next open, so it need not fill that cache.
                let is_direct = host_flags(flags) & OFlags::RWMODE == OFlags::WRONLY;
                let handle = self.handles.add(Handle {
                    node: entry.node,
                    file: file.ok_or(Errno::IO)?,
                    read_only: false,
                    can_write: true,
                    is_direct,
                    judged: None,
                });
                Ok((entry, OpenOut { handle, flags: if is_direct { fuse::DIRECT_IO } else { 0 }, padding: 0 }))
            }
            // The host made it since the guest last looked. This has the guest look again, and open that.
            Err(Errno::EXIST) if flags & OFlags::EXCL.bits() == 0 => Err(Errno::STALE),
            Err(error) => Err(error),
        }
    }

    /// The user may put a secret in a file that the guest has open. So a small one is judged after it is read, and
    /// before the guest gets what was read.
    pub(super) fn read(&mut self, request: &Transfer, room: &mut Buffers<'_>) -> Result<usize> {
        let (handle, wanted) = (self.handles.get(request.handle)?, (request.size as usize).min(fuse::MAX_DATA));
        let size = status(&handle.file, "")?.stx_size;
        if size > MAX_SCANNED {
            return room.take(wanted).read_from(&handle.file, request.offset);
        }
        let mut bytes = vec![0; wanted.min(size.saturating_sub(request.offset) as usize)];
        let count = handle.file.read_at(&mut bytes, request.offset).map_err(errno)?;
        let (node, judged, now) = (handle.node, handle.judged, status(&handle.file, "")?);
        let fingerprint = Fingerprint::of(&now);
        if (judged != Some(fingerprint) || !fingerprint.is_settled()) && now.stx_nlink > 0 {
            let found = self.find_shown(node)?;
            let is_same_file = Identity::of(&found.status) == Identity::of(&now);
            // The host has moved it, perhaps to a name that would hide it.
            let is_unchanged = judged.is_some_and(|judged| judged.has_same_content(&fingerprint));
            if !is_same_file || (found.path.is_none() && !is_unchanged) {
                return Err(Errno::STALE);
            }
            self.handles.note_judged(request.handle, fingerprint);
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
        let appends = request.open_flags & OFlags::APPEND.bits() != 0 && request.flags & fuse::WRITE_FROM_CACHE == 0;
        let (edit, offset, flags) = if appends {
            (Edit::AtEnd, 0, ReadWriteFlags::APPEND)
        } else {
            (Edit::From(request.offset), request.offset, ReadWriteFlags::empty())
        };
        self.write_through(request.handle, edit, request.size.into(), |file| data.write_to(file, offset, flags))
    }

    pub(super) fn release(&mut self, number: u64) -> Result<()> {
        let Some(handle) = self.handles.release(number) else { return Ok(()) };
        if handle.can_write {
            self.finish(handle.node);
        }
        self.unlock_handle(handle.node, number)
    }
}
