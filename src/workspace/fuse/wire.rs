//! The FUSE messages and their numbers, as Linux's headers have them. The guest is Linux, whatever the host is.

use std::time::Duration;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const VERSION: (u32, u32) = (7, 38);
pub const ROOT: u64 = 1;
/// The most data in one read or write.
pub const MAX_DATA: usize = 1 << 20;
pub const MAX_MESSAGE: usize = sbx_protocol::shares::MAX_FUSE_MESSAGE;

pub mod opcode {
    pub const LOOKUP: u32 = 1;
    pub const FORGET: u32 = 2;
    pub const GETATTR: u32 = 3;
    pub const SETATTR: u32 = 4;
    pub const READLINK: u32 = 5;
    pub const SYMLINK: u32 = 6;
    pub const MKNOD: u32 = 8;
    pub const MKDIR: u32 = 9;
    pub const UNLINK: u32 = 10;
    pub const RMDIR: u32 = 11;
    pub const RENAME: u32 = 12;
    pub const LINK: u32 = 13;
    pub const READ: u32 = 15;
    pub const WRITE: u32 = 16;
    pub const STATFS: u32 = 17;
    pub const RELEASE: u32 = 18;
    pub const FSYNC: u32 = 20;
    pub const INIT: u32 = 26;
    pub const FSYNCDIR: u32 = 30;
    pub const CREATE: u32 = 35;
    pub const DESTROY: u32 = 38;
    pub const IOCTL: u32 = 39;
    pub const BATCH_FORGET: u32 = 42;
    pub const FALLOCATE: u32 = 43;
    pub const READDIRPLUS: u32 = 44;
    pub const RENAME2: u32 = 45;
    pub const LSEEK: u32 = 46;

    /// These change no share, so they need not wait for an `undo`.
    pub const READING: [u32; 8] = [LOOKUP, GETATTR, READLINK, READ, STATFS, READDIRPLUS, RELEASE, IOCTL];
}

pub mod feature {
    pub const ASYNC_READ: u32 = 1;
    pub const BIG_WRITES: u32 = 1 << 5;
    pub const AUTO_INVAL_DATA: u32 = 1 << 12;
    pub const DO_READDIRPLUS: u32 = 1 << 13;
    pub const PARALLEL_DIROPS: u32 = 1 << 18;
    pub const MAX_PAGES: u32 = 1 << 22;
    pub const CACHE_SYMLINKS: u32 = 1 << 23;
}

/// Which fields of [`SetAttr`] count.
pub mod set {
    pub const MODE: u32 = 1;
    pub const UID: u32 = 1 << 1;
    pub const GID: u32 = 1 << 2;
    pub const SIZE: u32 = 1 << 3;
    pub const ATIME: u32 = 1 << 4;
    pub const MTIME: u32 = 1 << 5;
    pub const ATIME_NOW: u32 = 1 << 7;
    pub const MTIME_NOW: u32 = 1 << 8;
}

/// Of `open(2)`. These are the same in x86-64 and arm64 guests. `O_DIRECT`, `O_DIRECTORY`, `O_NOFOLLOW` and
/// `O_LARGEFILE` are not, so to use one of those takes the guest's architecture.
pub mod open_flag {
    pub const RDONLY: u32 = 0;
    pub const WRONLY: u32 = 1;
    pub const ACCMODE: u32 = 3;
    pub const EXCL: u32 = 0o200;
    #[allow(dead_code, reason = "only a client needs it")]
    pub const TRUNC: u32 = 0o1000;
    pub const APPEND: u32 = 0o2000;
}

pub mod rename_flag {
    pub const NOREPLACE: u32 = 1;
    pub const EXCHANGE: u32 = 1 << 1;
}

pub mod whence {
    pub const DATA: u32 = 3;
    pub const HOLE: u32 = 4;
}

pub mod fallocate_flag {
    pub const KEEP_SIZE: u32 = 0x01;
    pub const PUNCH_HOLE: u32 = 0x02;
    pub const ZERO_RANGE: u32 = 0x10;
}

/// The upper bits of a mode.
pub mod file_type {
    pub const MASK: u32 = 0o170000;
    pub const FIFO: u32 = 0o010000;
    pub const CHARACTER_DEVICE: u32 = 0o020000;
    pub const DIRECTORY: u32 = 0o040000;
    pub const BLOCK_DEVICE: u32 = 0o060000;
    pub const REGULAR: u32 = 0o100000;
    pub const SYMLINK: u32 = 0o120000;
    pub const SOCKET: u32 = 0o140000;
}

/// The lower bits of a mode.
pub mod permission {
    /// Read, write and execute, for the owner, the group and others. POSIX fixes these, and the three below.
    pub const ACCESS: u32 = 0o777;
    pub const STICKY: u32 = 0o1000;
    pub const SETGID: u32 = 0o2000;
    pub const SETUID: u32 = 0o4000;
}

pub const KEEP_CACHE: u32 = 1 << 1;
pub const WRITE_FROM_CACHE: u32 = 1;

macro_rules! messages {
    ($($name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        #[repr(C)]
        #[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
        pub struct $name { $(pub $field: $type),* }
    )*};
}

messages! {
    InHeader { length: u32, opcode: u32, unique: u64, node: u64, uid: u32, gid: u32, thread: u32, unused: u32 }
    OutHeader { length: u32, error: i32, unique: u64 }
    InitIn { major: u32, minor: u32, max_readahead: u32, features: u32 }
    InitOut {
        major: u32, minor: u32, max_readahead: u32, features: u32, max_background: u16, congestion: u16,
        max_write: u32, time_granularity: u32, max_pages: u16, alignment: u16, more_features: u32, unused: [u32; 7],
    }
    Attr {
        inode: u64, size: u64, blocks: u64, seconds: [i64; 3], nanoseconds: [u32; 3],
        mode: u32, links: u32, uid: u32, gid: u32, device: u32, block_size: u32, flags: u32,
    }
    EntryOut { node: u64, generation: u64, valid_seconds: [u64; 2], valid_nanoseconds: [u32; 2], attr: Attr }
    AttrOut { valid_seconds: u64, valid_nanoseconds: u32, unused: u32, attr: Attr }
    SetAttr {
        valid: u32, padding: u32, handle: u64, size: u64, lock_owner: u64, seconds: [i64; 3], nanoseconds: [u32; 3],
        mode: u32, unused: u32, uid: u32, gid: u32, more_unused: u32,
    }
    CreateIn { flags: u32, mode: u32, unused: [u32; 2] }
    OpenOut { handle: u64, flags: u32, padding: u32 }
    Transfer { handle: u64, offset: u64, size: u32, flags: u32, lock_owner: u64, open_flags: u32, padding: u32 }
    FallocateIn { handle: u64, offset: u64, length: u64, mode: u32, padding: u32 }
    SeekIn { handle: u64, offset: u64, whence: u32, padding: u32 }
    IoctlIn { handle: u64, flags: u32, command: u32, address: u64, sizes: [u32; 2] }
    IoctlOut { result: u32, unused: [u32; 3] }
    StatfsOut { counts: [u64; 5], block_size: u32, name_length: u32, fragment_size: u32, unused: [u32; 7] }
    Dirent { inode: u64, next_offset: u64, name_length: u32, kind: u32 }
}

impl Attr {
    pub fn add_to_modified(&mut self, nanoseconds: u16) {
        self.nanoseconds[1] = (self.nanoseconds[1] + u32::from(nanoseconds)) % 1_000_000_000;
    }
}

impl AttrOut {
    pub fn new(attr: Attr, lifetime: Duration) -> Self {
        Self { valid_seconds: lifetime.as_secs(), valid_nanoseconds: lifetime.subsec_nanos(), unused: 0, attr }
    }
}

impl EntryOut {
    /// With the node 0, it lets the guest remember that the name is free.
    pub fn new(node: u64, name_lifetime: Duration, described: AttrOut) -> Self {
        Self {
            node,
            generation: 0,
            valid_seconds: [name_lifetime.as_secs(), described.valid_seconds],
            valid_nanoseconds: [name_lifetime.subsec_nanos(), described.valid_nanoseconds],
            attr: described.attr,
        }
    }
}
