//! Lists a folder: first the names that only the guest has, then the host's that it may see.

use super::Server;
use super::cursor::Cursor;
use super::nodes::NodeId;
use super::tree::Resolved;
use crate::fuse::{Dirent, EntryOut, Name, Transfer, translate};
use crate::identity::Identity;
use rustix::fs::{FileType, OFlags};
use rustix::io::{Errno, Result};
use sbx_host::fs::{DeviceId, Metadata};
use std::fs::File;
use std::ops::Range;
use zerocopy::IntoBytes;

/// The offsets of the guest's own names. A file system's are small numbers, or hashes that are all but sure to miss
/// these.
const OWN_OFFSETS: Range<u64> = 0x7fff_fff0_0000_0000..0x7fff_fff0_1000_0000;

/// Each cursor keeps the entries of one reply.
const MAX_PAGE: usize = 32 << 10;

struct Page<'a> {
    folder: &'a Resolved,
    node: NodeId,
    reply: &'a mut Vec<u8>,
    end: usize,
}

fn entry_size(name: &[u8]) -> usize {
    size_of::<EntryOut>() + (size_of::<Dirent>() + name.len()).next_multiple_of(8)
}

impl Page<'_> {
    fn is_full_for(&self, name: &[u8]) -> bool {
        self.reply.len() + entry_size(name) > self.end
    }
}

impl Server {
    /// Each entry is also looked up.
    pub(super) fn list(&mut self, node: NodeId, request: &Transfer, reply: &mut Vec<u8>) -> Result<()> {
        let listed = self.list_page(node, request, reply);
        // What has been looked up must reach the guest. The next request meets the error again.
        if reply.is_empty() { listed } else { Ok(()) }
    }

    fn list_page(&mut self, node: NodeId, request: &Transfer, reply: &mut Vec<u8>) -> Result<()> {
        let folder = self.find(node).map_err(|error| {
            // As for any folder that was deleted while it was open, which programs take for the end of the listing.
            let is_gone = self.tree.paths(node).iter().all(|path| self.overlay.recorder.folders.is_absent(path));
            if is_gone { Errno::NOENT } else { error }
        })?;
        let path = folder.path()?;
        self.watch_folder(node, &folder);
        let end = (request.size as usize).min(MAX_PAGE);
        let mut page = Page { folder: &folder, node, reply, end };
        self.tell_listing(node, &folder.metadata);
        let is_at_own = request.offset == 0 || OWN_OFFSETS.contains(&request.offset);
        if request.offset == 0 {
            // One may give way to the host's newer file, and would then be listed twice.
            for name in self.overlay.own_names(path) {
                if let Err(error) = self.overlay.see(&path.join(&name)) {
                    tracing::warn!(%error, ?path, ?name, "cannot bring a held file up to date with the host");
                }
            }
        }
        if is_at_own {
            let done = request.offset.saturating_sub(OWN_OFFSETS.start) as usize;
            for (next, name) in (OWN_OFFSETS.start + 1..).zip(self.overlay.own_names(path)).skip(done) {
                if let Ok(Some(seen)) = self.overlay.see(&path.join(&name))
                    && !self.add(
                        &mut page,
                        name.as_encoded_bytes(),
                        (seen.metadata.device, seen.metadata.inode),
                        seen.kind(),
                        next,
                        None,
                    )
                {
                    return Ok(());
                }
            }
        }
        let key = (node, Identity::of(&folder.metadata));
        let (file, mut cursor) = match self.cursors.take(key, request.offset).filter(|_| !is_at_own) {
            Some(begun) => begun,
            None => (folder.file.reopen(OFlags::RDONLY | OFlags::DIRECTORY)?, Cursor::default()),
        };
        cursor.go_to(&file, if is_at_own { 0 } else { request.offset })?;
        self.add_hosts(&mut page, &mut cursor, &file)?;
        if page.reply.is_empty() {
            self.note_end_of_listing(node);
        } else {
            self.cursors.keep(key, file, cursor);
        }
        Ok(())
    }

    /// Fills the page with the host's entries.
    fn add_hosts(&mut self, page: &mut Page<'_>, cursor: &mut Cursor, file: &File) -> Result<()> {
        let path = page.folder.path()?;
        let device = Identity::of(&page.folder.metadata).device;
        let mut index = 0;
        while let Some(entry) = cursor.get(file, index)? {
            let name = &entry.name[..];
            if page.is_full_for(name) {
                break;
            }
            let (kind, host, is_shown) = match Name::new(name).map(|name| (name, Metadata::at(file, name.bytes()))) {
                Ok((name, Ok(host))) => {
                    let path = name.within(path);
                    let is_shown = self.overlay.shows(&path, &host);
                    if !is_shown && self.overlay.entry_at(&path).is_none() {
                        self.note_hidden(page.node, name);
                    }
                    (host.kind(), Some(host), is_shown)
                }
                // It has gone meanwhile, or its folder cannot be searched, so it cannot be opened either.
                Ok((_, Err(_))) => (entry.kind, None, false),
                Err(_) => (FileType::Directory, None, true),
            };
            if !is_shown {
                cursor.skip(index);
            } else if self.add(page, name, (device, entry.inode), kind, entry.next_offset, host) {
                index += 1;
            } else {
                break;
            }
        }
        Ok(())
    }

    /// False if the page is full.
    fn add(
        &mut self,
        page: &mut Page<'_>,
        name: &[u8],
        (device, inode): (DeviceId, u64),
        kind: FileType,
        next_offset: u64,
        host: Option<Metadata>,
    ) -> bool {
        if page.is_full_for(name) {
            return false;
        }
        let end = page.reply.len() + entry_size(name);
        // An entry that cannot be looked up is still listed, with no node.
        let entry = Name::new(name).and_then(|name| match host {
            Some(_) => {
                self.learn_letter_case(page.node, page.folder, name)?;
                self.enter(page.folder, page.node, name, host, None)
            }
            None => self.look_in(page.folder, page.node, name),
        });
        page.reply.extend(entry.unwrap_or_default().as_bytes());
        let kind = translate::dirent_type(kind);
        let dirent =
            Dirent { inode: self.tree.inode_number(device, inode), next_offset, name_length: name.len() as u32, kind };
        page.reply.extend(dirent.as_bytes().iter().chain(name));
        page.reply.resize(end, 0);
        true
    }
}
