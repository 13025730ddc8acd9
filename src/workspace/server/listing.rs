//! Lists a folder: first the names that only the guest has, then the host's that it may see.

use super::Server;
use super::cursor::Cursor;
use super::nodes::NodeId;
use super::tree::Resolved;
use crate::fuse::{Dirent, EntryOut, Name, Transfer, translate};
use crate::identity::Identity;
use rustix::fs::FileType;
use rustix::io::Result;
use sbx_host::fs::{DeviceId, Metadata};
use std::ops::Range;
use std::os::fd::OwnedFd;
use zerocopy::IntoBytes;

/// The offsets of the guest's own names. A file system's are small numbers, or hashes that are all but sure to miss
/// these.
const OWN_OFFSETS: Range<u64> = 0x7fff_fff0_0000_0000..0x7fff_fff0_1000_0000;

/// Each open folder's cursor keeps the entries of one reply.
const MAX_PAGE: usize = 32 << 10;

struct Page<'a> {
    folder: &'a Resolved,
    node: NodeId,
    /// Each entry is also looked up.
    plus: bool,
    reply: &'a mut Vec<u8>,
    end: usize,
}

impl Server {
    pub(super) fn list(&mut self, request: &Transfer, plus: bool, reply: &mut Vec<u8>) -> Result<()> {
        let handle = self.handles.get(request.handle)?;
        let node = handle.node;
        let file = rustix::io::fcntl_dupfd_cloexec(&handle.file, 0)?;
        let start = reply.len();
        // A folder that has left its share must not lead to what is put in it there.
        let folder = match self.find(node)? {
            gone if gone.metadata.links == 0 => return Ok(()),
            folder => folder,
        };
        let path = folder.path()?;
        let end = start + (request.size as usize).min(MAX_PAGE);
        let mut page = Page { folder: &folder, node, plus, reply, end };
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
                        (Identity::of(&seen.metadata).device, seen.metadata.inode),
                        seen.kind(),
                        next,
                    )
                {
                    return Ok(());
                }
            }
        }
        let mut cursor = self.handles.cursors.remove(&request.handle).unwrap_or_default();
        let listed = cursor
            .go_to(&file, if is_at_own { 0 } else { request.offset })
            .and_then(|()| self.add_hosts(&mut page, &mut cursor, &file));
        self.handles.cursors.insert(request.handle, cursor);
        // What has been looked up must reach the guest. The next request meets the error again.
        if page.reply.len() > start { Ok(()) } else { listed }
    }

    /// Fills the page with the host's entries.
    fn add_hosts(&mut self, page: &mut Page<'_>, cursor: &mut Cursor, file: &OwnedFd) -> Result<()> {
        let path = page.folder.path()?;
        let device = Identity::of(&page.folder.metadata).device;
        let mut index = 0;
        while let Some(entry) = cursor.get(file, index)? {
            let name = &entry.name[..];
            let (kind, is_shown) =
                match Name::new(name).map(|name| (name.within(path), Metadata::at(file, name.bytes()))) {
                    Ok((path, Ok(host))) => (host.kind(), self.overlay.shows(&path, &host)),
                    // It has gone meanwhile, or its folder cannot be searched, so it cannot be opened either.
                    Ok((_, Err(_))) => (entry.kind, false),
                    Err(_) => (FileType::Directory, true),
                };
            if !is_shown {
                cursor.skip(index);
            } else if self.add(page, name, (device, entry.inode), kind, entry.next_offset) {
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
    ) -> bool {
        let end = page.reply.len()
            + (size_of::<Dirent>() + name.len()).next_multiple_of(8)
            + if page.plus { size_of::<EntryOut>() } else { 0 };
        if end > page.end {
            return false;
        }
        if page.plus {
            // An entry that cannot be looked up is still listed, with no node.
            page.reply.extend(
                Name::new(name)
                    .and_then(|name| self.look_in(page.folder, page.node, name))
                    .unwrap_or_default()
                    .as_bytes(),
            );
        }
        let kind = translate::dirent_type(kind);
        let dirent =
            Dirent { inode: self.tree.inode_number(device, inode), next_offset, name_length: name.len() as u32, kind };
        page.reply.extend(dirent.as_bytes().iter().chain(name));
        page.reply.resize(end, 0);
        true
    }
}
