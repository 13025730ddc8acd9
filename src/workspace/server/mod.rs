//! The file server: handles FUSE requests on top of the [`Overlay`], whatever transport brings them.

mod buffers;
mod contents;
mod cursor;
mod guest_cache;
mod mutations;
mod name_aliases;

mod disk_reserve;

#[cfg(test)]
mod file_system_tests;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
#[cfg(test)]
mod guest_view_tests;
mod handles;
mod host_edit_replay;
mod listing;
mod locks;
mod nodes;
mod requests;
mod snapshot;
#[cfg(any(test, feature = "testing"))]
pub mod test_agent;
#[cfg(any(test, feature = "testing"))]
pub mod test_client;
mod tree;
mod worktree_guard;

use crate::changes::{Effect, Event, Owner, Recorder};
use crate::fuse::{AttrOut, EntryOut, Name, ROOT};
use crate::identity::Identity;
use crate::overlay::Overlay;
use crate::rooted_dirs::RootedDirs;
use crate::share::Share;
use handles::Handles;
use locks::Locks;
use nodes::NodeId;
use rustix::io::{Errno, Result};
use sbx_host::fs::{FileRef, Metadata};
use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::Path;
use tree::{Resolved, Root, Tree};

pub(crate) use buffers::Buffers;
pub(crate) use locks::Ticket;

pub struct Server {
    shares: Vec<Share>,
    tree: Tree,
    handles: Handles,
    locks: Locks,
    /// Set from a save or a load until the guest is heard from again.
    is_paused: bool,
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
        Ok(Self {
            shares,
            tree: Tree::new(roots)?,
            handles: Handles::default(),
            locks: Locks::default(),
            is_paused: false,
            overlay: Overlay::new(Recorder::new(folders, changes)?),
            quota: crate::quota::Quota::of(u64::MAX),
            refusals: 1000,
            credit: disk_reserve::Credit::default(),
            listing: name_aliases::Listing::default(),
            caller: Owner::AGENT,
        })
    }

    /// A node's file. One that was deleted or moved away is still there while the guest holds it open.
    fn find(&self, node: NodeId) -> Result<Resolved> {
        self.tree.find(node, &self.overlay).or_else(|error| {
            let handle = self.handles.of(node).next().ok_or(error)?;
            Ok(Resolved {
                metadata: Metadata::of(&handle.file)?,
                file: FileRef::of_open(&handle.file)?,
                share: self.tree.nodes.get(node)?.share,
                path: None,
                read_only: handle.read_only,
            })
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

    fn look_up(&mut self, parent: NodeId, name: Name<'_>) -> Result<EntryOut> {
        if parent == ROOT { self.tree.look_up_share(name) } else { self.look_in(&self.find(parent)?, parent, name) }
    }

    fn look_in(&mut self, folder: &Resolved, parent: NodeId, name: Name<'_>) -> Result<EntryOut> {
        let host = match folder.file.metadata_at(name.bytes()) {
            Err(Errno::NOENT) => None,
            other => Some(other?),
        };
        let path = name.within(folder.path()?);
        let seen = self.overlay.see_given(&path, host)?.ok_or(Errno::NOENT)?;
        self.follow_effects();
        let mut entry = self.tree.enter(folder.share, parent, name, &seen.metadata)?;
        Owner { uid: entry.attr.uid, gid: entry.attr.gid } = self.overlay.recorder.owner_of(&path);
        Ok(entry)
    }

    /// A node's attributes, with the owner that the guest has given it.
    fn describe(&mut self, node: NodeId, metadata: &Metadata) -> Result<AttrOut> {
        let mut described = self.tree.describe(node, metadata)?;
        if self.overlay.recorder.has_owners()
            && let Some(path) = self.tree.paths(node).first()
        {
            Owner { uid: described.attr.uid, gid: described.attr.gid } = self.overlay.recorder.owner_of(path);
        }
        Ok(described)
    }

    fn follow_effects(&mut self) {
        for effect in std::mem::take(&mut self.overlay.recorder.effects) {
            for share in self.tree.shares() {
                match &effect {
                    Effect::Deleted(identity) => self.tree.nodes.deleted(share, *identity),
                    Effect::Became(old, new, file) => {
                        if let Some(node) = self.tree.nodes.rebind(share, *old, *new)
                            && let Some(file) = file
                        {
                            self.handles.redirect(node, file);
                        }
                    }
                }
            }
        }
    }
}
