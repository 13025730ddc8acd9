//! Allocates an open file's space, finds its holes, and makes writes durable.
#![allow(unsafe_code)]

use crate::fs::{Metadata, SeekTo, last_errno};
use rustix::fs::{self, SeekFrom};
use rustix::io::{Errno, Result};
use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};

/// APFS has taken data that was written through a mapping for a hole. So holes are looked for only in a file that has
/// this many bytes of them, and only once it is flushed.
const MIN_HOLES: u64 = 64 << 20;
/// From `unistd.h`.
const SYNC_VOLUME_FULLSYNC: libc::c_int = 0x01;
const SYNC_VOLUME_WAIT: libc::c_int = 0x02;

unsafe extern "C" {
    safe fn fsync_volume_np(file: libc::c_int, flags: libc::c_int) -> libc::c_int;
}

/// The file keeps its size. Space can be set aside only past its end.
pub fn reserve(file: &File, range: Range<u64>) -> Result<()> {
    let length = range.end.saturating_sub(Metadata::of(file)?.size);
    if length == 0 {
        return Ok(());
    }
    let mut store = libc::fstore_t {
        fst_flags: libc::F_ALLOCATEALL,
        fst_posmode: libc::F_PEOFPOSMODE,
        fst_offset: 0,
        fst_length: length as i64,
        fst_bytesalloc: 0,
    };
    // SAFETY: the command reads and writes only `store`, which outlives the call.
    match unsafe { libc::fcntl(file.as_raw_fd(), libc::F_PREALLOCATE, &raw mut store) } {
        -1 => Err(allocation_error()),
        _ => Ok(()),
    }
}

/// The range must be of whole blocks.
pub fn punch_hole(file: &File, range: Range<u64>) -> Result<()> {
    let fp_length = (range.end - range.start) as i64;
    let hole = libc::fpunchhole_t { fp_flags: 0, reserved: 0, fp_offset: range.start as i64, fp_length };
    // SAFETY: the command only reads `hole`, which outlives the call.
    match unsafe { libc::fcntl(file.as_raw_fd(), libc::F_PUNCHHOLE, &raw const hole) } {
        -1 => Err(allocation_error()),
        _ => Ok(()),
    }
}

/// A file system that lacks a command may not know it at all.
fn allocation_error() -> Errno {
    Some(last_errno()).filter(|error| *error != Errno::NOTTY).unwrap_or(Errno::OPNOTSUPP)
}

/// Where the first data or hole at or after `offset` is. `NXIO` if there is none. It may move the file's offset.
pub fn seek(file: &File, to: SeekTo, offset: u64) -> Result<u64> {
    let found = fs::fstat(file)?;
    let size = found.st_size as u64;
    if offset >= size {
        return Err(Errno::NXIO);
    }
    // A compressed file has few blocks too.
    let is_sparse =
        size.saturating_sub(found.st_blocks as u64 * 512) >= MIN_HOLES && found.st_flags & libc::UF_COMPRESSED == 0;
    // To report no hole is never wrong.
    let hole =
        if is_sparse { fs::fsync(file).and_then(|()| fs::seek(file, SeekFrom::Hole(offset))).ok() } else { None };
    match (to, hole.unwrap_or(size)) {
        (SeekTo::Hole, hole) => Ok(hole),
        // From within data, `SEEK_DATA` would skip to the data after the next hole.
        (SeekTo::Data, hole) if hole > offset => Ok(offset),
        (SeekTo::Data, _) => fs::seek(file, SeekFrom::Data(offset)),
    }
}

/// Waits until a file, or a folder's entries, would outlast a loss of power. Here `fsync` stops at the drive's cache.
pub fn sync_file(file: impl AsFd) -> Result<()> {
    match fs::fcntl_fullfsync(&file) {
        // A network file system has nothing better.
        Err(Errno::NOTSUP | Errno::NOTTY | Errno::INVAL) => fs::fsync(file),
        synced => synced,
    }
}

/// Waits until all that was written to the file system that holds `file` is on the disk.
pub fn sync_file_system(file: impl AsFd) -> std::io::Result<()> {
    // It returns the error's number.
    match fsync_volume_np(file.as_fd().as_raw_fd(), SYNC_VOLUME_FULLSYNC | SYNC_VOLUME_WAIT) {
        0 => Ok(()),
        -1 => Err(std::io::Error::last_os_error()),
        error => Err(std::io::Error::from_raw_os_error(error)),
    }
}
