//! The shares as one tree, and the only way from a node to a host file.

use super::nodes::{NodeId, Nodes, Route};
use crate::fuse::{Attr, Name, translate};
use crate::identity::Identity;
use crate::overlay::Overlay;
use rustix::fs::FileType;
use rustix::io::{Errno, Result};
use sbx_host::fs::{DeviceId, FileRef, Metadata};
use sbx_protocol::AGENT_ID;
use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub struct Root {
    pub path: PathBuf,
    pub descriptor: OwnedFd,
    pub read_only: bool,
    /// The identities of the folders above it on the host.
    pub ancestors: Vec<Identity>,
}

pub struct Tree {
    pub(super) roots: Vec<(Root, Identity)>,
    /// Read-only shares, which stay so when reached through a writable one around them.
    pub(super) read_only: HashSet<Identity>,
    /// Read-only shares and the folders above them: moving one would let the guest put another in its place.
    pub(super) pinned: HashSet<Identity>,
    pub nodes: Nodes,
}

/// A node's file, found but not opened.
pub struct Resolved {
    pub file: FileRef,
    pub metadata: Metadata,
    pub share: usize,
    /// Absent for a file that only its pin still leads to.
    pub path: Option<PathBuf>,
    pub(super) read_only: bool,
}

impl Tree {
    pub fn new(roots: Vec<Root>) -> Result<Self> {
        let identify = |root: Root| Metadata::of(&root.descriptor).map(|found| (root, Identity::of(&found)));
        let roots: Vec<_> = roots.into_iter().map(identify).collect::<Result<_>>()?;
        let protected = || roots.iter().filter(|(root, _)| root.read_only);
        let read_only = protected().map(|(_, identity)| *identity).collect();
        let pinned =
            protected().flat_map(|(root, identity)| root.ancestors.iter().chain([identity])).copied().collect();
        Ok(Self { roots, read_only, pinned, nodes: Nodes::default() })
    }

    pub fn shares(&self) -> std::ops::Range<usize> {
        0..self.roots.len()
    }

    fn path(&self, share: usize, route: &Route<'_>) -> PathBuf {
        let mut path = self.roots[share].0.path.clone();
        path.extend(route.iter().map(|(name, _)| OsStr::from_bytes(name)));
        path
    }

    /// Every name that the guest knows a node by.
    pub fn paths(&self, id: NodeId) -> Vec<PathBuf> {
        self.nodes
            .get(id)
            .into_iter()
            .flat_map(|node| self.nodes.routes(node).map(|route| self.path(node.share, &route)))
            .collect()
    }

    /// Opens a node afresh, beneath its share's root and through no link, and checks that it is the same file.
    pub fn find(&self, id: NodeId, overlay: &Overlay) -> Result<Resolved> {
        let node = self.nodes.get(id)?;
        let root = &self.roots[node.share].0;
        let mut failure = Errno::STALE;
        for route in self.nodes.routes(node) {
            let path = self.path(node.share, &route);
            // The guest has something of its own further up, which hides all of this.
            if path
                .ancestors()
                .take(route.len())
                .skip(1)
                .any(|above| overlay.entry_at(above).is_some_and(|overlaid| overlaid.object.is_some()))
            {
                continue;
            }
            let object = overlay.entry_at(&path).and_then(|overlaid| overlaid.object).filter(|_| !route.is_empty());
            let opened = match object {
                Some(object) => {
                    overlay.recorder.blob_store.open(object).and_then(|file| file.metadata().map(|it| (file, it)))
                }
                None => FileRef::with_metadata(&root.descriptor, &Vec::from_iter(route.iter().map(|(name, _)| *name))),
            };
            match opened {
                // A root's descriptor is held, so it is the same folder whatever its file system says of it now.
                Ok((file, metadata)) if route.is_empty() || Identity::of(&metadata) == node.identity => {
                    let is_stub = object.is_some() && node.identity.kind().is_dir();
                    let is_protected = route.iter().any(|(_, step)| self.read_only.contains(&step.identity))
                        || self
                            .roots
                            .iter()
                            .any(|(other, _)| object.is_some() && other.read_only && other.path == path);
                    let read_only = root.read_only || is_stub || is_protected;
                    return Ok(Resolved { file, metadata, share: node.share, path: Some(path), read_only });
                }
                // The host moved or replaced it. On this error the guest looks the name up again.
                Ok(_) | Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => {}
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    /// The device's root holds each share under its number.
    pub fn share_named(&self, name: Name<'_>) -> Result<(usize, Metadata)> {
        let number = std::str::from_utf8(name.bytes()).ok().and_then(|name| name.parse::<usize>().ok());
        let (share, (root, _)) =
            number.and_then(|number| Some((number, self.roots.get(number)?))).ok_or(Errno::NOENT)?;
        Ok((share, Metadata::of(&root.descriptor)?))
    }

    /// As the agent's. On the host, every change is made as the user.
    pub fn attributes(&self, metadata: &Metadata) -> Attr {
        let times = [metadata.accessed, metadata.modified, metadata.changed];
        Attr {
            inode: self.inode_number(Identity::of(metadata).device, metadata.inode),
            size: metadata.size,
            blocks: metadata.blocks,
            seconds: times.map(|time| time.seconds),
            nanoseconds: times.map(|time| time.nanoseconds),
            mode: translate::mode_to_wire(metadata),
            links: metadata.links,
            uid: AGENT_ID,
            gid: AGENT_ID,
            block_size: metadata.block_size,
            ..Attr::default()
        }
    }

    /// The guest sees one device, so numbers from the host's other devices are moved out of the way.
    pub fn inode_number(&self, device: DeviceId, inode: u64) -> u64 {
        let is_first = self.roots.first().is_some_and(|(_, identity)| identity.device == device);
        if is_first { inode } else { inode ^ (u64::from(device.0) << 52) ^ (u64::from(device.1) << 40) }
    }
}

impl Resolved {
    pub fn kind(&self) -> FileType {
        Identity::of(&self.metadata).kind()
    }

    /// The path of `name` in this folder.
    pub fn join(&self, name: Name<'_>) -> Result<PathBuf> {
        if self.kind().is_dir() { Ok(name.within(self.path.as_ref().ok_or(Errno::NOENT)?)) } else { Err(Errno::NOTDIR) }
    }

    /// `STALE` if it has none any more.
    pub fn path(&self) -> Result<&Path> {
        self.path.as_deref().ok_or(Errno::STALE)
    }
}
