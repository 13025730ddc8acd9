//! Holes and reflinks.

use rustix::fs::{FallocateFlags, copy_file_range, fallocate, ioctl_ficlone};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;

pub fn punch_hole(file: &File, start: u64, length: u64) -> io::Result<()> {
    Ok(fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, start, length)?)
}

/// Copies the start of `extent` to the same place in `target`, as far as the kernel will, and returns the rest.
pub fn copy_in_kernel(source: &File, target: &File, mut extent: Range<u64>) -> Range<u64> {
    while !extent.is_empty() && !crate::is_portable() {
        let (mut from, mut to) = (extent.start, extent.start);
        match copy_file_range(source, Some(&mut from), target, Some(&mut to), (extent.end - extent.start) as usize) {
            Ok(copied @ 1..) => extent.start += copied as u64,
            // They may be on different file systems. A real fault shows again when the caller copies the rest.
            _ => break,
        }
    }
    extent
}

/// Creates `to` with the blocks of `source`. If it fails, it has left no file.
pub fn reflink(source: &File, to: &Path) -> io::Result<File> {
    let target = File::create_new(to)?;
    if let Err(error) = ioctl_ficlone(&target, source) {
        std::fs::remove_file(to)?;
        return Err(error.into());
    }
    Ok(target)
}

/// Whether a copy within this folder's file system takes no room.
pub fn can_reflink(folder: &Path) -> bool {
    let attempt =
        || -> io::Result<()> { Ok(ioctl_ficlone(tempfile::tempfile_in(folder)?, tempfile::tempfile_in(folder)?)?) };
    attempt().is_ok()
}
