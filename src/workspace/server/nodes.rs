//! The files that the guest knows of. A node is a parent, a name and an identity.

use super::cache::CachedNode;
use super::open_files::OpenFile;
use crate::fuse::{Name, ROOT};
use crate::identity::Identity;
use rustix::fs::FileType;
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, HashMap};

/// Far above what a guest's caches hold. Past it, the guest gets an error instead of the host's memory.
const MAX_NODES: usize = 4 << 20;
/// Of a file's hard links, the most recently seen are kept.
const MAX_PLACES: usize = 8;
const MAX_DEPTH: usize = 2048;

pub use sbx_protocol::shares::NodeId;

#[derive(Serialize, Deserialize)]
pub struct Node {
    pub share: usize,
    pub identity: Identity,
    /// A share's root has [`ROOT`] as its parent. A deleted file has no place.
    places: Vec<(NodeId, Box<[u8]>)>,
    /// The guest's lookups, and the places that have this as their parent.
    references: u64,
    #[serde(default)]
    pub open: OpenFile,
    #[serde(skip)]
    pub cached: CachedNode,
    /// For a folder: whether it takes a name in other letter case for the same. Absent until that has been tried.
    #[serde(skip)]
    pub ignores_case: Option<bool>,
}

impl Node {
    pub fn places(&self) -> impl Iterator<Item = (NodeId, &[u8])> {
        self.places.iter().map(|(parent, name)| (*parent, &**name))
    }

    /// Which of its places this is, if any.
    fn place(&self, parent: NodeId, name: Name<'_>) -> Option<usize> {
        self.places.iter().position(|place| (place.0, &*place.1) == (parent, name.bytes()))
    }
}

/// One way from a share's root to a node: each name, and the node that it should lead to.
pub type Route<'a> = Vec<(&'a [u8], &'a Node)>;

#[derive(Default, Serialize, Deserialize)]
pub struct Nodes {
    by_id: BTreeMap<NodeId, Box<Node>>,
    #[serde(skip)]
    by_identity: HashMap<(usize, Identity), NodeId>,
    /// An id is never used twice.
    issued: u64,
    /// Those whose watches have yet to be ended.
    #[serde(skip)]
    pub forgotten: Vec<(NodeId, Box<Node>)>,
}

impl Nodes {
    pub fn get(&self, id: NodeId) -> Result<&Node> {
        self.by_id.get(&id).map(Box::as_ref).ok_or(Errno::STALE)
    }

    /// The oldest first.
    pub fn ids(&self) -> Vec<NodeId> {
        self.by_id.keys().copied().collect()
    }

    /// Those that are newer than `id`, the oldest first.
    pub fn after(&self, id: NodeId) -> impl Iterator<Item = (NodeId, &Node)> {
        self.by_id.range(id.saturating_add(1)..).map(|(id, node)| (*id, &**node))
    }

    /// The folder in which it was last seen.
    pub fn parent(&self, id: NodeId) -> Option<&Node> {
        self.get(self.get(id).ok()?.places.first()?.0).ok()
    }

    /// Says which file a node that was loaded stands for.
    pub fn identify(&mut self, id: NodeId, identity: Identity) {
        if let Some(node) = self.by_id.get_mut(&id) {
            node.identity = identity;
            self.by_identity.insert((node.share, identity), id);
        }
    }

    /// Makes a restored node match no file, so that none that the guest may not see can be taken for it.
    pub fn lose(&mut self, id: NodeId) {
        self.by_id.entry(id).and_modify(|node| node.identity.device = (u32::MAX, u32::MAX));
    }

    pub fn get_mut(&mut self, id: NodeId) -> Result<&mut Node> {
        self.by_id.get_mut(&id).map(Box::as_mut).ok_or(Errno::STALE)
    }

    pub fn cached(&mut self, id: NodeId) -> Option<&mut CachedNode> {
        self.by_id.get_mut(&id).map(|node| &mut node.cached)
    }

    /// Counts one lookup of the file that was found at this place.
    pub fn remember(&mut self, share: usize, identity: Identity, parent: NodeId, name: Name<'_>) -> Result<NodeId> {
        let id = match self.by_identity.get(&(share, identity)) {
            Some(id) => *id,
            None if self.by_id.len() >= MAX_NODES => return Err(Errno::NFILE),
            None => {
                self.issued += 1;
                let id = ROOT + self.issued;
                let node = Node {
                    share,
                    identity,
                    places: Vec::new(),
                    references: 0,
                    open: OpenFile::default(),
                    cached: CachedNode::default(),
                    ignores_case: None,
                };
                self.by_id.insert(id, node.into());
                self.by_identity.insert((share, identity), id);
                id
            }
        };
        self.get_mut(id)?.references += 1;
        self.placed(share, identity, parent, name);
        Ok(id)
    }

    /// Notes where a file now is, if the guest knows it.
    pub fn placed(&mut self, share: usize, identity: Identity, parent: NodeId, name: Name<'_>) {
        let Some(node) = self.by_identity.get(&(share, identity)).and_then(|id| self.by_id.get_mut(id)) else { return };
        if let Some(index) = node.place(parent, name) {
            return node.places[..=index].rotate_right(1);
        }
        // A bind mount can show a share's root again further down.
        if node.places.first().is_some_and(|place| place.0 == ROOT) {
            return;
        }
        node.places.insert(0, (parent, name.bytes().into()));
        let room = if identity.kind() == FileType::Directory { 1 } else { MAX_PLACES };
        let dropped = if node.places.len() > room { node.places.pop() } else { None };
        if let Some(parent) = self.by_id.get_mut(&parent) {
            parent.references += 1;
        }
        if let Some((former, _)) = dropped {
            self.forget(former, 1);
        }
    }

    /// Notes where a file no longer is.
    pub fn removed(&mut self, share: usize, identity: Identity, parent: NodeId, name: Name<'_>) {
        let Some(node) = self.by_identity.get(&(share, identity)).and_then(|id| self.by_id.get_mut(id)) else { return };
        if let Some(index) = node.place(parent, name) {
            node.places.remove(index);
            self.forget(parent, 1);
        }
    }

    /// Notes that a file has no name left, so that the next to get its inode number is not taken for it.
    pub fn deleted(&mut self, share: usize, identity: Identity) {
        self.by_identity.remove(&(share, identity));
    }

    pub fn with_identity(&self, share: usize, identity: Identity) -> Option<NodeId> {
        self.by_identity.get(&(share, identity)).copied()
    }

    /// Makes a node stand for another file, as when the guest gets its own copy of one.
    pub fn rebind(&mut self, share: usize, old: Identity, new: Identity) -> Option<NodeId> {
        let id = self.by_identity.remove(&(share, old))?;
        self.by_id.get_mut(&id)?.identity = new;
        self.by_identity.insert((share, new), id);
        Some(id)
    }

    /// Counts one lookup of the newest node that had this place and is not the file `current`. It searches them all.
    pub fn recall(&mut self, parent: NodeId, name: Name<'_>, current: Option<Identity>) -> Option<NodeId> {
        let was_here = |node: &Node| Some(node.identity) != current && node.place(parent, name).is_some();
        let (id, node) = self.by_id.iter_mut().rev().find(|(_, node)| was_here(node))?;
        node.references += 1;
        Some(*id)
    }

    pub fn forget(&mut self, id: NodeId, count: u64) {
        let mut pending = vec![(id, count)];
        while let Some((id, count)) = pending.pop() {
            let Some(node) = self.by_id.get_mut(&id) else { continue };
            node.references = node.references.saturating_sub(count);
            if node.references == 0
                && let Some(node) = self.by_id.remove(&id)
            {
                if self.by_identity.get(&(node.share, node.identity)) == Some(&id) {
                    self.by_identity.remove(&(node.share, node.identity));
                }
                for (parent, name) in node.places() {
                    self.cached(parent).into_iter().for_each(|folder| folder.note_forgotten(name, id));
                    pending.push((parent, 1));
                }
                if node.cached.watch().is_some() || node.cached.link_watch.is_some() {
                    self.forgotten.push((id, node));
                }
            }
        }
    }

    /// The ways to a node, newest first. The way to a share's root is empty.
    pub fn routes<'a>(&'a self, node: &'a Node) -> impl Iterator<Item = Route<'a>> {
        node.places.iter().filter_map(move |mut place| {
            let mut route = Route::new();
            let mut at = node;
            while place.0 != ROOT {
                route.push((&place.1, at));
                at = self.by_id.get(&place.0).filter(|_| route.len() <= MAX_DEPTH)?;
                place = at.places.first()?;
            }
            route.reverse();
            Some(route)
        })
    }

    #[cfg(test)]
    pub fn count(&self) -> usize {
        self.by_id.len()
    }
}
