//! Opens, reads and writes files, and lists folders.

use super::fuse::{self, Dirent, EntryOut, Name, OpenOut, Transfer};
use super::handles::Handle;
use super::nodes::{Identity, NodeId, status};
use super::server::Server;
use super::tree::Found;
use rustix::fs::{OFlags, RawDir, SeekFrom};
use rustix::io::{Errno, ReadWriteFlags, Result};
use std::io::IoSlice;
use std::mem::MaybeUninit;
use zerocopy::IntoBytes;

/// Of the guest's flags, those that mean something on the host. Appending is decided write by write.
fn host_flags(flags: u32) -> OFlags {
    OFlags::from_bits_retain(flags) & (OFlags::RWMODE | OFlags::TRUNC)
}

impl Server {
    pub(super) fn open(&mut self, node: NodeId, flags: u32) -> Result<OpenOut> {
        let found = match host_flags(flags) {
            OFlags::RDONLY => {
                self.find(node).and_then(|found| Ok(Found { descriptor: found.reopen(OFlags::RDONLY)?, ..found }))
            }
            flags => self.open_to_write(node, flags),
        }?;
        let state = Some((found.status.stx_ctime.tv_sec, found.status.stx_ctime.tv_nsec, found.status.stx_size));
        let is_unchanged = std::mem::replace(&mut self.tree.nodes.get_mut(node)?.opened_as, state) == state;
        let handle = self.handles.add(Handle { node, file: found.descriptor.into(), read_only: found.read_only });
        Ok(OpenOut { handle, flags: if is_unchanged { fuse::KEEP_CACHE } else { 0 }, padding: 0 })
    }

    pub(super) fn create_and_open(
        &mut self,
        folder: NodeId,
        name: Name<'_>,
        flags: u32,
        mode: u32,
    ) -> Result<(EntryOut, OpenOut)> {
        match self.create(folder, name, host_flags(flags), mode) {
            Ok((entry, file)) => {
                let handle = self.handles.add(Handle { node: entry.node, file: file.into(), read_only: false });
                Ok((entry, OpenOut { handle, ..OpenOut::default() }))
            }
            // The host made it since the guest last looked. This has the guest look again, and open that.
            Err(Errno::EXIST) if flags & OFlags::EXCL.bits() == 0 => Err(Errno::STALE),
            Err(error) => Err(error),
        }
    }

    pub(super) fn read(&self, request: &Transfer, reply: &mut Vec<u8>) -> Result<()> {
        let (file, start) = (&self.handles.get(request.handle)?.file, reply.len());
        reply.resize(start + (request.size as usize).min(fuse::MAX_DATA), 0);
        let mut end = start;
        // The guest takes a short read for the end of the file.
        while end < reply.len() {
            match rustix::io::pread(file, &mut reply[end..], request.offset.saturating_add((end - start) as u64))? {
                0 => break,
                count => end += count,
            }
        }
        reply.truncate(end);
        Ok(())
    }

    /// The handle's own mode decides: only [`Self::open_to_write`] and [`Self::create`] give one that can write.
    pub(super) fn write(&self, request: &Transfer, data: &[u8]) -> Result<usize> {
        let file = &self.handles.get(request.handle)?.file;
        let data = data.get(..request.size as usize).ok_or(Errno::INVAL)?;
        // The guest's idea of the end may be a second old, and the host may be appending too.
        if request.open_flags & OFlags::APPEND.bits() != 0 && request.flags & fuse::WRITE_FROM_CACHE == 0 {
            return rustix::io::pwritev2(file, &[IoSlice::new(data)], 0, ReadWriteFlags::APPEND);
        }
        rustix::io::pwrite(file, data, request.offset)
    }

    /// With `plus`, each entry is also looked up.
    pub(super) fn list(&mut self, request: &Transfer, plus: bool, reply: &mut Vec<u8>) -> Result<()> {
        let handle = self.handles.get(request.handle)?;
        let (parent, share) = (handle.node, self.tree.nodes.get(handle.node)?.share);
        let device = Identity::of(&status(&handle.file, b"")?).device;
        rustix::fs::seek(&handle.file, SeekFrom::Start(request.offset))?;
        let (start, mut buffer) = (reply.len(), [MaybeUninit::uninit(); 4096]);
        let mut entries = RawDir::new(&handle.file, &mut buffer);
        while let Some(entry) = entries.next() {
            let entry = match entry {
                Err(error) if reply.len() == start => return Err(error),
                Err(_) => break,
                Ok(entry) => entry,
            };
            let name = entry.file_name().to_bytes();
            let size =
                (size_of::<Dirent>() + name.len()).next_multiple_of(8) + if plus { size_of::<EntryOut>() } else { 0 };
            let end = reply.len() + size;
            if end - start > (request.size as usize).min(fuse::MAX_DATA) {
                break;
            }
            if plus {
                // An entry that cannot be looked up is still listed, with no node.
                let found = Name::new(name)
                    .and_then(|name| self.tree.enter(share, parent, name, &status(&handle.file, name.bytes())?));
                reply.extend(found.unwrap_or_default().as_bytes());
            }
            let dirent = Dirent {
                inode: self.tree.inode_number(device, entry.ino()),
                next_offset: entry.next_entry_cookie(),
                name_length: name.len() as u32,
                kind: Some(entry.file_type().as_raw_mode() >> 12).filter(|kind| *kind != 0o17).unwrap_or(0),
            };
            reply.extend(dirent.as_bytes().iter().chain(name));
            reply.resize(end, 0);
        }
        Ok(())
    }
}
