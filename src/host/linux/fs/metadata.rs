//! What the host knows of a file.

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Statx, StatxFlags, StatxTimestamp, Timespec};
use rustix::io::Result;
use sbx_base::sync::lock;
use std::collections::BTreeMap;
use std::ffi::CStr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Mutex;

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
    /// gives it a new one.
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
        FileType::from_raw_mode(self.mode.into())
    }
}

/// An empty `name` stands for `at` itself.
fn query(at: BorrowedFd<'_>, name: &CStr) -> Result<Metadata> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW;
    let found = fs::statx(at, name, flags, StatxFlags::BASIC_STATS | StatxFlags::BTIME)?;
    let time = |time: StatxTimestamp| FileTime { seconds: time.tv_sec, nanoseconds: time.tv_nsec };
    let has_birth_time = StatxFlags::from_bits_retain(found.stx_mask).contains(StatxFlags::BTIME);
    let born = if is_on_overlayfs(at, name, &found)? { FileTime::default() } else { time(found.stx_btime) };
    Ok(Metadata {
        device: (found.stx_dev_major, found.stx_dev_minor),
        inode: found.stx_ino,
        mode: found.stx_mode,
        links: found.stx_nlink,
        size: found.stx_size,
        blocks: found.stx_blocks,
        block_size: found.stx_blksize,
        accessed: time(found.stx_atime),
        modified: time(found.stx_mtime),
        changed: time(found.stx_ctime),
        born: has_birth_time.then_some(born),
    })
}

/// The kernel is asked once for each device, and never for a block device.
fn is_on_overlayfs(at: BorrowedFd<'_>, name: &CStr, found: &Statx) -> Result<bool> {
    static BY_MINOR: Mutex<BTreeMap<u32, bool>> = Mutex::new(BTreeMap::new());
    if found.stx_dev_major != 0 {
        return Ok(false);
    }
    if let Some(known) = lock(&BY_MINOR).get(&found.stx_dev_minor) {
        return Ok(*known);
    }
    let file_system = if name.is_empty() {
        fs::fstatfs(at)
    } else {
        fs::fstatfs(fs::openat(at, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?)
    };
    // Overlayfs supports this call, which some FUSE file systems do not.
    let is_overlayfs = file_system.is_ok_and(|found| found.f_type == libc::OVERLAYFS_SUPER_MAGIC);
    lock(&BY_MINOR).insert(found.stx_dev_minor, is_overlayfs);
    Ok(is_overlayfs)
}
