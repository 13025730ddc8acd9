//! The hints that init has yet to fetch, or to act on.

use crate::server::nodes::NodeId;
use sbx_protocol::shares::{CALL_SIZE, CacheHint};
use std::collections::{BTreeMap, BTreeSet};

/// Only a guest that never fetches its hints gets this far.
const MAX_HINTS: usize = 1 << 20;
const MAX_REPEATS: u8 = 8;

#[derive(Default)]
pub struct Hints {
    waiting: BTreeSet<CacheHint>,
    /// A reply may still be on its way to the guest's cache when init looks there, and finds nothing to drop. So a
    /// hint is repeated until the guest has forgotten the node, or init has asked about it.
    unconfirmed: BTreeMap<NodeId, u8>,
    /// Names that led to a node which init is told to drop. That is much cheaper than a lookup, and almost always does.
    in_reserve: Vec<(NodeId, CacheHint)>,
}

impl Hints {
    pub fn add(&mut self, hint: CacheHint) {
        if self.waiting.len() < MAX_HINTS {
            self.waiting.insert(hint);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub(super) fn add_through_node(&mut self, node: NodeId, name: CacheHint) {
        self.add(CacheHint::Node(node));
        self.in_reserve.push((node, name));
    }

    /// As many as fit in one answer.
    pub fn take(&mut self) -> Vec<CacheHint> {
        let mut room = CALL_SIZE - 100;
        let mut taken = Vec::new();
        while let Some(left) = self.waiting.first().and_then(|hint| room.checked_sub(hint.max_size())) {
            room = left;
            taken.extend(self.waiting.pop_first());
        }
        for hint in &taken {
            if let CacheHint::Node(node) = hint {
                self.unconfirmed.entry(*node).or_default();
            }
        }
        taken
    }

    pub(super) fn confirm(&mut self, node: NodeId) {
        self.unconfirmed.remove(&node);
    }

    /// `is_known` tells whether the guest still has a node.
    pub(super) fn repeat(&mut self, is_known: impl Fn(NodeId) -> bool) {
        self.unconfirmed.retain(|node, repeats| {
            *repeats += 1;
            *repeats <= MAX_REPEATS && is_known(*node)
        });
        let names = std::mem::take(&mut self.in_reserve).into_iter().filter(|(node, _)| is_known(*node));
        let nodes = Vec::from_iter(self.unconfirmed.keys().copied().map(CacheHint::Node));
        for hint in names.map(|(_, name)| name).chain(nodes) {
            self.add(hint);
        }
    }
}
