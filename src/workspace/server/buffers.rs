//! The guest's memory that one request names. Files' contents go straight between that and the host's kernel.

use rustix::io::{Errno, Result};
use sbx_host::fs::{WriteAt, errno, write_vectored};
use std::collections::VecDeque;
use std::fs::File;
use std::os::fd::AsRawFd;
use vm_memory::VolatileSlice;

/// `IOV_MAX`, on Linux and macOS.
const MAX_VECTORS: usize = 1024;

/// Slices of guest memory, which are used up from the front.
#[derive(Default)]
pub struct Buffers<'a>(VecDeque<VolatileSlice<'a>>);

impl<'a> FromIterator<VolatileSlice<'a>> for Buffers<'a> {
    fn from_iter<T: IntoIterator<Item = VolatileSlice<'a>>>(slices: T) -> Self {
        Self(slices.into_iter().collect())
    }
}

impl<'a> Buffers<'a> {
    pub fn push(&mut self, slice: VolatileSlice<'a>) {
        self.0.push_back(slice);
    }

    pub fn size(&self) -> usize {
        self.0.iter().map(VolatileSlice::len).sum()
    }

    /// The first `count` bytes, or all that there are.
    pub fn take(&mut self, mut count: usize) -> Self {
        let mut front = Self::default();
        while count > 0
            && let Some(slice) = self.0.pop_front()
        {
            let Ok((taken, rest)) = slice.split_at(count.min(slice.len())) else { break };
            count -= taken.len();
            if !taken.is_empty() {
                front.0.push_back(taken);
            }
            if !rest.is_empty() {
                self.0.push_front(rest);
            }
        }
        front
    }

    /// Adds up to `count` bytes to `copy`.
    pub fn copy_out(&mut self, count: usize, copy: &mut Vec<u8>) {
        for slice in self.take(count).0 {
            let start = copy.len();
            copy.resize(start + slice.len(), 0);
            slice.copy_to(&mut copy[start..]);
        }
    }

    /// Returns how many there was room for.
    pub fn copy_in(&mut self, bytes: &[u8]) -> usize {
        self.take(bytes.len()).0.iter().fold(0, |done, slice| {
            slice.copy_from(&bytes[done..]);
            done + slice.len()
        })
    }

    /// One vectored call, which returns how many bytes it has used.
    fn transfer(&mut self, call: impl FnOnce(&[libc::iovec]) -> Result<usize>) -> Result<usize> {
        let vector = |slice: &VolatileSlice<'_>| libc::iovec {
            iov_base: slice.ptr_guard_mut().as_ptr().cast(),
            iov_len: slice.len(),
        };
        let count = call(&Vec::from_iter(self.0.iter().take(MAX_VECTORS).map(vector)))?;
        self.take(count);
        Ok(count)
    }

    /// Reads until the buffers are full or the file ends, since the guest takes a short read for the end.
    #[allow(unsafe_code)]
    pub fn read_from(mut self, file: &File, offset: u64) -> Result<usize> {
        let mut done = 0;
        while !self.0.is_empty() {
            let at = i64::try_from(offset.saturating_add(done as u64)).map_err(|_| Errno::INVAL)?;
            let read = |vectors: &[libc::iovec]| {
                // SAFETY: the vectors are slices that stay mapped for 'a, and to which no reference exists.
                let count = unsafe { libc::preadv(file.as_raw_fd(), vectors.as_ptr(), vectors.len() as i32, at) };
                usize::try_from(count).map_err(|_| errno(std::io::Error::last_os_error()))
            };
            match self.transfer(read)? {
                0 => break,
                count => done += count,
            }
        }
        Ok(done)
    }

    #[allow(unsafe_code)]
    pub fn write_to(mut self, file: &File, at: WriteAt) -> Result<usize> {
        // SAFETY: the vectors are slices that stay mapped for 'a, and the call only reads them.
        self.transfer(|vectors| unsafe { write_vectored(file, vectors, at) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn in_pieces(bytes: &mut [u8], size: usize) -> Buffers<'_> {
        bytes.chunks_mut(size).flat_map(|piece| [VolatileSlice::from(&mut [][..]), piece.into()]).collect()
    }

    proptest! {
        #![proptest_config(sbx_testing::seeded(100))]
        #[test]
        fn how_memory_is_cut_up_makes_no_difference(content in prop::collection::vec(1u8.., 0..3000), size in 1usize..9, head in 0usize..20) {
            let file = tempfile::tempfile().unwrap();
            let mut given = content.clone();
            let mut start = Vec::new();
            let mut request = in_pieces(&mut given, size);
            request.copy_out(head, &mut start);
            let mut written = 0;
            while request.size() > 0 {
                written += request.take(1000).write_to(&file, WriteAt::Offset(written as u64)).unwrap();
            }
            let mut room = vec![0; content.len() + 5];
            let mut reply = in_pieces(&mut room, size);
            let length = reply.copy_in(&start) + reply.take(usize::MAX).read_from(&file, 0).unwrap();
            prop_assert_eq!((length, room), (content.len(), [&content[..], &[0; 5]].concat()));
        }
    }
}
