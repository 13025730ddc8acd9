//! How far a file system's inode numbers, birth times and events can be relied on.

use crate::fs::{FileTime, Troublesome};
use rustix::fs;
use rustix::io::Result;
use std::os::fd::AsFd;

/// Whether every change to the file system of `file` passes through this kernel, so that a watcher sees it.
pub fn is_local(file: impl AsFd) -> bool {
    fs::fstatfs(file).is_ok_and(|found| found.f_flags & libc::MNT_LOCAL as u32 != 0)
}

/// Whether `file` will have the same inode number after a reboot.
pub fn has_stable_inodes(file: impl AsFd) -> Result<bool> {
    let name = fs::fstatfs(file)?.f_fstypename.map(|byte| byte as u8);
    Ok(name.starts_with(b"apfs\0") || name.starts_with(b"hfs\0"))
}

/// With its inode number, it tells `folder` from one that gets that number later.
///
/// The real one moves when a folder is dated back, as by `tar`. But Apple's file systems give out no number twice, so
/// there any fixed time will do.
pub fn birth_time(folder: impl AsFd) -> Result<Option<FileTime>> {
    Ok(has_stable_inodes(folder)?.then(FileTime::default))
}

/// Whether [`birth_time`] will stay as it is, which it always does.
pub fn fix_birth_time(_folder: impl AsFd) -> Result<bool> {
    Ok(true)
}

/// macOS has neither of them.
pub(crate) fn troublesome(_path: &std::path::Path) -> Option<Troublesome> {
    None
}
