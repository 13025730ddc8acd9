//! Reads one table. Git finds a record through offsets and indexes, and sbx by reading from the start, so a table is
//! refused if the two could find different records.

use crate::git::refs::LogEntry;
use crate::git::{MAX_FILE, MAX_PATH};
use gix::ObjectId;
use gix::bstr::ByteSlice;
use std::collections::HashSet;
use std::io::Read;

/// The footer repeats the header, and then has five positions and a checksum.
const FOOTER_REST: usize = 5 * 8 + 4;

pub struct Ref {
    pub name: Vec<u8>,
    /// `None` if the table deletes it.
    pub value: Option<String>,
    /// Where in the table that is.
    pub(super) at: usize,
}

/// Where a reflog's entry is, once its block is inflated.
pub(super) struct Place {
    pub block: usize,
    pub ids: usize,
    pub end: usize,
}

#[derive(Default)]
pub struct Table {
    pub refs: Vec<Ref>,
    pub logs: Vec<LogEntry>,
    /// The name of the ref that each of the `logs` is about.
    pub logged: Vec<Vec<u8>>,
    pub(super) places: Vec<Place>,
    /// Inflated, each with the length of its header.
    pub(super) log_blocks: Vec<(Vec<u8>, usize)>,
    pub(super) logs_at: Option<usize>,
    pub(super) footer_at: usize,
    /// Where indexes say that blocks start.
    positions: Vec<usize>,
}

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

    fn text(&mut self) -> Option<&'a [u8]> {
        let length = self.varint()?;
        self.take(length)
    }

    fn ref_value(&mut self, kind: usize, id_length: usize) -> Option<Option<String>> {
        match kind {
            0 => Some(None),
            // A tag may be followed by what it peels to.
            1 | 2 => Some(Some(hex::encode(&self.take(kind * id_length)?[..id_length]))),
            3 => Some(Some(format!("ref: {}", self.text()?.to_str().ok()?))),
            _ => None,
        }
    }

    fn log_entry(&mut self, id_length: usize) -> Option<LogEntry> {
        let mut id = || ObjectId::try_from(self.take(id_length)?).ok();
        let ids = [id()?, id()?];
        let _name = self.text()?;
        let _email = self.text()?;
        let _time = self.varint()?;
        let _zone = self.take(2)?;
        Some(LogEntry { ids, text: self.text()?.into() })
    }
}

impl Table {
    /// It is at `start` in the table, and its records are at `first` in it.
    fn read_block(&mut self, block: &[u8], start: usize, first: usize, id_length: usize) -> Option<()> {
        let count = Reader(block.last_chunk::<2>()?).number(2)?;
        let end = block.len().checked_sub(2 + 3 * count)?;
        let mut records = Reader(block.get(first..end)?);
        let mut key = Vec::new();
        let mut whole_keys = HashSet::new();
        while !records.0.is_empty() {
            let at = end - records.0.len();
            let shared = records.varint()?;
            if shared == 0 {
                whole_keys.insert(at);
            }
            let length_and_kind = records.varint()?;
            key = [key.get(..shared)?, records.take(length_and_kind >> 3)?].concat();
            if key.len() > MAX_PATH {
                return None;
            }
            match (block[first - 4], length_and_kind & 7) {
                (b'r', kind) if self.refs.last().is_none_or(|last| last.name < key) => {
                    let _update_index = records.varint()?;
                    let at = start + end - records.0.len();
                    self.refs.push(Ref { name: key.clone(), value: records.ref_value(kind, id_length)?, at })
                }
                (b'i', 0) => self.positions.push(records.varint()?),
                (b'g', 0) => {}
                (b'g', 1) => {
                    let ids = end - records.0.len();
                    self.logs.push(records.log_entry(id_length)?);
                    self.logged.push(key.split_str("\0").next()?.into());
                    self.places.push(Place { block: self.log_blocks.len(), ids, end: end - records.0.len() });
                }
                _ => return None,
            }
        }
        let mut restarts = Reader(&block[end..]);
        (0..count).all(|_| restarts.number(3).is_some_and(|at| whole_keys.contains(&at))).then_some(())
    }

    /// Unless `is_whole`, it stops after the refs, and takes the rest on trust.
    pub fn read(bytes: &[u8], is_whole: bool) -> Option<Self> {
        let (header, id_length) = match bytes.strip_prefix(b"REFT")?.first()? {
            1 => (24, 20),
            2 => (28, if bytes.get(24..28)? == b"s256" { 32 } else { 20 }),
            _ => return None,
        };
        let (blocks, footer) = bytes.split_at_checked(bytes.len().checked_sub(header + FOOTER_REST)?)?;
        let block_size = Reader(blocks.get(5..)?).number(3)?;
        // The first block includes the header.
        let mut table = Self { footer_at: blocks.len(), ..Self::default() };
        let mut starts = HashSet::from([0]);
        let mut inflated = 0;
        let mut start = 0;
        let mut at = header;
        let mut is_past_refs = false;
        while let Some(kind) = blocks.get(at).filter(|kind| is_whole || **kind == b'r') {
            let length = Reader(blocks.get(at + 1..)?).number(3)?;
            let first = at + 4 - start;
            let mut end = start + length;
            match kind {
                b'r' if is_past_refs => return None,
                b'r' | b'i' if length > block_size && block_size != 0 => return None,
                b'r' | b'i' => table.read_block(blocks.get(start..end)?, start, first, id_length)?,
                // Git writes these, and does not look refs up in them.
                b'o' if length > first => {}
                b'g' => {
                    let mut block = blocks[start..at + 4].to_vec();
                    let mut deflated = flate2::bufread::ZlibDecoder::new(&blocks[at + 4..]);
                    deflated.by_ref().take(length as u64).read_to_end(&mut block).ok()?;
                    inflated += length as u64;
                    if block.len() != length || inflated > MAX_FILE {
                        return None;
                    }
                    table.read_block(&block, start, first, id_length)?;
                    table.log_blocks.push((block, first));
                    table.logs_at.get_or_insert(start);
                    end = at + 4 + deflated.total_in() as usize;
                }
                _ => return None,
            }
            starts.insert(start);
            is_past_refs |= *kind != b'r';
            // Git takes one zero to mean that the block is padded to its full size.
            let padding = blocks.get(end..)?.iter().take_while(|byte| **byte == 0).count();
            if padding != 0 && (*kind == b'g' || length + padding != block_size) {
                return None;
            }
            start = end + padding;
            at = start;
        }
        if is_whole {
            let mut sections = Reader(footer.strip_prefix(blocks.get(..header)?)?);
            for shift in [0, 5, 0, 0, 0] {
                table.positions.push(sections.number(8)? >> shift);
            }
        }
        table.positions.iter().all(|position| starts.contains(position)).then_some(table)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    const HEADER: &[u8; 24] = b"REFT\x01\0\x10\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0";

    fn table(records: &[u8], restart: u8, logs_at: u8) -> Vec<u8> {
        let length = (24 + 4 + records.len() + 5) as u32;
        let block = [&HEADER[..], b"r", &length.to_be_bytes()[1..], records, &[0, 0, restart, 0, 1]].concat();
        [&block, &HEADER[..], &[0; 31], &[logs_at], &[0; 12]].concat()
    }

    #[test]
    fn a_table_in_which_git_could_find_other_records_is_refused() {
        let head = b"\0\x23HEAD\0\x0crefs/heads/a";
        let branch = [b"\0\x61refs/heads/a\0", &[1; 20][..]].concat();
        let records = [&head[..], &branch, b"\x0b\x08b\0"].concat();
        let values = [Some("ref: refs/heads/a".into()), Some("01".repeat(20)), None];
        let names = ["HEAD", "refs/heads/a", "refs/heads/b"].map(Vec::from);
        let refs = Table::read(&table(&records, 28, 0), true).unwrap().refs.into_iter().map(|it| (it.name, it.value));
        assert_eq!(Vec::from_iter(refs), Vec::from_iter(names.into_iter().zip(values)));
        let twice = [&branch[..], &branch].concat();
        for forged in [table(&records, 30, 0), table(&records, 28, 30), table(&twice, 28, 0)] {
            assert!(Table::read(&forged, true).is_none());
        }
    }

    proptest! {
        #![proptest_config(sbx_testing::seeded(2000))]
        #[test]
        fn a_table_has_no_more_records_than_bytes(
            records in prop::collection::vec(prop_oneof![0u8..24, any::<u8>()], 0..60),
            (place, byte) in (0usize..100, prop::sample::select(b"riog\0\x01\xff")),
            cut in 0usize..300,
        ) {
            let mut bytes = table(&records, 28, 0);
            bytes[if place % 2 == 0 { 24 } else { place }] = byte;
            let table = Table::read(&bytes[..cut.min(bytes.len())], true).unwrap_or_default();
            prop_assert!(table.refs.len() + table.logs.len() <= records.len());
        }
    }
}
