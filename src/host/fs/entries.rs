//! Lists, makes and renames the entries of a folder.

use rustix::fs::{self, Dir, FileType, Mode, OFlags, RenameFlags};
use rustix::io::{Errno, Result, fcntl_dupfd_cloexec};
use rustix::path::Arg;
use std::collections::BTreeMap;
use std::os::fd::AsFd;

/// On the portable path, a folder is read through once for so many of its entries.
const BATCH: usize = if cfg!(test) { 64 } else { 1 << 16 };

pub struct DirEntry {
    pub name: Vec<u8>,
    pub inode: u64,
    /// `Unknown` on some file systems.
    pub kind: FileType,
    /// What to give [`EntryReader::seek`] to get the entries after this one.
    pub next_offset: u64,
}

/// What a rename does if the new name is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RenameMode {
    Replace,
    /// Fails with `EXIST`.
    NoReplace,
    /// Swaps the two, and fails if the new name is free.
    Exchange,
}

/// Reads an open folder. Its offsets stay valid in another process, and while entries come and go.
///
/// Those of `telldir` do neither, so the portable path gives the entries in the order of their names' hashes.
#[derive(Default)]
pub struct EntryReader {
    offset: u64,
    is_at_end: bool,
}

impl EntryReader {
    /// Gives `add` the next entries, `.` and `..` among them, or none at the end.
    pub fn read(&mut self, folder: impl AsFd, mut add: impl FnMut(DirEntry)) -> Result<()> {
        #[cfg(target_os = "linux")]
        if !crate::is_portable() {
            return super::os::read_entries(folder.as_fd(), add);
        }
        if self.is_at_end {
            return Ok(());
        }
        let mut entries = Dir::new(fcntl_dupfd_cloexec(folder, 0)?)?;
        entries.rewind();
        let mut batch = BTreeMap::new();
        for entry in entries {
            let entry = entry?;
            let name = entry.file_name().to_bytes();
            let offset = offset_after(name);
            if offset > self.offset {
                batch.insert((offset, name.to_vec()), (entry.ino(), entry.file_type()));
            }
            if batch.len() > BATCH {
                batch.pop_last();
            }
        }
        self.is_at_end = batch.len() < BATCH;
        for ((offset, name), (inode, kind)) in batch {
            // Two names with one hash still get an offset each.
            self.offset = offset.max(self.offset + 1);
            add(DirEntry { name, inode, kind, next_offset: self.offset });
        }
        Ok(())
    }

    /// Says where [`Self::read`] goes on. Zero is the start.
    pub fn seek(&mut self, folder: impl AsFd, offset: u64) -> Result<()> {
        *self = Self { offset, is_at_end: false };
        fs::seek(folder, fs::SeekFrom::Start(if crate::is_portable() { 0 } else { offset })).map(drop)
    }
}

/// FNV-1a, cut to 62 bits. A saved guest holds these, so the function must stay as it is.
fn offset_after(name: &[u8]) -> u64 {
    let mix = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    match name {
        b"." => 1,
        b".." => 2,
        _ => (name.iter().fold(0xcbf2_9ce4_8422_2325, mix) >> 2) + 3,
    }
}

/// Makes an empty regular file, a FIFO or a socket's name. `OPNOTSUPP` for the last on the portable path, where only
/// `bind` could make one.
pub fn make_node(folder: impl AsFd, name: impl Arg, kind: FileType, mode: Mode) -> Result<()> {
    match kind {
        #[cfg(target_os = "linux")]
        _ if !crate::is_portable() => fs::mknodat(folder, name, kind, mode, 0),
        FileType::RegularFile => {
            fs::openat(folder, name, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC, mode).map(drop)
        }
        FileType::Fifo => fs::mkfifoat(folder, name, mode),
        _ => Err(Errno::OPNOTSUPP),
    }
}

/// In one step. Each side is a folder and a name in it.
pub fn rename(from: (impl AsFd, impl Arg), to: (impl AsFd, impl Arg), mode: RenameMode) -> Result<()> {
    let flags = match mode {
        RenameMode::Replace => RenameFlags::empty(),
        RenameMode::NoReplace => RenameFlags::NOREPLACE,
        RenameMode::Exchange => RenameFlags::EXCHANGE,
    };
    match fs::renameat_with(from.0, from.1, to.0, to.1, flags) {
        // That is how macOS says that the file system lacks the mode. Programs fall back on Linux's answer.
        Err(Errno::NOTSUP) if mode != RenameMode::Replace => Err(Errno::INVAL),
        renamed => renamed,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_from(folder: &std::path::Path, offset: u64) -> Vec<DirEntry> {
        let folder = std::fs::File::open(folder).unwrap();
        let mut reader = EntryReader::default();
        reader.seek(&folder, offset).unwrap();
        let mut entries = Vec::new();
        loop {
            let count = entries.len();
            reader.read(&folder, |entry| entries.push(entry)).unwrap();
            if entries.len() == count {
                return entries;
            }
        }
    }

    #[test]
    fn a_new_reader_goes_on_at_an_offset_after_the_earlier_entries_are_deleted() {
        let top = tempfile::tempdir().unwrap();
        for number in 0..300 {
            std::fs::write(top.path().join(number.to_string()), "").unwrap();
        }
        let names = |entries: &[DirEntry]| Vec::from_iter(entries.iter().map(|entry| entry.name.clone()));
        let all = read_from(top.path(), 0);
        assert_eq!(all.len(), 302);
        for name in names(&all[..100]).into_iter().filter(|name| name[0] != b'.') {
            std::fs::remove_file(top.path().join(String::from_utf8(name).unwrap())).unwrap();
        }
        assert_eq!(names(&read_from(top.path(), all[99].next_offset)), names(&all[100..]));
    }

    /// The outcome of renaming `a` to `b`, and what each then has.
    fn rename_over(mode: RenameMode) -> (Result<()>, String) {
        let top = tempfile::tempdir().unwrap();
        for name in ["a", "b"] {
            std::fs::write(top.path().join(name), name).unwrap();
        }
        let folder = std::fs::File::open(&top).unwrap();
        let outcome = rename((&folder, "a"), (&folder, "b"), mode);
        let read = |name| std::fs::read_to_string(top.path().join(name)).unwrap_or("-".into());
        (outcome, ["a", "b"].map(read).concat())
    }

    #[test]
    fn the_mode_decides_what_becomes_of_a_taken_name() {
        assert_eq!(rename_over(RenameMode::Replace), (Ok(()), "-a".into()));
        assert_eq!(rename_over(RenameMode::NoReplace), (Err(Errno::EXIST), "ab".into()));
        assert_eq!(rename_over(RenameMode::Exchange), (Ok(()), "ba".into()));
    }
}
