//! Writes an uncompressed EROFS image: file contents first, from any thread, then the tree.
//!
//! The format is in the kernel's `fs/erofs/erofs_fs.h`. It lets an ordinary user make root-owned
//! and setuid files, and no package is ever unpacked onto the host's own file system.

use super::tree::{Body, Node, ROOT, Tree};
use anyhow::Result;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};

const BLOCK: u64 = 4096;
const MAGIC: u32 = 0xe0f5_e1e2;
const SUPERBLOCK_AT: u64 = 1024;
const INODE_SIZE: usize = 64;
const ENTRY_SIZE: usize = 12;

#[derive(Clone, Copy)]
pub struct Extent {
    block: u64,
    size: u64,
}

pub struct Writer {
    file: File,
    next_block: AtomicU64,
}

/// An inode's number is its offset in units of 32 bytes. The first slot stays empty, since programs skip inode 0.
fn number(node: usize) -> u64 {
    (node as u64 + 1) * (INODE_SIZE as u64 / 32)
}

/// The type as a mode has it, and as a folder's entry has it.
fn kind(node: &Node) -> (u32, u8) {
    match node.body {
        Body::File(_) => (0o100000, 1),
        Body::Folder(_) => (0o040000, 2),
        Body::Symlink(_) => (0o120000, 7),
    }
}

impl Writer {
    pub fn new(file: File) -> Self {
        Self { file, next_block: AtomicU64::new(1) }
    }

    pub fn store(&self, size: u64, mut content: impl Read) -> io::Result<Extent> {
        let block = self.next_block.fetch_add(size.div_ceil(BLOCK), Ordering::Relaxed);
        let (mut buffer, mut written) = (vec![0; size.min(1 << 20) as usize], 0);
        while written < size {
            buffer.truncate((size - written) as usize);
            content.read_exact(&mut buffer)?;
            self.file.write_all_at(&buffer, block * BLOCK + written)?;
            written += buffer.len() as u64;
        }
        Ok(Extent { block, size })
    }

    pub fn store_bytes(&self, bytes: &[u8]) -> io::Result<Extent> {
        self.store(bytes.len() as u64, bytes)
    }

    pub fn finish(self, tree: &Tree) -> Result<()> {
        let listings: Vec<_> = (0..tree.nodes.len()).map(|index| listing(tree, index)).collect();
        let mut links = vec![0u32; tree.nodes.len()];
        listings.iter().flatten().for_each(|(_, node)| links[*node] += 1);

        let mut inodes = vec![0; INODE_SIZE];
        for (index, node) in tree.nodes.iter().enumerate() {
            let extent = match &node.body {
                Body::File(extent) => *extent,
                Body::Symlink(target) => self.store_bytes(target.as_bytes())?,
                Body::Folder(_) => self.store_bytes(&folder_blocks(tree, &listings[index]))?,
            };
            let attributes = node.attributes;
            // The extended form, with its data in whole blocks and no extended attributes.
            inodes.extend(1u32.to_le_bytes());
            inodes.extend((kind(node).0 | attributes.mode & 0o7777).to_le_bytes());
            inodes.extend(extent.size.to_le_bytes());
            for word in [u32::try_from(extent.block)?, index as u32 + 1, attributes.uid, attributes.gid] {
                inodes.extend(word.to_le_bytes());
            }
            inodes.extend(attributes.modified.to_le_bytes());
            inodes.extend([0; 4].into_iter().chain(links[index].to_le_bytes()).chain([0; 16]));
        }
        let table = self.store_bytes(&inodes)?;
        let blocks = self.next_block.into_inner();

        let mut superblock = [0; 128];
        let mut put = |at: usize, bytes: &[u8]| superblock[at..at + bytes.len()].copy_from_slice(bytes);
        put(0, &MAGIC.to_le_bytes());
        put(12, &[BLOCK.ilog2() as u8]);
        put(14, &(number(ROOT) as u16).to_le_bytes());
        put(16, &(tree.nodes.len() as u64).to_le_bytes());
        put(36, &u32::try_from(blocks)?.to_le_bytes());
        put(40, &u32::try_from(table.block)?.to_le_bytes());
        self.file.write_all_at(&superblock, SUPERBLOCK_AT)?;
        Ok(self.file.set_len(blocks * BLOCK)?)
    }
}

/// A folder's entries in the order that the kernel's binary search expects.
fn listing(tree: &Tree, index: usize) -> Vec<(&str, usize)> {
    let Node { body: Body::Folder(children), parent, .. } = &tree.nodes[index] else { return Vec::new() };
    let mut entries: Vec<_> = children.iter().map(|(name, node)| (name.as_str(), *node)).collect();
    entries.extend([(".", index), ("..", *parent)]);
    entries.sort_unstable();
    entries
}

/// Each block holds its entries, then their names.
fn folder_blocks(tree: &Tree, mut entries: &[(&str, usize)]) -> Vec<u8> {
    let mut blocks = Vec::new();
    while !entries.is_empty() {
        blocks.resize(blocks.len().next_multiple_of(BLOCK as usize), 0);
        let mut used = 0;
        let fitting = entries.iter().take_while(|(name, _)| {
            used += ENTRY_SIZE + name.len();
            used <= BLOCK as usize
        });
        let (here, rest) = entries.split_at(fitting.count().max(1));
        let mut name_at = here.len() * ENTRY_SIZE;
        for (name, node) in here {
            blocks.extend(number(*node).to_le_bytes());
            blocks.extend((name_at as u16).to_le_bytes());
            blocks.extend([kind(&tree.nodes[*node]).1, 0]);
            name_at += name.len();
        }
        blocks.extend(here.iter().flat_map(|(name, _)| name.bytes()));
        entries = rest;
    }
    blocks
}
