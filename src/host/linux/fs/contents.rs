//! Writes to an open file, reserves and frees its space, and finds its holes.

use super::last_errno;
use rustix::fs::{self, FallocateFlags, SeekFrom};
use rustix::io::{Errno, Result};
use std::fs::File;
use std::os::fd::AsRawFd;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriteAt {
    Offset(u64),
    /// Wherever the file ends at that moment, even while others append to it.
    End,
}

/// What [`allocate`] does to a range. With `extends`, a file that ends before the range does grows to that size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Allocation {
    /// Sets space aside, and changes no byte.
    Reserve { extends: bool },
    /// Sets space aside, and fills it with zeros.
    Zero { extends: bool },
    /// Frees the space, which then reads as zeros.
    PunchHole,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SeekTo {
    Data,
    /// The end of a file counts as one.
    Hole,
}

/// One write, which may be short. It takes raw vectors, since a guest may change its memory meanwhile.
///
/// # Safety
///
/// Each vector must describe memory that stays mapped and readable during the call.
#[allow(unsafe_code)]
#[inline]
pub unsafe fn write_vectored(file: &File, vectors: &[libc::iovec], at: WriteAt) -> Result<usize> {
    let (offset, flags) = match at {
        WriteAt::Offset(offset) => (i64::try_from(offset).map_err(|_| Errno::INVAL)?, 0),
        WriteAt::End => (0, libc::RWF_APPEND),
    };
    let count = i32::try_from(vectors.len()).map_err(|_| Errno::INVAL)?;
    // SAFETY: `vectors` has `count` elements, and the caller vouches for the memory, which the call only reads.
    let written = unsafe { libc::pwritev2(file.as_raw_fd(), vectors.as_ptr(), count, offset, flags) };
    usize::try_from(written).map_err(|_| last_errno())
}

/// `OPNOTSUPP` if the file system cannot.
pub fn allocate(file: &File, how: Allocation, offset: u64, length: u64) -> Result<()> {
    let size = |extends| if extends { FallocateFlags::empty() } else { FallocateFlags::KEEP_SIZE };
    let flags = match how {
        Allocation::Reserve { extends } => size(extends),
        Allocation::Zero { extends } => FallocateFlags::ZERO_RANGE | size(extends),
        Allocation::PunchHole => FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
    };
    fs::fallocate(file, flags, offset, length)
}

/// Moves to the first data or hole at or after `offset`, and returns where that is. `NXIO` if there is none.
#[inline]
pub fn seek(file: &File, to: SeekTo, offset: u64) -> Result<u64> {
    match to {
        SeekTo::Data => fs::seek(file, SeekFrom::Data(offset)),
        SeekTo::Hole => fs::seek(file, SeekFrom::Hole(offset)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_extending_reservation_changes_the_size() {
        let file = tempfile::tempfile().unwrap();
        for (extends, size) in [(false, 0), (true, 8192)] {
            allocate(&file, Allocation::Reserve { extends }, 0, 8192).unwrap();
            assert_eq!(file.metadata().unwrap().len(), size);
        }
    }
}
