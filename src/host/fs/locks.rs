//! Byte-range locks that belong to an open file, and not to the process. No call here waits.
//!
//! They conflict with other programs' POSIX record locks, and end when the last duplicate of the descriptor is closed.

use super::last_errno;
use rustix::io::{Errno, Result};
use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockKind {
    Read,
    Write,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RangeLock {
    pub bytes: Range<u64>,
    pub kind: LockKind,
}

impl RangeLock {
    /// As the end of a range: however long the file grows.
    pub const UNBOUNDED: u64 = 1 << 63;
}

#[allow(unsafe_code, clippy::unnecessary_cast, reason = "the constants' types vary with the system")]
fn fcntl(file: &File, command: i32, bytes: Range<u64>, kind: Option<LockKind>) -> Result<libc::flock> {
    let kind = match kind {
        Some(LockKind::Read) => libc::F_RDLCK,
        Some(LockKind::Write) => libc::F_WRLCK,
        None => libc::F_UNLCK,
    };
    let mut lock = libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: bytes.start as i64,
        l_len: if bytes.end == RangeLock::UNBOUNDED { 0 } else { (bytes.end - bytes.start) as i64 },
        l_pid: 0,
    };
    // SAFETY: both lock commands read and write only `lock`, which outlives the call.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        0 => Ok(lock),
        _ => Err(last_errno()),
    }
}

/// Locks `bytes`, or unlocks them for `None`. `AGAIN` or `ACCESS` if another lock is in the way.
pub fn set_range_lock(file: &File, bytes: Range<u64>, kind: Option<LockKind>) -> Result<()> {
    fcntl(file, libc::F_OFD_SETLK, bytes, kind)?;
    Ok(())
}

/// A lock of somebody else's that is in the way of `wanted`.
pub fn conflicting_range_lock(file: &File, wanted: RangeLock) -> Result<Option<RangeLock>> {
    let found = fcntl(file, libc::F_OFD_GETLK, wanted.bytes, Some(wanted.kind))?;
    let kind = match found.l_type as _ {
        libc::F_RDLCK => LockKind::Read,
        libc::F_WRLCK => LockKind::Write,
        libc::F_UNLCK => return Ok(None),
        _ => return Err(Errno::INVAL),
    };
    let start = found.l_start as u64;
    let end = if found.l_len == 0 { RangeLock::UNBOUNDED } else { start + found.l_len as u64 };
    Ok(Some(RangeLock { bytes: start..end, kind }))
}

/// Whether any process has `file` open for writing, or mapped so, under any of its names. `None` if that cannot be
/// told, as of another user's file. `file` itself must be open only for reading.
pub fn has_writer(file: &File) -> Option<bool> {
    #[cfg(target_os = "linux")]
    if !crate::is_portable() {
        return super::os::refuses_read_lease(file);
    }
    // Only Linux has a way to ask.
    let _ = file;
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_open_files_of_one_process_conflict() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let held = RangeLock { bytes: 5..RangeLock::UNBOUNDED, kind: LockKind::Write };
        set_range_lock(file.as_file(), held.bytes.clone(), Some(held.kind)).unwrap();
        let other = file.reopen().unwrap();
        let conflict = |bytes| conflicting_range_lock(&other, RangeLock { bytes, kind: LockKind::Read }).unwrap();
        assert_eq!([conflict(0..5), conflict(0..6)], [None, Some(held)]);
    }
}
