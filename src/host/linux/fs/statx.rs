//! A file's metadata, with its birth time.

use super::volume::{OVERLAYFS, magic};
use crate::fs::{FileTime, Metadata};
use rustix::fs::{self, AtFlags, Mode, OFlags, Statx, StatxFlags, StatxTimestamp};
use rustix::io::Result;
use sbx_base::sync::lock;
use std::collections::BTreeMap;
use std::ffi::CStr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Mutex;

/// With its inode number, it tells `folder` from one that gets that number later.
pub fn birth_time(folder: impl AsFd) -> Result<Option<FileTime>> {
    Ok(statx(folder.as_fd(), c"")?.born)
}

/// An empty `name` stands for `at` itself.
pub fn statx(at: BorrowedFd<'_>, name: &CStr) -> Result<Metadata> {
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
        magic(at)
    } else {
        magic(fs::openat(at, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?)
    };
    // Overlayfs supports this call, which some FUSE file systems do not.
    let is_overlayfs = file_system == Ok(OVERLAYFS);
    lock(&BY_MINOR).insert(found.stx_dev_minor, is_overlayfs);
    Ok(is_overlayfs)
}
