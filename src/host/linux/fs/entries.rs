//! Lists, makes and renames the entries of a folder.

use rustix::fs::{self, FileType, Mode, RawDir, RenameFlags, SeekFrom};
use rustix::io::Result;
use rustix::path::Arg;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;

pub struct DirEntry {
    pub name: Vec<u8>,
    pub inode: u64,
    /// `Unknown` on some file systems.
    pub kind: FileType,
    /// What to give [`seek_entries`] to get the entries after this one.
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

/// Gives `add` the next few entries of an open folder, `.` and `..` among them, or none at its end.
pub fn read_entries(folder: impl AsFd, mut add: impl FnMut(DirEntry)) -> Result<()> {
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

/// Says where [`read_entries`] goes on. Zero is the start.
pub fn seek_entries(folder: impl AsFd, offset: u64) -> Result<()> {
    fs::seek(folder, SeekFrom::Start(offset))?;
    Ok(())
}

/// Makes an empty regular file, a FIFO or a socket's name.
pub fn make_node(folder: impl AsFd, name: impl Arg, kind: FileType, mode: Mode) -> Result<()> {
    fs::mknodat(folder, name, kind, mode, 0)
}

/// In one step. Each side is a folder and a name in it.
pub fn rename(from: (impl AsFd, impl Arg), to: (impl AsFd, impl Arg), mode: RenameMode) -> Result<()> {
    let flags = match mode {
        RenameMode::Replace => RenameFlags::empty(),
        RenameMode::NoReplace => RenameFlags::NOREPLACE,
        RenameMode::Exchange => RenameFlags::EXCHANGE,
    };
    fs::renameat_with(from.0, from.1, to.0, to.1, flags)
}

#[cfg(test)]
mod tests {
    use super::*;
    use rustix::io::Errno;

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
