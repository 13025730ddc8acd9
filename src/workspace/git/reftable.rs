//! Reads the refs of a reftable stack, as git's `Documentation/technical/reftable` describes it. Reflogs are not read.

use super::MAX_FILE;
use super::refs::Packed;
use crate::workspace::folders::Folders;
use gix::bstr::ByteSlice;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const MAX_LIST: u64 = 1 << 20;

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    fn number(&mut self, bytes: usize) -> Option<usize> {
        Some(self.take(bytes)?.iter().fold(0, |number, byte| number << 8 | usize::from(*byte)))
    }

    fn varint(&mut self) -> Option<usize> {
        let mut byte = self.number(1)?;
        let mut number = byte & 0x7f;
        while byte & 0x80 != 0 {
            byte = self.number(1)?;
            number = number.checked_add(1)?.checked_mul(0x80)? | (byte & 0x7f);
        }
        Some(number)
    }
}

fn read_records(mut records: Reader<'_>, id_length: usize, refs: &mut Packed) -> Option<()> {
    let mut name = Vec::new();
    while !records.0.is_empty() {
        name.truncate(records.varint()?);
        let length_and_kind = records.varint()?;
        name.extend(records.take(length_and_kind >> 3)?);
        if name.len() > libc::PATH_MAX as usize {
            return None;
        }
        let _update_index = records.varint()?;
        let path = PathBuf::from(OsStr::from_bytes(&name));
        match length_and_kind & 7 {
            0 => refs.remove(&path),
            // A tag may be followed by what it peels to.
            ids @ (1 | 2) => refs.insert(path, hex::encode(&records.take(ids * id_length)?[..id_length])),
            3 => {
                let length = records.varint()?;
                refs.insert(path, format!("ref: {}", records.take(length)?.to_str().ok()?))
            }
            _ => return None,
        };
    }
    Some(())
}

fn read_table(table: &[u8], refs: &mut Packed) -> Option<()> {
    let (mut at, id_length) = match table.strip_prefix(b"REFT")?.first()? {
        1 => (24, 20),
        2 => (28, if table.get(24..28)? == b"s256" { 32 } else { 20 }),
        _ => return None,
    };
    // The first block's length includes the table's header.
    let mut start = 0;
    while table.get(at) == Some(&b'r') {
        let end = start + Reader(table.get(at + 1..)?).number(3)?;
        let block = table.get(at + 4..end)?;
        let restarts = Reader(block.last_chunk::<2>()?).number(2)?;
        read_records(Reader(block.get(..block.len().checked_sub(2 + 3 * restarts)?)?), id_length, refs)?;
        start = end + table[end..].iter().take_while(|byte| **byte == 0).count();
        at = start;
    }
    Some(())
}

/// The refs of the stack in `git` that `list` names. `None` if one of its tables cannot be read.
pub fn read_stack(folders: &Folders, git: &Path, list: &[u8]) -> Option<Packed> {
    let mut refs = Packed::new();
    for name in list.lines() {
        let name = Some(name).filter(|name| !name.contains(&b'/') && name.ends_with(b".ref"))?;
        read_table(&folders.read(&git.join("reftable").join(OsStr::from_bytes(name)), MAX_FILE).ok()?, &mut refs)?;
    }
    Some(refs)
}

/// `None` if `git` has no such stack. A guest that adds one to a repository of files does not make git read it.
pub fn read(folders: &Folders, git: &Path) -> Option<Packed> {
    let list = folders.read(&git.join("reftable/tables.list"), MAX_LIST).ok()?;
    let storage = super::repository::setting(folders, git, "extensions.refstorage")?;
    (storage == "reftable").then(|| read_stack(folders, git, &list).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn table(records: &[u8]) -> Vec<u8> {
        let length = (24 + 4 + records.len() + 5) as u32;
        [b"REFT\x01\0\x10\0", &[0; 16][..], b"r", &length.to_be_bytes()[1..], records, &[0, 0, 28, 0, 1], b"REFT"]
            .concat()
    }

    #[test]
    fn names_share_their_starts_and_a_later_table_deletes() {
        let first =
            [b"\0\x23HEAD\0\x0crefs/heads/a\0\x61refs/heads/a\0", &[1; 20][..], b"\x0b\x09b\0", &[2; 20]].concat();
        let mut refs = Packed::new();
        read_table(&table(&first), &mut refs).unwrap();
        read_table(&table(b"\0\x60refs/heads/a\0"), &mut refs).unwrap();
        assert_eq!(
            refs,
            [("HEAD".into(), "ref: refs/heads/a".into()), ("refs/heads/b".into(), "02".repeat(20))].into()
        );
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(2000))]
        #[test]
        fn a_table_has_no_more_refs_than_bytes(records in prop::collection::vec(any::<u8>(), 0..60), cut in 0usize..100) {
            let (table, mut refs) = (table(&records), Packed::new());
            read_table(&table[..cut.min(table.len())], &mut refs);
            prop_assert!(refs.len() <= records.len());
        }
    }
}
