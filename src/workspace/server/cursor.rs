//! Where the guest is in the listing of a folder.
//!
//! The host's descriptor is not moved while the guest reads on. After a seek, btrfs also lists what was made since the
//! folder was opened, so a program that rewrites each file as it is listed would never come to the end.

use super::nodes::NodeId;
use crate::identity::Identity;
use rustix::io::Result;
use sbx_host::fs::{DirEntry, EntryReader};
use std::collections::VecDeque;
use std::fs::File;
use std::os::fd::AsFd;

/// Of the listings that the guest has begun and not ended, so many can go on without a seek.
const MAX_CURSORS: usize = 64;

/// The guest opens no folder, so a listing is known only by its folder and how far it has come.
#[derive(Default)]
pub struct Cursors(VecDeque<((NodeId, Identity), File, Cursor)>);

impl Cursors {
    pub fn take(&mut self, folder: (NodeId, Identity), offset: u64) -> Option<(File, Cursor)> {
        let is_at =
            |cursor: &Cursor| cursor.offset == offset || cursor.entries.iter().any(|it| it.next_offset == offset);
        let index = self.0.iter().rposition(|(listed, _, cursor)| *listed == folder && is_at(cursor))?;
        self.0.remove(index).map(|(_, file, cursor)| (file, cursor))
    }

    pub fn keep(&mut self, folder: (NodeId, Identity), file: File, cursor: Cursor) {
        if self.0.len() >= MAX_CURSORS {
            self.0.pop_front();
        }
        self.0.push_back((folder, file, cursor));
    }
}

#[derive(Default)]
pub struct Cursor {
    /// The offset that leads to the first of `entries`.
    offset: u64,
    /// Those of the last reply, of which the guest may have had room for only some, and then those not yet sent.
    entries: VecDeque<DirEntry>,
    reader: EntryReader,
}

impl Cursor {
    /// Makes the entry at `offset` the first. Zero always reads the folder afresh, as `rewinddir` must.
    pub fn go_to(&mut self, folder: impl AsFd, offset: u64) -> Result<()> {
        let taken = match self.entries.iter().position(|entry| entry.next_offset == offset) {
            _ if offset == 0 => None,
            _ if offset == self.offset => Some(0),
            last => last.map(|index| index + 1),
        };
        match taken {
            Some(count) => {
                self.entries.drain(..count);
            }
            None => {
                self.reader.seek(folder, offset)?;
                self.entries.clear();
            }
        }
        self.offset = offset;
        Ok(())
    }

    /// `index` is at most one past the last that was asked for. `None` at the end of the folder.
    pub fn get(&mut self, folder: impl AsFd, index: usize) -> Result<Option<&DirEntry>> {
        if index >= self.entries.len() {
            self.reader.read(folder, |entry| self.entries.push_back(entry))?;
        }
        Ok(self.entries.get(index))
    }

    /// Forgets an entry that the guest is not to see.
    pub fn skip(&mut self, index: usize) {
        self.entries.remove(index);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeSet;
    use std::fs::{self, File};

    const FILES: usize = 500;

    fn folder_of_files() -> (tempfile::TempDir, File) {
        let folder = tempfile::tempdir().unwrap();
        for number in 0..FILES {
            fs::write(folder.path().join(format!("file-{number}")), "").unwrap();
        }
        let file = File::open(&folder).unwrap();
        (folder, file)
    }

    /// As a guest that is sent 20 entries at a time, and has room for 7.
    fn list(cursor: &mut Cursor, folder: &File, mut offset: u64) -> Vec<(Vec<u8>, u64)> {
        let mut listed = Vec::new();
        loop {
            cursor.go_to(folder, offset).unwrap();
            let entry = |index| cursor.get(folder, index).unwrap().map(|entry| (entry.name.clone(), entry.next_offset));
            let page = Vec::from_iter((0..20).map_while(entry));
            listed.extend(page.iter().take(7).cloned());
            match listed.last() {
                Some((_, next)) if !page.is_empty() => offset = *next,
                _ => return listed,
            }
        }
    }

    #[test]
    fn a_guest_that_takes_part_of_each_reply_gets_each_entry_once() {
        let (_folder, file) = folder_of_files();
        let listed = list(&mut Cursor::default(), &file, 0);
        assert_eq!([listed.len(), BTreeSet::from_iter(listed.iter().map(|(name, _)| name)).len()], [FILES + 2; 2]);
    }

    #[test]
    fn reading_on_never_seeks() {
        let (_folder, file) = folder_of_files();
        // A seek would fail on this.
        let (pipe, _writer) = std::io::pipe().unwrap();
        let mut cursor = Cursor::default();
        let mut count = 0;
        while let Some(offset) = cursor.get(&file, 0).unwrap().map(|entry| entry.next_offset) {
            cursor.go_to(&pipe, offset).unwrap();
            count += 1;
        }
        assert_eq!(count, FILES + 2);
        assert_eq!(cursor.go_to(&pipe, 0), Err(rustix::io::Errno::SPIPE));
    }

    #[test]
    fn the_guest_can_go_back_to_an_offset_or_start_afresh() {
        let (folder, file) = folder_of_files();
        let mut cursor = Cursor::default();
        let listed = list(&mut cursor, &file, 0);
        assert_eq!(list(&mut cursor, &file, listed[99].1), listed[100..]);
        fs::write(folder.path().join("new"), "").unwrap();
        assert_eq!(list(&mut cursor, &file, 0).len(), listed.len() + 1);
    }
}
