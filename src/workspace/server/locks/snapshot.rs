//! Takes a restored guest's locks again. A paused guest holds none on the host, and a fork cannot have its original's.

use super::host::{Family, HostLock};
use super::table::Table;
use super::{LockedFile, databases};
use crate::server::Server;
use crate::server::nodes::NodeId;
use sbx_host::fs::Metadata;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::fs::File;

/// The change time and the size.
type Stamp = (i64, u32, u64);

#[derive(Serialize, Deserialize)]
pub struct LocksSnapshot {
    node: NodeId,
    family: Family,
    table: Table,
    stamp: Option<Stamp>,
}

fn stamp(file: &File) -> Option<Stamp> {
    Metadata::of(file).ok().map(|found| (found.changed.seconds, found.changed.nanoseconds, found.size))
}

impl Server {
    pub(in crate::server) fn save_locks(&self) -> Vec<LocksSnapshot> {
        let describe = |(&(node, family), file): (_, &LockedFile)| {
            let stamp = self.handles.of(node).next().and_then(|handle| stamp(&handle.file));
            LocksSnapshot { node, family, table: file.table.clone(), stamp }
        };
        self.locks.files.iter().map(describe).collect()
    }

    /// `None` if another has the lock now, or has changed the file since.
    fn regain(&self, saved: &LocksSnapshot) -> Option<LockedFile> {
        let handle = self.handles.of(saved.node).max_by_key(|handle| handle.can_write)?;
        let mut host = HostLock::new(saved.family, handle, &self.tree.paths(saved.node)).ok()?;
        host.acquire(&saved.table, handle).ok()?;
        (stamp(&handle.file)? == saved.stamp?).then(|| LockedFile { table: saved.table.clone(), host })
    }

    /// A program must not go on as if it had a lock that it has lost. So its file is closed, with the others of
    /// its database, and each further use of them fails.
    pub(in crate::server) fn load_locks(&mut self, all: Vec<LocksSnapshot>) {
        let mut lost = BTreeSet::new();
        for saved in all {
            match self.regain(&saved) {
                Some(file) => {
                    self.locks.files.insert((saved.node, saved.family), file);
                }
                None => {
                    tracing::warn!(paths = ?self.tree.paths(saved.node), "a restored guest has lost a lock, so its file is closed");
                    lost.insert(saved.node);
                }
            }
        }
        let names_of = |node| self.tree.paths(node).into_iter().map(|path| databases::database_of(&path));
        let spoiled = BTreeSet::from_iter(lost.iter().flat_map(|node| names_of(*node)));
        let is_closed = |node| lost.contains(&node) || names_of(node).any(|database| spoiled.contains(&database));
        let closed = self.handles.iter().map(|(number, handle)| (number, handle.node));
        for (number, node) in Vec::from_iter(closed.filter(|(_, node)| is_closed(*node))) {
            self.handles.release(number);
            self.locks.files.remove(&(node, Family::Record));
            self.locks.files.remove(&(node, Family::Flock));
        }
    }
}
