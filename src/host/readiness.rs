//! Waits for a descriptor that may be a terminal. It uses `select`, since `poll` does not work on macOS's devices.
#![allow(unsafe_code)]

use rustix::event::{FdSetElement, FdSetIter, fd_set_insert, fd_set_num_elements, select};
use rustix::io::Result;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

/// With the number after the highest.
fn set_of(descriptors: &[BorrowedFd<'_>]) -> (Vec<FdSetElement>, RawFd) {
    let bound = descriptors.iter().map(|descriptor| descriptor.as_raw_fd() + 1).max().unwrap_or(0);
    let mut set = vec![FdSetElement::default(); fd_set_num_elements(descriptors.len(), bound)];
    for descriptor in descriptors {
        fd_set_insert(&mut set, descriptor.as_raw_fd());
    }
    (set, bound)
}

/// Waits until one of them has input or has ended, and says which have.
pub fn wait_readable<const COUNT: usize>(descriptors: [BorrowedFd<'_>; COUNT]) -> Result<[bool; COUNT]> {
    let (mut set, bound) = set_of(&descriptors);
    // SAFETY: the descriptors are borrowed, so they are open.
    unsafe { select(bound, Some(&mut set), None, None, None) }?;
    Ok(descriptors.map(|descriptor| FdSetIter::new(&set).any(|ready| ready == descriptor.as_raw_fd())))
}

/// Waits until a write would not block.
pub fn wait_writable(descriptor: BorrowedFd<'_>) -> Result<()> {
    let (mut set, bound) = set_of(&[descriptor]);
    // SAFETY: the descriptor is borrowed, so it is open.
    unsafe { select(bound, None, Some(&mut set), None, None) }.map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Write;
    use std::os::fd::AsFd;

    #[test]
    fn input_and_an_end_are_readable_and_silence_is_not() {
        let [(silent, _open), (written, mut writer), (ended, closed)] = [(); 3].map(|()| std::io::pipe().unwrap());
        wait_writable(writer.as_fd()).unwrap();
        writer.write_all(b"x").unwrap();
        drop(closed);
        assert_eq!(wait_readable([silent.as_fd(), written.as_fd()]), Ok([false, true]));
        assert_eq!(wait_readable([ended.as_fd(), silent.as_fd()]), Ok([true, false]));
    }
}
