//! Answers one FUSE request at a time: bytes in, bytes out. Every byte in is the guest's.

use super::change::New;
use super::fuse::{self, Arguments, Attr, AttrOut, EntryOut, InHeader, OutHeader, ROOT, feature, opcode};
use super::handles::Handles;
use super::nodes::{NodeId, Nodes, status};
use super::tree::{Found, Tree, VALID_SECONDS};
use rustix::fs::{self, AtFlags, FallocateFlags, SeekFrom};
use rustix::io::{Errno, Result};
use zerocopy::{Immutable, IntoBytes};

pub struct Server {
    pub(super) tree: Tree,
    pub(super) handles: Handles,
}

fn put(reply: &mut Vec<u8>, value: impl IntoBytes + Immutable) {
    reply.extend(value.as_bytes());
}

impl Server {
    pub fn new(tree: Tree) -> Self {
        Self { tree, handles: Handles::default() }
    }

    /// Leaves `reply` empty if the request takes none, or is too short to have one.
    pub fn answer(&mut self, request: &[u8], reply: &mut Vec<u8>) {
        reply.clear();
        let mut arguments = Arguments(request);
        let Ok(header) = arguments.take::<InHeader>() else { return };
        if matches!(header.opcode, opcode::FORGET | opcode::BATCH_FORGET) {
            let _ = self.forget(&header, arguments);
            return;
        }
        put(reply, OutHeader::default());
        let error = match self.dispatch(&header, arguments, reply) {
            Ok(()) => 0,
            Err(error) => {
                reply.truncate(size_of::<OutHeader>());
                // It is the server that has run out, not the program in the guest.
                -(if error == Errno::MFILE { Errno::NFILE } else { error }).raw_os_error()
            }
        };
        let header = OutHeader { length: reply.len() as u32, error, unique: header.unique };
        reply[..size_of::<OutHeader>()].copy_from_slice(header.as_bytes());
    }

    /// A node's file. One that was deleted or moved away is still there while the guest holds it open.
    pub(super) fn find(&self, node: NodeId) -> Result<Found> {
        self.tree.find(node).or_else(|error| {
            let handle = self.handles.any_of(node).ok_or(error)?;
            let status = status(&handle.file, b"")?;
            // A folder that has left its share must not lead to what is put in it there.
            if fs::FileType::from_raw_mode(status.stx_mode.into()).is_dir() && status.stx_nlink > 0 {
                return Err(error);
            }
            let descriptor = rustix::io::fcntl_dupfd_cloexec(&handle.file, 0)?;
            Ok(Found { descriptor, status, share: self.tree.nodes.get(node)?.share, read_only: handle.read_only })
        })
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
        let fresh = |attr| AttrOut { valid_seconds: VALID_SECONDS, unused: 0, attr };
        match header.opcode {
            opcode::INIT => put(reply, self.start(&arguments.take()?)?),
            opcode::DESTROY => self.reset(),
            opcode::LOOKUP => match self.tree.look_up(node, arguments.name()?) {
                // An entry with no node lets the guest remember that the name is free.
                Err(Errno::NOENT) => put(reply, EntryOut { valid_seconds: [VALID_SECONDS; 2], ..EntryOut::default() }),
                entry => put(reply, entry?),
            },
            opcode::GETATTR if node == ROOT => {
                put(reply, fresh(Attr { inode: ROOT, mode: 0o040555, links: 2, ..Attr::default() }))
            }
            opcode::GETATTR => put(reply, fresh(self.tree.attributes(&self.find(node)?.status))),
            opcode::SETATTR => put(reply, fresh(self.tree.attributes(&self.set_attributes(node, &arguments.take()?)?))),
            opcode::READLINK => reply.extend(fs::readlinkat(self.find(node)?.descriptor, c"", Vec::new())?.as_bytes()),
            opcode::STATFS => put(reply, self.capacity(node)?),

            opcode::SYMLINK => put(reply, self.make(node, arguments.name()?, New::Symlink(arguments.text()?))?),
            opcode::MKNOD | opcode::MKDIR | opcode::LINK => {
                let new = match header.opcode {
                    opcode::MKNOD => New::Node(arguments.take::<[u32; 4]>()?[0]),
                    opcode::MKDIR => New::Folder(arguments.take::<[u32; 2]>()?[0]),
                    _ => New::HardLink(arguments.take()?),
                };
                put(reply, self.make(node, arguments.name()?, new)?);
            }
            opcode::UNLINK => self.remove(node, arguments.name()?, AtFlags::empty())?,
            opcode::RMDIR => self.remove(node, arguments.name()?, AtFlags::REMOVEDIR)?,
            opcode::RENAME | opcode::RENAME2 => {
                let folder = arguments.take()?;
                let flags = if header.opcode == opcode::RENAME2 { arguments.take::<[u32; 2]>()?[0] } else { 0 };
                self.rename((node, arguments.name()?), (folder, arguments.name()?), flags)?;
            }

            opcode::OPEN => put(reply, self.open(node, arguments.take()?)?),
            opcode::OPENDIR => put(reply, fuse::OpenOut { flags: 0, ..self.open(node, 0)? }),
            opcode::CREATE => {
                let request: fuse::CreateIn = arguments.take()?;
                let (entry, opened) = self.create_and_open(node, arguments.name()?, request.flags, request.mode)?;
                put(reply, entry);
                put(reply, opened);
            }
            opcode::READ => self.read(&arguments.take()?, reply)?,
            opcode::WRITE => put(reply, [self.write(&arguments.take()?, arguments.0)? as u32, 0]),
            opcode::READDIR | opcode::READDIRPLUS => {
                self.find(self.handles.get(Arguments(arguments.0).take()?)?.node)?;
                self.list(&arguments.take()?, header.opcode == opcode::READDIRPLUS, reply)?;
            }
            opcode::RELEASE | opcode::RELEASEDIR => self.handles.release(arguments.take()?),
            opcode::FSYNC | opcode::FSYNCDIR => fs::fsync(&self.handles.get(arguments.take()?)?.file)?,
            opcode::FALLOCATE => {
                let request: fuse::FallocateIn = arguments.take()?;
                let mode = FallocateFlags::from_bits_retain(request.mode);
                fs::fallocate(&self.handles.get(request.handle)?.file, mode, request.offset, request.length)?;
            }
            opcode::LSEEK => {
                let request: fuse::SeekIn = arguments.take()?;
                let from = if request.whence == libc::SEEK_DATA as u32 { SeekFrom::Data } else { SeekFrom::Hole };
                put(reply, fs::seek(&self.handles.get(request.handle)?.file, from(request.offset))?);
            }
            // The guest then does without, or keeps it to itself: locks, extended attributes, flush.
            _ => return Err(Errno::NOSYS),
        }
        Ok(())
    }

    fn reset(&mut self) {
        (self.tree.nodes, self.handles) = (Nodes::default(), Handles::default());
    }

    /// There is no write-back cache, so what the guest writes is on the host when `write` returns.
    fn start(&mut self, offer: &fuse::InitIn) -> Result<fuse::InitOut> {
        use feature::*;
        if offer.major != fuse::VERSION.0 {
            return Err(Errno::PROTO);
        }
        self.reset();
        let wanted = ASYNC_READ
            | ATOMIC_O_TRUNC
            | BIG_WRITES
            | AUTO_INVAL_DATA
            | DO_READDIRPLUS
            | READDIRPLUS_AUTO
            | PARALLEL_DIROPS
            | MAX_PAGES;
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
        let disk = fs::fstatvfs(self.find(node)?.descriptor)?;
        Ok(fuse::StatfsOut {
            counts: [disk.f_blocks, disk.f_bfree, disk.f_bavail, disk.f_files, disk.f_ffree],
            block_size: disk.f_bsize as u32,
            name_length: disk.f_namemax.min(255) as u32,
            fragment_size: disk.f_frsize as u32,
            unused: [0; 7],
        })
    }
}
