//! Holes and clones, which APFS has.
#![allow(unsafe_code)]

use rustix::fs::{CWD, CloneFlags, fclonefileat};
use std::fs::{File, Permissions};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::SystemTime;

/// Both numbers must be multiples of the file system's block size.
pub fn punch_hole(file: &File, start: u64, length: u64) -> io::Result<()> {
    let hole = libc::fpunchhole_t { fp_flags: 0, reserved: 0, fp_offset: start as i64, fp_length: length as i64 };
    // SAFETY: the command only reads that structure.
    match unsafe { libc::fcntl(file.as_raw_fd(), libc::F_PUNCHHOLE, &raw const hole) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

/// Returns what is left to copy, which is all of it: macOS has no call for a part of a file.
pub fn copy_in_kernel(_source: &File, _target: &File, extent: Range<u64>) -> Range<u64> {
    extent
}

/// Creates `to` with the blocks of `source`. If it fails, it has left no file.
pub fn reflink(source: &File, to: &Path) -> io::Result<File> {
    fclonefileat(source, CWD, to, CloneFlags::NOOWNERCOPY)?;
    // A clone has its source's mode and times, and is to be like a new file.
    let renew = || {
        let target = File::open(to)?;
        target.set_permissions(Permissions::from_mode(0o600))?;
        target.set_modified(SystemTime::now())?;
        Ok(target)
    };
    renew().or_else(|error| std::fs::remove_file(to).and(Err(error)))
}

/// Whether a copy within this folder's file system takes no room.
pub fn can_reflink(folder: &Path) -> bool {
    rustix::fs::statfs(folder).is_ok_and(|found| found.f_fstypename.map(|byte| byte as u8).starts_with(b"apfs\0"))
}
