//! With no events, the guest keeps what it is told for a short time. A new command or a lock's new holder cannot wait
//! that out, so for them all that it may still have is checked.

use super::Entry;
use super::state::{Known, Pages};
use crate::fuse::Name;
use crate::identity::Identity;
use crate::server::Server;
use crate::server::nodes::NodeId;
use sbx_protocol::shares::CacheHint;
use std::collections::HashMap;
use std::time::{Duration, Instant};

/// Well over the short time, which starts only when the guest has the reply.
const REMEMBERED: Duration = Duration::from_millis(1500);
/// So many stay until they are checked, however old: a guest's clock stands still while it is paused.
const FEW: usize = 1000;

#[derive(Default)]
pub struct RecentlyTold {
    names: HashMap<Entry, (Known, Instant)>,
    attributes: HashMap<NodeId, Instant>,
}

impl RecentlyTold {
    pub fn names(&self) -> impl Iterator<Item = &Entry> {
        self.names.keys()
    }

    fn expire(&mut self) {
        let now = Instant::now();
        self.names.retain(|_, (_, told)| now - *told < REMEMBERED);
        self.attributes.retain(|_, told| now - *told < REMEMBERED);
    }

    pub(super) fn expire_if_many(&mut self) {
        if self.names.len() + self.attributes.len() > FEW {
            self.expire();
        }
    }
}

impl Server {
    /// `None` if the guest does not keep the name.
    pub(in crate::server) fn note_recent_name(&mut self, folder: NodeId, name: Name<'_>, known: Option<Known>) {
        if self.cache.inbox.is_none() {
            let entry = (folder, name.bytes().into());
            match known {
                Some(known) => self.cache.recent.names.insert(entry, (known, Instant::now())),
                None => self.cache.recent.names.remove(&entry),
            };
        }
    }

    pub(super) fn note_recent_attributes(&mut self, node: NodeId) {
        if self.cache.inbox.is_none() {
            self.cache.recent.attributes.insert(node, Instant::now());
        }
    }

    /// Turns what has changed of it into hints.
    pub(in crate::server) fn recheck_recent(&mut self) {
        let mut recent = std::mem::take(&mut self.cache.recent);
        recent.names.retain(|(folder, name), (known, _)| {
            let is_current = self.is_current(*folder, name, *known) == Some(true);
            if !is_current && self.tree.nodes.get(*folder).is_ok() {
                self.cache.hints.add(CacheHint::Name(*folder, name.clone()));
            }
            is_current
        });
        recent.attributes.retain(|node, _| {
            let Some(metadata) = self.current_metadata(*node) else { return false };
            if self.observe(*node, &metadata) {
                self.cache.hints.add(CacheHint::Node(*node));
                return false;
            }
            if metadata.kind().is_dir() && self.tree.nodes.cached(*node).is_some_and(|it| it.pages == Pages::Racy) {
                self.drop_listing(*node);
            }
            true
        });
        recent.expire();
        self.cache.recent = recent;
    }

    fn is_current(&mut self, folder: NodeId, name: &[u8], known: Known) -> Option<bool> {
        let path = self.find(folder).ok()?.join(Name::new(name).ok()?).ok()?;
        let now = self.overlay.see(&path).ok()?.map(|seen| Identity::of(&seen.metadata));
        self.follow_effects();
        Some(match known {
            Known::Node { node, .. } => self.tree.nodes.get(node).ok().is_none_or(|node| Some(node.identity) == now),
            Known::Absent | Known::Listed => now.is_none(),
        })
    }
}
