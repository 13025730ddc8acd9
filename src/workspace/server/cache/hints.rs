//! The hints that init has yet to fetch, or to act on.

use super::Entry;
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
    /// Whether init has fetched some, and has not come back since.
    is_being_applied: bool,
    /// The names that the host has freed after changes that init has yet to fetch, and those that it is acting on.
    freed: [BTreeSet<Entry>; 2],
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

    pub fn is_being_applied(&self) -> bool {
        self.is_being_applied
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
        self.is_being_applied = !taken.is_empty();
        self.freed[1].clear();
        if self.waiting.is_empty() {
            self.freed.swap(0, 1);
        }
        self.note_followed();
        for hint in &taken {
            if let CacheHint::Node(node) = hint {
                self.unconfirmed.entry(*node).or_default();
            }
        }
        taken
    }

    pub(super) fn note_freed(&mut self, entry: Entry) {
        self.freed[0].insert(entry);
    }

    /// To be called when every event so far has been turned into hints.
    pub(super) fn note_followed(&mut self) {
        if self.waiting.is_empty() && !self.is_being_applied {
            self.freed = Default::default();
        }
    }

    /// Whether the guest may have yet to see what the host did before it freed this name.
    pub(super) fn is_freed(&self, entry: &Entry) -> bool {
        self.freed.iter().any(|names| names.contains(entry))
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
