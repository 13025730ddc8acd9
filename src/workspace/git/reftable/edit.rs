//! Writes a table again with other ids and messages. Every record keeps its length, so only the reflogs' index is lost.

use super::Table;
use crate::git::refs::id_of;
use gix::ObjectId;
use std::io::Write;

/// The positions of the reflogs' index and the checksum end the footer.
const FOOTER_END: usize = 8 + 4;

impl Table {
    /// `bytes` are those that it was read from, whole. `id` is given the name of the ref that has one, or none for an
    /// entry of a reflog. A `message` is padded or cut to the old one's length.
    pub fn edited(
        mut self,
        bytes: &[u8],
        id: impl Fn(Option<&[u8]>, ObjectId) -> ObjectId,
        message: impl Fn(&[u8]) -> Vec<u8>,
    ) -> Option<Vec<u8>> {
        let mut table = bytes.to_vec();
        let mut have_logs_changed = false;
        for (named, old) in self.refs.iter().filter_map(|named| Some((named, id_of(named.value.as_ref()?)?))) {
            table[named.at..][..old.as_bytes().len()].copy_from_slice(id(Some(&named.name), old).as_bytes());
        }
        for (entry, place) in self.logs.iter().zip(&self.places) {
            // Git allows a line break only at the very end.
            let (line, end) = entry.text.split_at(entry.text.trim_ascii_end().len());
            let ids = entry.ids.map(|old| id(None, old));
            let mut text = message(line);
            text.resize(line.len(), b' ');
            text.extend(end);
            have_logs_changed |= ids != entry.ids || text != entry.text;
            let block = &mut self.log_blocks[place.block].0;
            let ids = [ids[0].as_bytes(), ids[1].as_bytes()].concat();
            block[place.ids..][..ids.len()].copy_from_slice(&ids);
            block[place.end - text.len()..place.end].copy_from_slice(&text);
        }
        let Some(logs_at) = self.logs_at.filter(|_| have_logs_changed) else { return Some(table) };
        table.truncate(logs_at);
        for (block, first) in &self.log_blocks {
            table.extend(&block[..*first]);
            let mut deflated = flate2::write::ZlibEncoder::new(&mut table, flate2::Compression::fast());
            deflated.write_all(&block[*first..]).and_then(|()| deflated.finish()).ok()?;
        }
        let footer = [&bytes[self.footer_at..bytes.len() - FOOTER_END], &[0; 8]].concat();
        let mut checksum = flate2::Crc::new();
        checksum.update(&footer);
        Some([table, footer, checksum.sum().to_be_bytes().into()].concat())
    }
}
