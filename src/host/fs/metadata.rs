//! What the host knows of a file.

use rustix::fs::{self, AtFlags, FileType, Mode, RawMode, Timespec};
use rustix::io::Result;
use std::ffi::CStr;
use std::os::fd::{AsFd, BorrowedFd};

/// A device's major and minor number.
pub type DeviceId = (u32, u32);

/// Since the Unix epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FileTime {
    pub seconds: i64,
    pub nanoseconds: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Metadata {
    pub device: DeviceId,
    pub inode: u64,
    /// The type and the permissions, in the encoding that every Unix, git and tar share: `0o100644` is a regular file.
    pub mode: u16,
    pub links: u32,
    pub size: u64,
    /// Of 512 bytes each.
    pub blocks: u64,
    /// The size of write that the file system prefers.
    pub block_size: u32,
    pub accessed: FileTime,
    pub modified: FileTime,
    pub changed: FileTime,
    /// Absent if the file system keeps none. On overlayfs it is the epoch, since the first change to a file there
    /// gives it a new one. Also absent on the portable path: macOS moves it when a file is dated back, and APFS
    /// never gives an inode number out again anyway.
    pub born: Option<FileTime>,
}

impl From<FileTime> for Timespec {
    #[inline]
    fn from(time: FileTime) -> Self {
        Self { tv_sec: time.seconds, tv_nsec: time.nanoseconds.into() }
    }
}

impl Metadata {
    /// Of an open file, or of a root.
    #[inline]
    pub fn of(file: impl AsFd) -> Result<Self> {
        query(file.as_fd(), c"")
    }

    /// Of the entry `name` in `folder`. A symbolic link is not followed.
    #[inline]
    pub fn at(folder: impl AsFd, name: impl rustix::path::Arg) -> Result<Self> {
        name.into_with_c_str(|name| query(folder.as_fd(), name))
    }

    #[inline]
    pub fn kind(&self) -> FileType {
        file_type(self.mode)
    }

    /// Whether both are of one file, given that they were taken a moment apart.
    pub(crate) fn is_same_file(&self, other: &Self) -> bool {
        (self.device, self.inode, self.kind()) == (other.device, other.inode, other.kind())
    }
}

/// The type in a [`Metadata::mode`].
#[inline]
pub fn file_type(mode: u16) -> FileType {
    FileType::from_raw_mode(mode as RawMode)
}

/// The rest of a [`Metadata::mode`].
#[inline]
pub fn permissions(mode: u16) -> Mode {
    Mode::from_raw_mode((mode & 0o7777) as RawMode)
}

/// An empty `name` stands for `at` itself.
#[allow(clippy::unnecessary_cast, reason = "the fields' types vary with the system")]
fn query(at: BorrowedFd<'_>, name: &CStr) -> Result<Metadata> {
    #[cfg(target_os = "linux")]
    if !crate::is_portable() {
        return super::os::statx(at, name);
    }
    let found = if name.is_empty() { fs::fstat(at) } else { fs::statat(at, name, AtFlags::SYMLINK_NOFOLLOW) }?;
    let mode = found.st_mode as u16;
    Ok(Metadata {
        device: (fs::major(found.st_dev), fs::minor(found.st_dev)),
        inode: found.st_ino,
        // On macOS a link has permissions of its own, which git and a Linux guest know nothing of.
        mode: if file_type(mode).is_symlink() { mode | 0o777 } else { mode },
        links: found.st_nlink as u32,
        size: found.st_size as u64,
        blocks: found.st_blocks as u64,
        block_size: found.st_blksize as u32,
        accessed: FileTime { seconds: found.st_atime, nanoseconds: found.st_atime_nsec as u32 },
        modified: FileTime { seconds: found.st_mtime, nanoseconds: found.st_mtime_nsec as u32 },
        changed: FileTime { seconds: found.st_ctime, nanoseconds: found.st_ctime_nsec as u32 },
        born: None,
    })
}
