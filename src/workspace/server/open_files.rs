//! The descriptors that the server holds for the guest's files.
//!
//! The guest opens a file without asking, so any that it knows may be open. Each is therefore pinned with a descriptor,
//! as far as the process's limit allows, and stays readable when it is deleted or replaced. A descriptor for writing is
//! held only briefly, since it keeps the host from running the file.
//!
//! On the portable path a deleted file cannot be opened anew. So there the pin itself can write, from the guest's first
//! write until it closes the file, and once it has deleted it.

use super::Server;
use super::nodes::{Node, NodeId};
use super::tree::Resolved;
use crate::identity::{Fingerprint, Identity};
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result};
use sbx_host::fs::{FileRef, Metadata};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeSet, VecDeque};
use std::fs::File;

const MAX_PINS: usize = 200_000;
/// On macOS all programs draw on one small table of open files.
const MAX_PORTABLE_PINS: usize = 8192;
const MAX_WRITERS: usize = 256;

enum Pin {
    Readable(File),
    Writable(File),
    Unreadable(FileRef),
}

impl Pin {
    fn reader(&self) -> Option<&File> {
        if let Self::Readable(file) | Self::Writable(file) = self { Some(file) } else { None }
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct OpenFile {
    #[serde(skip)]
    pin: Option<Pin>,
    #[serde(skip)]
    writer: Option<File>,
    /// On a network file system a descriptor changes what the host sees, so there it is held only while in use.
    #[serde(skip)]
    is_remote: bool,
    /// Whether it was read or written since that was last asked.
    #[serde(skip)]
    was_used: bool,
    /// The file as it was when the masks last let it be seen.
    #[serde(skip)]
    pub checked: Option<Fingerprint>,
    #[serde(skip)]
    pub must_check: bool,
    /// From the guest's first change to the content until it closes the file.
    pub is_writing: bool,
    /// The same, but for a truncation, which takes no descriptor and so may have no close.
    pub has_written: bool,
    /// The guest may have opened it for writing while its mode allowed that.
    pub was_writable: bool,
    /// By the guest.
    pub is_deleted: bool,
    pub has_lost_lock: bool,
}

impl OpenFile {
    pub fn reader(&self) -> Option<&File> {
        self.pin.as_ref()?.reader()
    }

    pub fn pinned(&self) -> Option<FileRef> {
        match self.pin.as_ref()? {
            Pin::Readable(file) | Pin::Writable(file) => FileRef::of_open(file).ok(),
            Pin::Unreadable(file) => file.try_clone().ok(),
        }
    }
}

pub struct OpenFiles {
    /// The oldest first. Some may have been forgotten since.
    pinned: VecDeque<NodeId>,
    remote: BTreeSet<NodeId>,
    writers: BTreeSet<NodeId>,
    pub(super) max_pins: usize,
}

impl Default for OpenFiles {
    fn default() -> Self {
        let limit = sbx_host::confine::descriptor_limit();
        let most = if sbx_host::is_portable() { MAX_PORTABLE_PINS } else { MAX_PINS };
        let max_pins = most.min(limit - (limit / 2).min(4096));
        Self { pinned: VecDeque::new(), remote: BTreeSet::new(), writers: BTreeSet::new(), max_pins }
    }
}

impl Server {
    fn set_pin(&mut self, id: NodeId, pin: Pin, is_remote: bool) -> Result<()> {
        self.make_room_for_pin();
        let open = &mut self.tree.nodes.get_mut(id)?.open;
        let is_new = open.pin.replace(pin).is_none();
        open.is_remote = is_remote;
        if is_remote {
            self.open_files.remote.insert(id);
        }
        if is_new {
            self.open_files.pinned.push_back(id);
        }
        Ok(())
    }

    /// Frees a tenth of the pins at a time, beginning with the files that were only looked up.
    fn make_room_for_pin(&mut self) {
        let OpenFiles { pinned, max_pins, .. } = &mut self.open_files;
        if pinned.len() < *max_pins {
            return;
        }
        let nodes = &mut self.tree.nodes;
        let mut listed = BTreeSet::new();
        pinned.retain(|id| nodes.get(*id).is_ok_and(|node| node.open.pin.is_some()) && listed.insert(*id));
        let mut spared = 2 * pinned.len();
        while pinned.len() > *max_pins * 9 / 10
            && let Some(id) = pinned.pop_front()
        {
            let Ok(open) = nodes.get_mut(id).map(|node| &mut node.open) else { continue };
            if spared > 0 && (std::mem::take(&mut open.was_used) || open.is_deleted || open.is_writing) {
                spared -= 1;
                pinned.push_back(id);
            } else {
                open.pin = None;
            }
        }
    }

    /// Pins a file that was just looked up in `folder`. Without a pin it is merely not kept past its deletion.
    pub(super) fn pin_entry(&mut self, id: NodeId, folder: &Resolved, name: &[u8]) {
        let is_local =
            self.tree.nodes.parent(id).and_then(|it| it.cached.folder.as_ref()).is_some_and(|it| it.is_local);
        let Some(identity) = self.tree.nodes.get(id).ok().filter(|node| node.open.pin.is_none()).map(|it| it.identity)
        else {
            return;
        };
        if is_local && identity.kind().is_file() {
            let is_it = |file: &File| Metadata::of(file).is_ok_and(|found| Identity::of(&found) == identity);
            let _ = match folder.file.open_file_at(name).ok().filter(is_it) {
                Some(file) => self.set_pin(id, Pin::Readable(file), false),
                None => self.pin(id),
            };
        }
    }

    /// Pins a regular file, for reading if it can be read.
    pub(super) fn pin(&mut self, id: NodeId) -> Result<()> {
        let node = self.tree.nodes.get(id)?;
        if node.open.reader().is_some() || !node.identity.kind().is_file() {
            return Ok(());
        }
        let Resolved { file, .. } = self.find(id)?;
        let is_remote = !sbx_host::fs::is_local(file.file_system());
        match file.reopen(OFlags::RDONLY) {
            Ok(opened) => self.set_pin(id, Pin::Readable(opened), is_remote),
            Err(error) => self.set_pin(id, Pin::Unreadable(file), is_remote).and(Err(error)),
        }
    }

    /// On the portable path, lets the guest write to this file after it has lost its name. Otherwise that fails.
    pub(super) fn pin_writable(&mut self, id: NodeId) {
        let is_due = |node: &Node| node.identity.kind().is_file() && !matches!(node.open.pin, Some(Pin::Writable(_)));
        if !sbx_host::is_portable() || !self.tree.nodes.get(id).is_ok_and(is_due) {
            return;
        }
        let Ok(found) = self.writable(id) else { return };
        // The descriptor with which it was made has outlasted its mode.
        let opened = found.file.reopen(OFlags::RDWR).ok().or_else(|| {
            let writer = self.tree.nodes.get(id).ok()?.open.writer.as_ref()?;
            FileRef::of_open(writer).and_then(|writer| writer.reopen(OFlags::RDWR)).ok()
        });
        if let Some(file) = opened {
            // The node was there a moment ago.
            let _ = self.set_pin(id, Pin::Writable(file), !sbx_host::fs::is_local(found.file.file_system()));
        }
    }

    /// Ends that, if the guest is done with the file and it still has a name.
    pub(super) fn unpin_writable(&mut self, id: NodeId) {
        let is_due = |node: &Node| matches!(node.open.pin, Some(Pin::Writable(_))) && !node.open.has_written;
        if self.tree.nodes.get(id).is_ok_and(is_due)
            && let Some(found) = self.find(id).ok().filter(|found| found.metadata.links > 0)
            && let Ok(node) = self.tree.nodes.get_mut(id)
        {
            node.open.pin = Some(found.file.reopen(OFlags::RDONLY).map_or(Pin::Unreadable(found.file), Pin::Readable));
        }
    }

    pub(super) fn reader(&mut self, id: NodeId) -> Result<&File> {
        self.pin(id)?;
        let open = &mut self.tree.nodes.get_mut(id)?.open;
        open.was_used = true;
        open.reader().filter(|_| !open.has_lost_lock).ok_or(Errno::BADF)
    }

    pub(super) fn pinned_metadata(&self, id: NodeId) -> Option<Metadata> {
        Metadata::of(self.tree.nodes.get(id).ok()?.open.reader()?).ok()
    }

    /// `None` if that cannot be told.
    pub(super) fn has_host_writer(&mut self, id: NodeId) -> Option<bool> {
        let is_local = self.tree.nodes.parent(id)?.cached.folder.as_ref().is_none_or(|folder| folder.is_local);
        if is_local {
            self.pin(id).ok()?;
        }
        let open = &self.tree.nodes.get(id).ok()?.open;
        sbx_host::fs::has_writer(open.reader().filter(|_| !open.is_remote)?)
    }

    pub(super) fn is_own_writer(&self, id: NodeId) -> bool {
        self.open_files.writers.contains(&id) || self.locks.has_writable_file(id)
    }

    /// Takes the descriptor with which a file was made.
    pub(super) fn note_created(&mut self, id: NodeId, file: File) -> Result<()> {
        let open = &mut self.tree.nodes.get_mut(id)?.open;
        open.was_writable = true;
        if matches!(open.pin, Some(Pin::Unreadable(_))) {
            // Its maker may read it whatever its mode.
            self.set_pin(id, Pin::Readable(file.try_clone().map_err(sbx_host::fs::errno)?), false)?;
        }
        self.set_writer(id, file)
    }

    fn set_writer(&mut self, id: NodeId, file: File) -> Result<()> {
        if self.open_files.writers.len() >= MAX_WRITERS {
            self.close_writers();
        }
        self.tree.nodes.get_mut(id)?.open.writer = Some(file);
        self.open_files.writers.insert(id);
        Ok(())
    }

    /// Opens a file for writing as the guest's own descriptor could, which has outlasted any change of mode.
    pub(super) fn open_to_write(&self, id: NodeId, found: &Resolved, access: OFlags) -> Result<File> {
        let mode = sbx_host::fs::permissions(found.metadata.mode);
        match found.file.reopen(access) {
            Err(Errno::ACCESS) if self.tree.nodes.get(id)?.open.was_writable && !mode.contains(Mode::WUSR) => {
                found.file.set_mode(mode | Mode::WUSR).map_err(|_| Errno::ACCESS)?;
                let opened = found.file.reopen(access);
                found.file.set_mode(mode).and(opened)
            }
            opened => opened,
        }
    }

    /// A descriptor to write to the file that was admitted.
    pub(super) fn writer(&mut self, id: NodeId, admitted: &Resolved) -> Result<&File> {
        if self.tree.nodes.get(id)?.open.writer.is_none() {
            // Afterwards the server's own descriptor would hide another's.
            self.has_no_writer(id, &admitted.metadata);
            let file = self.open_to_write(id, admitted, OFlags::WRONLY)?;
            self.set_writer(id, file)?;
        }
        let open = &mut self.tree.nodes.get_mut(id)?.open;
        open.was_used = true;
        open.was_writable = true;
        let file = open.writer.as_ref().ok_or(Errno::BADF)?;
        if Identity::of(&Metadata::of(file)?) == Identity::of(&admitted.metadata) {
            Ok(file)
        } else {
            Err(Errno::STALE)
        }
    }

    pub(super) fn close_writer(&mut self, id: NodeId) {
        self.open_files.writers.remove(&id);
        if let Ok(node) = self.tree.nodes.get_mut(id)
            && node.open.writer.take().is_some()
        {
            node.cached.own_closes = node.cached.own_closes.saturating_add(1);
        }
    }

    pub(super) fn close_writers(&mut self) {
        for id in self.open_files.writers.clone() {
            self.close_writer(id);
        }
    }

    /// For a node that now stands for another file.
    pub(super) fn reopen(&mut self, id: NodeId) {
        self.close_writer(id);
        let Ok(node) = self.tree.nodes.get_mut(id) else { return };
        let (watch, pin) = (node.cached.link_watch.take(), node.open.pin.take());
        self.end_link_watch(id, watch, pin.as_ref().and_then(Pin::reader));
        if pin.is_some() {
            // It is tried again at the next read, which reports the error.
            let _ = self.pin(id);
        }
    }

    /// Unpins the files on network file systems for which `is_done` holds.
    fn unpin_remote(&mut self, is_done: impl Fn(&mut OpenFile) -> bool) {
        self.open_files.remote.retain(|id| {
            let Ok(node) = self.tree.nodes.get_mut(*id) else { return false };
            if node.open.is_remote && is_done(&mut node.open) {
                node.open.pin = None;
            }
            node.open.is_remote && node.open.pin.is_some()
        });
    }

    pub(super) fn unpin_idle(&mut self) {
        self.unpin_remote(|open| !std::mem::take(&mut open.was_used) && !open.is_deleted);
    }

    /// NFS keeps a deleted file that is open under another name, which would keep its folder from being removed.
    pub(super) fn unpin_deleted(&mut self) {
        self.unpin_remote(|open| open.is_deleted);
    }
}
