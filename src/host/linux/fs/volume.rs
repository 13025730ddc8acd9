//! How far a file system's inode numbers, birth times and events can be relied on.

use super::file_ref::path_to;
use super::metadata::Metadata;
use rustix::fs::{self, AtFlags, CWD, Timestamps};
use rustix::io::Result;
use std::os::fd::AsFd;

const EXFAT_SUPER_MAGIC: libc::c_long = 0x2011_bab0;
/// These number a file anew whenever the kernel has forgotten it.
const UNSTABLE_INODES: [libc::c_long; 3] = [libc::MSDOS_SUPER_MAGIC, EXFAT_SUPER_MAGIC, libc::FUSE_SUPER_MAGIC];

const ZFS_SUPER_MAGIC: libc::c_long = 0x2fc1_2fc1;
const BCACHEFS_SUPER_MAGIC: libc::c_long = 0xca45_1a4e;
const NTFS3_SUPER_MAGIC: libc::c_long = 0x7366_746e;
const LOCAL: [libc::c_long; 12] = [
    libc::EXT4_SUPER_MAGIC,
    libc::XFS_SUPER_MAGIC,
    libc::BTRFS_SUPER_MAGIC,
    libc::F2FS_SUPER_MAGIC,
    libc::TMPFS_MAGIC,
    libc::OVERLAYFS_SUPER_MAGIC,
    libc::ECRYPTFS_SUPER_MAGIC,
    libc::MSDOS_SUPER_MAGIC,
    EXFAT_SUPER_MAGIC,
    ZFS_SUPER_MAGIC,
    BCACHEFS_SUPER_MAGIC,
    NTFS3_SUPER_MAGIC,
];

/// Whether every change to the file system of `file` passes through this kernel, so that a watcher sees it. That is
/// taken to be false of one that is not known.
pub fn is_local(file: impl AsFd) -> bool {
    fs::fstatfs(file).is_ok_and(|found| LOCAL.contains(&found.f_type))
}

/// Whether `file` will have the same inode number after a reboot.
pub fn has_stable_inodes(file: impl AsFd) -> Result<bool> {
    Ok(!UNSTABLE_INODES.contains(&fs::fstatfs(file)?.f_type))
}

/// Makes sure that the birth time of `folder` will not change, and returns whether that worked.
///
/// On overlayfs a folder is born anew at its first change, so that change is made now.
pub fn fix_birth_time(folder: impl AsFd) -> Result<bool> {
    if fs::fstatfs(&folder)?.f_type != libc::OVERLAYFS_SUPER_MAGIC {
        return Ok(true);
    }
    let found = Metadata::of(&folder)?;
    let same = Timestamps { last_access: found.accessed.into(), last_modification: found.modified.into() };
    Ok(fs::utimensat(CWD, path_to(&folder), &same, AtFlags::empty()).is_ok())
}
