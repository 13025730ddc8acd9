//! Lists a folder with the file system's own offsets.

use crate::fs::DirEntry;
use rustix::fs::RawDir;
use rustix::io::Result;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;

/// See [`crate::fs::EntryReader::read`].
pub fn read_entries(folder: BorrowedFd<'_>, mut add: impl FnMut(DirEntry)) -> Result<()> {
    let mut buffer = [MaybeUninit::uninit(); 4096];
    let mut batch = RawDir::new(folder, &mut buffer);
    while let Some(entry) = batch.next().transpose()? {
        add(DirEntry {
            name: entry.file_name().to_bytes().into(),
            inode: entry.ino(),
            kind: entry.file_type(),
            next_offset: entry.next_entry_cookie(),
        });
        if batch.is_buffer_empty() {
            break;
        }
    }
    Ok(())
}
