//! How far a file system's inode numbers, birth times and events can be relied on.

use crate::fs::FileRef;
use rustix::fs::{self, Timestamps};
use rustix::io::Result;
use std::os::fd::AsFd;

const BCACHEFS: u32 = 0xca45_1a4e;
const BTRFS: u32 = 0x9123_683e;
const ECRYPTFS: u32 = 0xf15f;
const EXFAT: u32 = 0x2011_bab0;
const EXT4: u32 = 0xef53;
const F2FS: u32 = 0xf2f5_2010;
const FAT: u32 = 0x4d44;
/// Also virtiofs.
const FUSE: u32 = 0x6573_5546;
const NTFS3: u32 = 0x7366_746e;
pub(super) const OVERLAYFS: u32 = 0x794c_7630;
const TMPFS: u32 = 0x0102_1994;
const XFS: u32 = 0x5846_5342;
const ZFS: u32 = 0x2fc1_2fc1;

/// These number a file anew whenever the kernel has forgotten it.
const UNSTABLE_INODES: [u32; 3] = [FAT, EXFAT, FUSE];
const LOCAL: [u32; 12] = [EXT4, XFS, BTRFS, F2FS, TMPFS, OVERLAYFS, ECRYPTFS, FAT, EXFAT, ZFS, BCACHEFS, NTFS3];

/// The number of the type of file system, whose own type varies with the C library.
pub(super) fn magic(file: impl AsFd) -> Result<u32> {
    Ok(fs::fstatfs(file)?.f_type as u32)
}

/// Whether every change to the file system of `file` passes through this kernel, so that a watcher sees it. That is
/// taken to be false of one that is not known.
pub fn is_local(file: impl AsFd) -> bool {
    magic(file).is_ok_and(|found| LOCAL.contains(&found))
}

/// Whether `file` will have the same inode number after a reboot.
pub fn has_stable_inodes(file: impl AsFd) -> Result<bool> {
    Ok(!UNSTABLE_INODES.contains(&magic(file)?))
}

/// Makes sure that the birth time of `folder` will not change, and returns whether that worked.
///
/// On overlayfs a folder is born anew at its first change, so that change is made now.
pub fn fix_birth_time(folder: impl AsFd) -> Result<bool> {
    if magic(&folder)? != OVERLAYFS {
        return Ok(true);
    }
    let folder = FileRef::of_open(folder)?;
    let found = folder.metadata()?;
    let same = Timestamps { last_access: found.accessed.into(), last_modification: found.modified.into() };
    Ok(folder.set_times(&same).is_ok())
}
