//! Writes to an open file, and reserves and frees its space.

use super::{Metadata, errno, last_errno, os};
use rustix::fs::{self, OFlags};
use rustix::io::{Errno, Result};
use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

/// A hole starts and ends at a multiple of this, since macOS punches only whole blocks.
const HOLE_ALIGNMENT: u64 = 64 << 10;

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
    let offset = match at {
        WriteAt::Offset(offset) => Some(i64::try_from(offset).map_err(|_| Errno::INVAL)?),
        WriteAt::End => None,
    };
    let count = i32::try_from(vectors.len()).map_err(|_| Errno::INVAL)?;
    let counted = |written: isize| usize::try_from(written).map_err(|_| last_errno());
    match offset {
        // Some systems refuse an empty list.
        _ if count == 0 => Ok(0),
        // SAFETY: `vectors` has `count` elements, and the caller vouches for the memory, which the call only reads.
        Some(offset) => counted(unsafe { libc::pwritev(file.as_raw_fd(), vectors.as_ptr(), count, offset) }),
        #[cfg(target_os = "linux")]
        // SAFETY: the same.
        None if !crate::is_portable() => counted(unsafe { os::append(file, vectors) }),
        None => {
            let flags = fs::fcntl_getfl(file)?;
            fs::fcntl_setfl(file, flags | OFlags::APPEND)?;
            // SAFETY: the same.
            let written = counted(unsafe { libc::writev(file.as_raw_fd(), vectors.as_ptr(), count) });
            fs::fcntl_setfl(file, flags).and(written)
        }
    }
}

/// `OPNOTSUPP` if the file system cannot.
pub fn allocate(file: &File, how: Allocation, offset: u64, length: u64) -> Result<()> {
    #[cfg(target_os = "linux")]
    if !crate::is_portable() {
        return os::fallocate(file, how, offset, length);
    }
    if length == 0 {
        return Err(Errno::INVAL);
    }
    let end = offset.checked_add(length).filter(|end| i64::try_from(*end).is_ok()).ok_or(Errno::FBIG)?;
    if matches!(how, Allocation::Zero { .. } | Allocation::PunchHole) {
        clear(file, offset..end.min(Metadata::of(file)?.size))?;
    }
    if let Allocation::Reserve { extends } | Allocation::Zero { extends } = how {
        os::reserve(file, offset..end)?;
        if extends && Metadata::of(file)?.size < end {
            fs::ftruncate(file, end)?;
        }
    }
    Ok(())
}

/// Makes a hole of the whole blocks in `range`, and writes zeros over the rest.
fn clear(file: &File, range: Range<u64>) -> Result<()> {
    if range.is_empty() {
        return Ok(());
    }
    let start = range.start.next_multiple_of(HOLE_ALIGNMENT).min(range.end);
    let end = (range.end - range.end % HOLE_ALIGNMENT).max(start);
    if start < end {
        os::punch_hole(file, start..end)?;
    }
    for edge in [range.start..start, end..range.end] {
        file.write_all_at(&vec![0; (edge.end - edge.start) as usize], edge.start).map_err(errno)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hole_clears_its_range_and_no_other_byte() {
        const SIZE: usize = 300_000;
        for range in [5..9, 100..70_000, 1000..200_001, 65_536..131_072, 250_000..900_000, 400_000..500_000] {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, [1; SIZE]).unwrap();
            allocate(file.as_file(), Allocation::PunchHole, range.start as u64, range.len() as u64).unwrap();
            let expected = Vec::from_iter((0..SIZE).map(|at| u8::from(!range.contains(&at))));
            assert!(std::fs::read(&file).unwrap() == expected, "{range:?}");
        }
    }

    #[test]
    #[allow(unsafe_code)]
    fn a_write_at_an_offset_may_follow_an_append() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "host").unwrap();
        for (text, at) in [("!", WriteAt::End), ("m", WriteAt::Offset(0))] {
            let vector = libc::iovec { iov_base: text.as_ptr().cast_mut().cast(), iov_len: text.len() };
            // SAFETY: the text is static.
            assert_eq!(unsafe { write_vectored(file.as_file(), &[vector], at) }, Ok(1));
        }
        assert_eq!(std::fs::read(&file).unwrap(), b"most!");
    }

    #[test]
    fn only_an_extending_reservation_changes_the_size() {
        let file = tempfile::tempfile().unwrap();
        for (extends, size) in [(false, 0), (true, 8192)] {
            allocate(&file, Allocation::Reserve { extends }, 0, 8192).unwrap();
            assert_eq!(file.metadata().unwrap().len(), size);
        }
    }
}
