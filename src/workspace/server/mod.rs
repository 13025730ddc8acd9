//! The file server: handles FUSE requests on top of the [`Overlay`], whatever transport brings them.

mod buffers;
mod cache;
mod contents;
mod cursor;
mod disk_reserve;
mod entries;
#[cfg(all(test, target_os = "linux"))]
mod file_system_tests;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
#[cfg(test)]
mod guest_view_tests;
mod host_edit_replay;
mod init_calls;
mod listing;
mod locks;
mod mutations;
mod name_aliases;
mod nodes;
mod open_files;
mod requests;
mod snapshot;
#[cfg(any(test, feature = "testing"))]
pub mod test_agent;
#[cfg(any(test, feature = "testing"))]
pub mod test_client;
mod tree;
pub(crate) mod upkeep;
mod worktree_guard;

use crate::changes::{Effect, Event, Owner, Recorder};
use crate::fuse::{AttrOut, EntryOut, Name, ROOT};
use crate::identity::{Fingerprint, Identity};
use crate::overlay::Overlay;
use crate::rooted_dirs::RootedDirs;
use crate::share::Share;
use locks::Locks;
use nodes::NodeId;
use rustix::io::{Errno, Result};
use sbx_host::fs::Metadata;
use std::collections::VecDeque;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use tree::{Resolved, Root, Tree};

pub(crate) use buffers::Buffers;
pub(crate) use upkeep::Doorbell;

pub struct Server {
    shares: Vec<Share>,
    tree: Tree,
    cache: cache::GuestCache,
    doorbell: Option<Arc<Doorbell>>,
    open_files: open_files::OpenFiles,
    closed: VecDeque<contents::Closed>,
    cursors: cursor::Cursors,
    locks: Locks,
    overlay: Overlay,
    pub(crate) quota: crate::quota::Quota,
    /// How many more changes to read-only shares the event log is told of.
    refusals: u32,
    credit: disk_reserve::Credit,
    listing: name_aliases::Listing,
    /// The guest's user who made the current request.
    caller: Owner,
}

impl Server {
    /// `changes` is what [`Recorder::files`] gives.
    pub fn new(shares: Vec<(Share, OwnedFd)>, changes: (File, File)) -> anyhow::Result<Self> {
        let mut roots = Vec::new();
        let mut folders = RootedDirs(Vec::new());
        let (shares, descriptors): (Vec<_>, Vec<_>) = shares.into_iter().unzip();
        for (share, descriptor) in shares.iter().cloned().zip(descriptors) {
            let identity = |folder: &Path| Metadata::at(rustix::fs::CWD, folder).ok().as_ref().map(Identity::of);
            let ancestors = Path::new(&share.host).ancestors().filter_map(identity).collect();
            folders.0.push((share.host.clone().into(), descriptor.try_clone()?));
            roots.push(Root { path: share.host.into(), descriptor, read_only: share.read_only, ancestors });
        }
        let mut recorder = Recorder::new(folders, changes)?;
        recorder.event_log.view_changes = Some(Default::default());
        Ok(Self {
            shares,
            tree: Tree::new(roots)?,
            cache: cache::GuestCache::default(),
            doorbell: None,
            open_files: open_files::OpenFiles::default(),
            closed: VecDeque::new(),
            cursors: cursor::Cursors::default(),
            locks: Locks::default(),
            overlay: Overlay::new(recorder),
            quota: crate::quota::Quota::of(u64::MAX),
            refusals: 1000,
            credit: disk_reserve::Credit::default(),
            listing: name_aliases::Listing::default(),
            caller: Owner::AGENT,
        })
    }

    /// A node's file. One that was deleted or moved away is still there while it is pinned.
    fn find(&self, id: NodeId) -> Result<Resolved> {
        let node = self.tree.nodes.get(id)?;
        if node.open.has_lost_lock {
            return Err(Errno::BADF);
        }
        self.tree.find(id, &self.overlay).or_else(|error| {
            let file = node.open.pinned().ok_or(error)?;
            let read_only = self.tree.roots[node.share].0.read_only;
            Ok(Resolved { metadata: file.metadata()?, file, share: node.share, path: None, read_only })
        })
    }

    /// The same, once the masks have been asked again: the host may have changed the file since the guest looked it up.
    fn find_shown(&mut self, node: NodeId) -> Result<Resolved> {
        let found = self.find(node)?;
        let Some(path) = found.path.as_deref().filter(|_| found.kind().is_file()) else { return Ok(found) };
        let seen = match self.overlay.entry_at(path) {
            Some(_) => self.overlay.see(path),
            None => self.overlay.see_given(path, Some(found.metadata)),
        };
        self.follow_effects();
        match seen? {
            Some(seen) if Identity::of(&seen.metadata) == Identity::of(&found.metadata) => Ok(found),
            Some(_) => self.tree.find(node, &self.overlay),
            None => Err(Errno::STALE),
        }
    }

    fn note_refusal(&mut self, node: NodeId) {
        let Some(left) = self.refusals.checked_sub(1) else { return };
        self.refusals = left;
        let Ok(Resolved { path: Some(path), .. }) = self.find(node) else { return };
        if let Err(error) = self.overlay.recorder.record(&Event::Refused((&path).into())) {
            tracing::warn!(%error, ?path, "cannot record a refused write");
        }
    }

    /// The entry has no node if the guest is to see nothing under that name.
    fn look_up(&mut self, parent: NodeId, name: Name<'_>) -> Result<EntryOut> {
        if parent == ROOT {
            let (share, metadata) = self.tree.share_named(name)?;
            let node = self.tree.nodes.remember(share, Identity::of(&metadata), ROOT, name)?;
            let path = self.tree.roots[share].0.path.clone();
            return Ok(EntryOut::new(node, cache::LONG, self.describe(node, &metadata, Some(&path))?));
        }
        let folder = self.find(parent)?;
        let entry = self.look_in(&folder, parent, name)?;
        if entry.node != 0 && entry.valid_seconds[0] > 0 {
            self.note_lookup(parent, &folder.metadata);
        }
        Ok(entry)
    }

    fn look_in(&mut self, folder: &Resolved, parent: NodeId, name: Name<'_>) -> Result<EntryOut> {
        self.watch_folder(parent, folder);
        let host = match folder.file.metadata_at(name.bytes()) {
            Err(Errno::NOENT) => None,
            other => Some(other?),
        };
        self.enter(folder, parent, name, host, None)
    }

    /// Tells the guest of what it is to see in place of `host`. `created` is the descriptor with which that was made.
    fn enter(
        &mut self,
        folder: &Resolved,
        parent: NodeId,
        name: Name<'_>,
        host: Option<Metadata>,
        created: Option<File>,
    ) -> Result<EntryOut> {
        let path = name.within(folder.path()?);
        let seen = self.overlay.see_given(&path, host)?;
        self.follow_effects();
        let Some(metadata) = seen.map(|seen| seen.metadata) else {
            let lifetime = self.tell_absence(parent, &path, name, host.is_some());
            return Ok(EntryOut::new(0, lifetime, AttrOut::new(Default::default(), Duration::ZERO)));
        };
        let node = self.tree.nodes.remember(folder.share, Identity::of(&metadata), parent, name)?;
        self.tree.nodes.get_mut(node)?.open.checked = Some(Fingerprint::of(&metadata));
        self.pin_entry(node, folder, name.bytes());
        if let Some(file) = created {
            self.note_created(node, file)?;
            self.note_own_change(node, &metadata);
        }
        let lifetime = self.tell_name(parent, &path, name, node);
        Ok(EntryOut::new(node, lifetime, self.describe(node, &metadata, Some(&path))?))
    }

    fn follow_effects(&mut self) {
        for effect in std::mem::take(&mut self.overlay.recorder.effects) {
            for share in self.tree.shares() {
                match &effect {
                    Effect::Deleted(identity) => self.tree.nodes.deleted(share, *identity),
                    Effect::Became(old, new) => match self.tree.nodes.rebind(share, *old, *new) {
                        Some(node) if new.kind().is_dir() => self.watch_again(node),
                        Some(node) => self.reopen(node),
                        None => {}
                    },
                }
            }
        }
    }
}
