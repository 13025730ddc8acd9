//! The files and folders that the guest holds open. The process's limit on descriptors bounds them.

use super::cursor::Cursor;
use super::nodes::NodeId;
use crate::identity::Fingerprint;
use rustix::io::{Errno, Result};
use std::collections::{BTreeSet, HashMap};
use std::fs::File;

pub struct Handle {
    pub node: NodeId,
    pub file: File,
    /// Whether its path was read-only when it was opened.
    pub read_only: bool,
    pub can_write: bool,
    /// Whether the guest was told to leave its page cache out.
    pub is_direct: bool,
    /// The file as it was when the masks last let it be seen.
    pub checked: Option<Fingerprint>,
}

#[derive(Default)]
pub struct Handles {
    by_number: HashMap<u64, Handle>,
    by_node: BTreeSet<(NodeId, u64)>,
    /// The position in each folder that is being listed, by handle.
    pub cursors: HashMap<u64, Cursor>,
    pub issued: u64,
}

impl Handles {
    pub fn add(&mut self, handle: Handle) -> u64 {
        self.issued += 1;
        self.put(self.issued, handle);
        self.issued
    }

    pub fn put(&mut self, number: u64, handle: Handle) {
        self.by_node.insert((handle.node, number));
        self.by_number.insert(number, handle);
    }

    pub fn iter(&self) -> impl Iterator<Item = (u64, &Handle)> {
        self.by_number.iter().map(|(number, handle)| (*number, handle))
    }

    pub fn get(&self, number: u64) -> Result<&Handle> {
        self.by_number.get(&number).ok_or(Errno::BADF)
    }

    pub fn note_checked(&mut self, number: u64, fingerprint: Fingerprint) {
        self.by_number.entry(number).and_modify(|handle| handle.checked = Some(fingerprint));
    }

    pub fn of(&self, node: NodeId) -> impl Iterator<Item = &Handle> {
        self.by_node.range((node, 0)..=(node, u64::MAX)).filter_map(|(_, number)| self.by_number.get(number))
    }

    /// Has every handle of `node` lead to `file` instead.
    pub fn redirect(&mut self, node: NodeId, file: &File) {
        for (_, number) in self.by_node.range((node, 0)..=(node, u64::MAX)) {
            let Some(handle) = self.by_number.get_mut(number) else { continue };
            match file.try_clone() {
                Ok(file) => handle.file = file,
                Err(error) => {
                    tracing::warn!(%error, "cannot move a handle to a file's new copy, so writes through it fail")
                }
            }
        }
    }

    pub fn release(&mut self, number: u64) -> Option<Handle> {
        self.cursors.remove(&number);
        let handle = self.by_number.remove(&number)?;
        self.by_node.remove(&(handle.node, number));
        Some(handle)
    }
}
