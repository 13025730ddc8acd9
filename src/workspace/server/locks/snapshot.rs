//! Takes a restored guest's locks again. A paused guest holds none on the host, and a fork cannot have its original's.

use super::databases;
use crate::server::Server;
use crate::server::nodes::NodeId;
use sbx_protocol::lock_table::{Family, Table};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

/// The change time and the size.
type Stamp = (i64, u32, u64);

#[derive(Serialize, Deserialize)]
pub struct LocksSnapshot {
    node: NodeId,
    family: Family,
    table: Table,
    stamp: Option<Stamp>,
}

impl Server {
    fn stamp(&self, node: NodeId) -> Option<Stamp> {
        let found = self.find(node).ok()?.metadata;
        Some((found.changed.seconds, found.changed.nanoseconds, found.size))
    }

    pub(in crate::server) fn save_locks(&self) -> Vec<LocksSnapshot> {
        let all = self.locks.0.iter();
        all.map(|(&(node, family), file)| LocksSnapshot {
            node,
            family,
            table: file.table.clone(),
            stamp: self.stamp(node),
        })
        .collect()
    }

    /// A program must not go on as if it had a lock that it has lost: if another has it now, or has changed the file
    /// since. So each further use of that file fails, and of the others of its database, until it is opened anew.
    pub(in crate::server) fn load_locks(&mut self, all: Vec<LocksSnapshot>) {
        let mut lost = BTreeSet::new();
        for LocksSnapshot { node, family, table, stamp } in all {
            if self.hold((node, family), table).is_err() || stamp.is_none() || self.stamp(node) != stamp {
                tracing::warn!(paths = ?self.tree.paths(node), "a restored guest has lost a lock, so its file is closed");
                lost.insert(node);
            }
        }
        if lost.is_empty() {
            return;
        }
        let names_of = |node| self.tree.paths(node).into_iter().map(|path| databases::database_of(&path));
        let spoiled = BTreeSet::from_iter(lost.iter().flat_map(|node| names_of(*node)));
        let is_closed =
            |node: &NodeId| lost.contains(node) || names_of(*node).any(|database| spoiled.contains(&database));
        for id in Vec::from_iter(self.tree.nodes.ids().into_iter().filter(is_closed)) {
            self.locks.0.remove(&(id, Family::Record));
            self.locks.0.remove(&(id, Family::Flock));
            if let Some(node) = self.tree.nodes.get_mut(id).ok().filter(|node| node.identity.kind().is_file()) {
                node.open.has_lost_lock = true;
                let (share, identity) = (node.share, node.identity);
                self.tree.nodes.deleted(share, identity);
            }
        }
    }
}
