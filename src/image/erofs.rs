//! Writes an uncompressed EROFS image: file contents first, from any thread, then the tree.
//!
//! The format is in the kernel's `fs/erofs/erofs_fs.h`. It lets an ordinary user make root-owned
//! and setuid files, and no package is ever unpacked onto the host's own file system.

use crate::extent::{BLOCK, Extent};
use crate::tree::{Attributes, Body, Node, ROOT, Tree};
use anyhow::{Context, Result, ensure};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};

const MAGIC: u32 = 0xe0f5_e1e2;
const SUPERBLOCK_AT: u64 = 1024;
const INODE_SIZE: usize = 64;
const ENTRY_SIZE: usize = 12;

pub struct Writer {
    pub file: File,
    next_block: AtomicU64,
}

/// An inode's number is its offset in units of 32 bytes. The first slot stays empty, since programs skip inode 0.
fn number(node: usize) -> u64 {
    (node as u64 + 1) * (INODE_SIZE as u64 / 32)
}

const TYPE_BITS: u32 = 0o170000;
const FILE_TYPE: u32 = 0o100000;
const FOLDER_TYPE: u32 = 0o040000;
const SYMLINK_TYPE: u32 = 0o120000;

/// The type as a mode has it, and as a folder's entry has it.
fn kind(node: &Node) -> (u32, u8) {
    match node.body {
        Body::File(_) => (FILE_TYPE, 1),
        Body::Folder(_) => (FOLDER_TYPE, 2),
        Body::Symlink(_) => (SYMLINK_TYPE, 7),
    }
}

impl Writer {
    pub fn new(file: File) -> Self {
        Self { file, next_block: AtomicU64::new(1) }
    }

    pub fn store(&self, size: u64, mut content: impl Read) -> io::Result<Extent> {
        let block = self.next_block.fetch_add(size.div_ceil(BLOCK), Ordering::Relaxed);
        let mut buffer = vec![0; size.min(1 << 20) as usize];
        let mut written = 0;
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
        let reached = tree.reachable().into_iter().enumerate();
        let listings: Vec<_> =
            reached.map(|(index, is_reached)| if is_reached { listing(tree, index) } else { Vec::new() }).collect();
        let mut links = vec![0u32; tree.nodes.len()];
        for (_, node) in listings.iter().flatten() {
            links[*node] += 1;
        }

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

/// The little-endian number of `size` bytes at `at`.
fn field(bytes: &[u8], at: usize, size: usize) -> u64 {
    bytes.iter().skip(at).take(size).rev().fold(0, |sum, byte| sum << 8 | u64::from(*byte))
}

/// The tree of an image that [`Writer`] made. It is not for one from anywhere else.
pub fn read(image: &File) -> Result<Tree> {
    let superblock = Extent { block: 0, size: BLOCK }.read(image)?.split_off(SUPERBLOCK_AT as usize);
    ensure!(field(&superblock, 0, 4) == u64::from(MAGIC), "it is not an EROFS image");
    let count = field(&superblock, 16, 4);
    let mut nodes = Vec::new();
    let inodes = Extent { block: field(&superblock, 40, 4), size: (count + 1) * INODE_SIZE as u64 }.read(image)?;
    for inode in inodes.chunks(INODE_SIZE).skip(1) {
        let [mode, uid, gid] = [4, 24, 28].map(|at| field(inode, at, 4) as u32);
        let extent = Extent { block: field(inode, 16, 4), size: field(inode, 8, 8) };
        let mut parent = ROOT;
        let body = match mode & TYPE_BITS {
            FOLDER_TYPE => {
                let mut children = read_folder(&extent.read(image)?).context("a folder in it is damaged")?;
                parent = children.remove(".").and(children.remove("..")).unwrap_or(ROOT);
                Body::Folder(children)
            }
            SYMLINK_TYPE => Body::Symlink(String::from_utf8(extent.read(image)?)?),
            _ => Body::File(extent),
        };
        let attributes = Attributes { mode: mode & 0o7777, uid, gid, modified: field(inode, 32, 8) };
        nodes.push(Node { attributes, body, parent });
    }
    Ok(Tree { nodes })
}

fn read_folder(blocks: &[u8]) -> Option<BTreeMap<String, usize>> {
    let mut children = BTreeMap::new();
    for block in blocks.chunks(BLOCK as usize) {
        let mut end = block.len();
        for entry in block.get(..field(block, 8, 2) as usize)?.chunks(ENTRY_SIZE).rev() {
            let start = field(entry, 8, 2) as usize;
            let name = str::from_utf8(block.get(start..end)?).ok()?.trim_end_matches('\0');
            children.insert(name.into(), (field(entry, 0, 8) / number(ROOT)).checked_sub(1)? as usize);
            end = start;
        }
    }
    Some(children)
}
