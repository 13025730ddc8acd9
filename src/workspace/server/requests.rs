//! Handles one FUSE request at a time: bytes in, bytes out. Every byte in is the guest's.

use super::Server;
use super::buffers::Buffers;
use super::cache::LONG;
use super::mutations::Edit;
use super::nodes::NodeId;
use crate::changes::Owner;
use crate::fuse::translate::{self, OpenFlags, safe_permissions};
use crate::fuse::{self, Arguments, Attr, AttrOut, InHeader, Name, OutHeader, ROOT, feature, opcode};
use crate::overlay::New;
use rustix::fs::{self, FileType};
use rustix::io::{Errno, Result};
use sbx_host::fs::Allocation;
use sbx_protocol::shares::REFRESH_GROUP;
use zerocopy::{Immutable, IntoBytes};

pub(super) fn put(reply: &mut Vec<u8>, value: impl IntoBytes + Immutable) {
    reply.extend(value.as_bytes());
}

impl Server {
    /// Returns the length of its reply in `room`: none if the request takes none, or is too short to have one.
    pub fn handle_request(&mut self, mut given: Buffers<'_>, mut room: Buffers<'_>) -> usize {
        // All but a file's content is copied out first, so the guest cannot change it once it has been checked.
        let mut request = Vec::with_capacity(512);
        let mut reply = Vec::with_capacity(512);
        given.copy_out(size_of::<InHeader>(), &mut request);
        let Ok(header) = Arguments(&request).take::<InHeader>() else { return 0 };
        self.caller = Owner { uid: header.uid, gid: header.gid };
        request.clear();
        given.copy_out(
            if header.opcode == opcode::WRITE { size_of::<fuse::Transfer>() } else { fuse::MAX_MESSAGE },
            &mut request,
        );
        let mut arguments = Arguments(&request);
        if matches!(header.opcode, opcode::FORGET | opcode::BATCH_FORGET) {
            // These take no reply, so the guest cannot be told.
            if let Err(error) = self.forget(&header, arguments) {
                tracing::debug!(%error, "a FORGET request is cut short");
            }
            self.end_watches();
            return 0;
        }
        let mut for_header = room.take(size_of::<OutHeader>());
        let carry_out = |server: &mut Self| {
            if !server.replay(&header, Arguments(arguments.0), &mut reply)? {
                server.check_room(&header, Arguments(arguments.0))?;
                match header.opcode {
                    opcode::READ => return server.read(header.node, &arguments.take()?, &mut room),
                    opcode::WRITE => {
                        put(&mut reply, [server.write(header.node, &arguments.take()?, &mut given)? as u32, 0])
                    }
                    _ => server.dispatch(&header, arguments, &mut reply)?,
                }
            }
            Ok(room.copy_in(&reply))
        };
        let outcome = if opcode::READING.contains(&header.opcode) {
            self.overlay.recorder.catch_up().and_then(|()| carry_out(self))
        } else {
            self.exclusively(carry_out)
        };
        self.follow_effects();
        if outcome == Err(Errno::ROFS) {
            self.note_refusal(header.node);
        }
        for_header.copy_in(OutHeader::new(header.unique, outcome).as_bytes()) + outcome.unwrap_or(0)
    }

    fn forget(&mut self, header: &InHeader, mut arguments: Arguments<'_>) -> Result<()> {
        if header.opcode == opcode::FORGET {
            self.tree.nodes.forget(header.node, arguments.take()?);
            return Ok(());
        }
        for _ in 0..arguments.take::<[u32; 2]>()?[0] {
            let [node, count] = arguments.take::<[u64; 2]>()?;
            self.tree.nodes.forget(node, count);
        }
        Ok(())
    }

    fn dispatch(&mut self, header: &InHeader, mut arguments: Arguments<'_>, reply: &mut Vec<u8>) -> Result<()> {
        let node = header.node;
        match header.opcode {
            opcode::INIT => put(reply, self.start(&arguments.take()?)?),
            opcode::DESTROY => self.reset(),
            opcode::LOOKUP => {
                let given = arguments.name()?;
                // Init wants the name dropped. If it were cached anew, the edit could not be replayed to file watchers.
                if header.gid == REFRESH_GROUP && !self.is_known(node, given)? {
                    return Err(Errno::NOENT);
                }
                let name = self.real_name(node, given)?;
                let mut entry = self.look_up(node, Name::new(&name)?)?;
                // No event would come under an alias.
                if name != given.bytes() {
                    entry.valid_seconds[0] = 0;
                }
                put(reply, entry);
            }
            opcode::GETATTR if node == ROOT => {
                let attr = Attr { inode: ROOT, mode: fuse::file_type::DIRECTORY | 0o555, links: 2, ..Attr::default() };
                put(reply, AttrOut::new(attr, LONG));
            }
            opcode::GETATTR if header.gid == REFRESH_GROUP => put(reply, self.refresh(node)?),
            opcode::GETATTR => {
                let found = self.find(node)?;
                put(reply, self.describe(node, &found.metadata, found.path.as_deref())?);
            }
            opcode::SETATTR => {
                let found = self.set_attributes(node, &arguments.take()?)?;
                put(reply, self.describe(node, &found.metadata, found.path.as_deref())?);
            }
            opcode::READLINK => reply.extend(self.find(node)?.file.read_link()?),
            opcode::STATFS => put(reply, self.capacity(node)?),

            opcode::SYMLINK => {
                let name = arguments.name()?;
                self.check_free(node, name)?;
                put(reply, self.make(node, name, New::Symlink(arguments.text()?))?);
            }
            opcode::MKDIR => {
                let mode = safe_permissions(arguments.take::<[u32; 2]>()?[0], FileType::Directory);
                let name = arguments.name()?;
                self.check_free(node, name)?;
                put(reply, self.make(node, name, New::Folder(mode))?);
            }
            opcode::MKNOD => {
                let mode = arguments.take::<[u32; 4]>()?[0];
                let kind @ (FileType::RegularFile | FileType::Fifo | FileType::Socket) = translate::file_kind(mode)
                else {
                    return Err(Errno::PERM);
                };
                put(reply, self.make(node, arguments.name()?, New::Node(kind, safe_permissions(mode, kind)))?);
            }
            opcode::LINK => put(reply, self.link(arguments.take()?, node, arguments.name()?)?),
            opcode::UNLINK | opcode::RMDIR => {
                let name = self.real_name(node, arguments.name()?)?;
                self.remove(node, Name::new(&name)?, header.opcode == opcode::RMDIR)?;
            }
            opcode::RENAME | opcode::RENAME2 => {
                let folder = arguments.take()?;
                let flags = if header.opcode == opcode::RENAME2 { arguments.take::<[u32; 2]>()?[0] } else { 0 };
                let old = self.real_name(node, arguments.name()?)?;
                let new = self.real_name(folder, arguments.name()?)?;
                self.rename((node, Name::new(&old)?), (folder, Name::new(&new)?), translate::rename_mode(flags)?)?;
            }

            opcode::CREATE => {
                let request: fuse::CreateIn = arguments.take()?;
                put(reply, self.create(node, arguments.name()?, OpenFlags::from_wire(request.flags), request.mode)?);
                put(reply, fuse::OpenOut { flags: fuse::KEEP_CACHE, ..fuse::OpenOut::default() });
            }
            opcode::READDIRPLUS => self.list(node, &arguments.take()?, reply)?,
            // Some kernels send it for a file that was created.
            opcode::RELEASE => {}
            opcode::IOCTL => self.ioctl(arguments, reply)?,
            opcode::FSYNC | opcode::FSYNCDIR => self.flush_to_disk(node)?,
            opcode::FALLOCATE => {
                let request: fuse::FallocateIn = arguments.take()?;
                let mode = translate::allocation(request.mode)?;
                self.quota.spend(if mode == Allocation::PunchHole { 0 } else { request.length })?;
                // Only to reserve room destroys nothing, wherever that is.
                let only_reserves = matches!(mode, Allocation::Reserve { .. });
                let edit = if only_reserves { Edit::AtEnd } else { Edit::From(request.offset) };
                self.write_through(node, edit, 0, |file| {
                    sbx_host::fs::allocate(file, mode, request.offset, request.length)
                })?;
            }
            opcode::LSEEK => {
                let request: fuse::SeekIn = arguments.take()?;
                let target = translate::seek_target(request.whence)?;
                put(reply, sbx_host::fs::seek(self.reader(node)?, target, request.offset)?);
            }
            // The guest then does without, as it does for extended attributes. So it opens and closes files and
            // folders with no request at all, and keeps what it has cached of them.
            _ => return Err(Errno::NOSYS),
        }
        Ok(())
    }

    fn reset(&mut self) {
        self.locks = Default::default();
        self.close_writers();
        for node in self.tree.nodes.ids() {
            self.tree.nodes.forget(node, u64::MAX);
        }
        self.end_watches();
    }

    /// There is no write-back cache, so what the guest writes is on the host when `write` returns.
    fn start(&mut self, offer: &fuse::InitIn) -> Result<fuse::InitOut> {
        use feature::*;
        if offer.major != fuse::VERSION.0 {
            return Err(Errno::PROTO);
        }
        self.reset();
        let wanted =
            ASYNC_READ | BIG_WRITES | AUTO_INVAL_DATA | DO_READDIRPLUS | PARALLEL_DIROPS | MAX_PAGES | CACHE_SYMLINKS;
        Ok(fuse::InitOut {
            major: fuse::VERSION.0,
            minor: fuse::VERSION.1,
            max_readahead: offer.max_readahead,
            features: offer.features & wanted,
            max_background: 64,
            congestion: 48,
            max_write: fuse::MAX_DATA as u32,
            time_granularity: 1,
            max_pages: (fuse::MAX_DATA / 4096) as u16,
            ..fuse::InitOut::default()
        })
    }

    fn capacity(&self, node: NodeId) -> Result<fuse::StatfsOut> {
        if node == ROOT {
            return Ok(fuse::StatfsOut::default());
        }
        let place = self.find(node)?.file;
        let disk = fs::fstatvfs(place.file_system())?;
        let available =
            disk.f_bavail.min(sbx_base::disk_reserve::Space::of(place.file_system()).headroom() / disk.f_frsize.max(1));
        Ok(fuse::StatfsOut {
            counts: [disk.f_blocks, disk.f_bfree, available, disk.f_files, disk.f_ffree],
            block_size: disk.f_bsize as u32,
            name_length: disk.f_namemax.min(255) as u32,
            fragment_size: disk.f_frsize as u32,
            unused: [0; 7],
        })
    }
}
