//! Appends to an open file, allocates its space, finds its holes, and makes writes durable.

use crate::fs::{Allocation, SeekTo};
use rustix::fs::{self, FallocateFlags, SeekFrom};
use rustix::io::Result;
use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};

/// As `writev` on a file that was opened to append. Not every C library has the call.
///
/// # Safety
///
/// Each vector must describe memory that stays mapped and readable during the call.
#[allow(unsafe_code)]
#[inline]
pub unsafe fn append(file: &File, vectors: &[libc::iovec]) -> isize {
    let file = file.as_raw_fd();
    // SAFETY: the caller vouches for the memory, which the call only reads. The zeros are the offset's halves.
    unsafe {
        libc::syscall(libc::SYS_pwritev2, file, vectors.as_ptr(), vectors.len(), 0_usize, 0_usize, libc::RWF_APPEND)
            as isize
    }
}

pub fn fallocate(file: &File, how: Allocation, offset: u64, length: u64) -> Result<()> {
    let size = |extends| if extends { FallocateFlags::empty() } else { FallocateFlags::KEEP_SIZE };
    let flags = match how {
        Allocation::Reserve { extends } => size(extends),
        Allocation::Zero { extends } => FallocateFlags::ZERO_RANGE | size(extends),
        Allocation::PunchHole => FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
    };
    fs::fallocate(file, flags, offset, length)
}

/// The file keeps its size.
pub fn reserve(file: &File, range: Range<u64>) -> Result<()> {
    fallocate(file, Allocation::Reserve { extends: false }, range.start, range.end - range.start)
}

pub fn punch_hole(file: &File, range: Range<u64>) -> Result<()> {
    fallocate(file, Allocation::PunchHole, range.start, range.end - range.start)
}

/// Where the first data or hole at or after `offset` is. `NXIO` if there is none. It may move the file's offset.
#[inline]
pub fn seek(file: &File, to: SeekTo, offset: u64) -> Result<u64> {
    match to {
        SeekTo::Data => fs::seek(file, SeekFrom::Data(offset)),
        SeekTo::Hole => fs::seek(file, SeekFrom::Hole(offset)),
    }
}

/// Waits until a file, or a folder's entries, would outlast a loss of power.
pub fn sync_file(file: impl AsFd) -> Result<()> {
    fs::fsync(file)
}

/// Waits until all that was written to the file system that holds `file` is on the disk.
pub fn sync_file_system(file: impl AsFd) -> std::io::Result<()> {
    Ok(fs::syncfs(file)?)
}
