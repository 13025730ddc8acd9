//! Decides when the guest must drop a file's content or a folder's listing, and makes it do so.
//!
//! Its kernel drops either when it sees a new modification time. So where the real one has not moved, it is shown one
//! that is some nanoseconds off: for a file only until it has dropped them, and for a folder until the real one moves.

use super::state::{Attributes, Known, Pages, is_changed_within, is_racy};
use crate::fuse::AttrOut;
use crate::server::Server;
use crate::server::nodes::NodeId;
use sbx_host::fs::Metadata;
use sbx_protocol::shares::CacheHint;
use std::time::Duration;

/// Writes through a mapping move a file's times only once for each time that the host writes its pages out.
const WRITEBACK_INTERVAL: Duration = Duration::from_secs(35);

impl Server {
    /// Compares a file with what was last seen of it. Returns whether someone else has changed it.
    pub(in crate::server) fn observe(&mut self, node: NodeId, metadata: &Metadata) -> bool {
        let Some(cached) = self.tree.nodes.cached(node) else { return false };
        let now = Attributes::of(metadata);
        let Some(old) = cached.attributes.replace(now).filter(|old| *old != now) else { return false };
        cached.is_own_change = false;
        if cached.is_lasting || cached.pages != Pages::None {
            self.cache.hints.add(CacheHint::Node(node));
        }
        if !metadata.kind().is_dir() {
            if old.modified == now.modified && cached.pages != Pages::None {
                cached.pages = Pages::Stale;
                cached.move_skew();
            }
            self.has_no_writer(node, metadata);
        } else if old.modified == now.modified {
            self.drop_listing(node);
        } else {
            cached.skew = 0;
        }
        true
    }

    /// Notes that the guest has changed a file itself, and so has dropped its attributes.
    pub(in crate::server) fn note_own_change(&mut self, node: NodeId, metadata: &Metadata) {
        if let Some(cached) = self.tree.nodes.cached(node) {
            let now = Attributes::of(metadata);
            if cached.attributes.replace(now).is_some_and(|old| old.modified != now.modified)
                && metadata.kind().is_dir()
            {
                cached.skew = 0;
            }
            cached.is_own_change = true;
        }
    }

    /// The same for the entries of a folder. The guest has dropped its listing too.
    pub(in crate::server) fn note_own_entries(&mut self, node: NodeId) {
        if let Some(cached) = self.tree.nodes.cached(node) {
            cached.attributes = None;
            cached.pages = Pages::None;
            cached.skew = 0;
        }
    }

    pub(super) fn drop_listing(&mut self, node: NodeId) {
        let Some(cached) = self.tree.nodes.cached(node) else { return };
        if std::mem::take(&mut cached.pages) == Pages::None {
            return;
        }
        cached.move_skew();
        if let Some(folder) = &mut cached.folder {
            folder.hidden.clear();
            folder.names.retain(|_, known| *known != Known::Listed);
        }
        self.cache.hints.add(CacheHint::Node(node));
    }

    /// Notes that the guest has read or written part of a file, and so has that in its cache.
    pub(in crate::server) fn note_pages(&mut self, node: NodeId, metadata: &Metadata) {
        let Some(cached) = self.tree.nodes.cached(node) else { return };
        let pages = match is_racy(metadata) {
            _ if cached.has_host_writer => Pages::Suspect,
            true if cached.is_own_change => Pages::Racy,
            true => Pages::Suspect,
            false => Pages::Dated,
        };
        cached.pages = cached.pages.max(pages);
        if pages != Pages::Dated || self.is_own_writer(node) {
            self.cache.unsure.insert(node);
        }
    }

    /// Whether it is sure that nobody has the file open for writing, and so could change it through a mapping.
    pub(in crate::server) fn has_no_writer(&mut self, node: NodeId, metadata: &Metadata) -> bool {
        if self.is_own_writer(node) {
            // The question can be asked once the server has closed the file.
            self.cache.unsure.insert(node);
            return false;
        }
        let answer = self.has_host_writer(node);
        let Some(cached) = self.tree.nodes.cached(node) else { return false };
        cached.has_host_writer =
            answer.unwrap_or_else(|| !cached.is_own_change && is_changed_within(metadata, WRITEBACK_INTERVAL));
        if cached.has_host_writer && cached.pages != Pages::None {
            cached.pages = cached.pages.max(Pages::Suspect);
            self.cache.unsure.insert(node);
        }
        if answer != Some(false) && cached.is_lasting {
            self.cache.hints.add(CacheHint::Node(node));
        }
        answer == Some(false)
    }

    /// Drops the pages that someone on the host may have written to. The server's own writers must be closed.
    pub(super) fn drop_suspect_pages(&mut self) {
        for node in self.cache.unsure.clone() {
            if let Some(metadata) = self.pinned_metadata(node) {
                self.has_no_writer(node, &metadata);
            }
            if self.tree.nodes.cached(node).is_some_and(|cached| cached.pages >= Pages::Suspect) {
                self.cache.hints.add(CacheHint::Node(node));
            }
        }
        self.cache.unsure.clear();
    }

    /// Whoever gets a lock must read what was written under it, however short a time ago.
    pub(in crate::server) fn refresh_for_lock(&mut self, node: NodeId, metadata: &Metadata) {
        let has_changed = self.observe(node, metadata);
        if has_changed || self.tree.nodes.cached(node).is_some_and(|cached| cached.pages >= Pages::Racy) {
            self.cache.hints.add(CacheHint::Node(node));
        }
    }

    /// The reply when init acts on a hint. It has expired already, so no program ever sees it.
    pub(in crate::server) fn refresh(&mut self, node: NodeId) -> rustix::io::Result<AttrOut> {
        self.cache.hints.confirm(node);
        let mut attr = match self.find(node) {
            Ok(found) => {
                self.observe(node, &found.metadata);
                if found.kind().is_file() {
                    self.tree.nodes.get_mut(node)?.cached.pages = Pages::None;
                }
                self.describe(node, &found.metadata, found.path.as_deref())?.attr
            }
            Err(_) if self.tree.nodes.get(node)?.open.has_lost_lock => self.last_known(node),
            // Its pages are all that is left of it.
            Err(error) => return Err(error),
        };
        let node = self.tree.nodes.get_mut(node)?;
        node.cached.is_lasting = false;
        if node.identity.kind().is_file() {
            node.cached.move_skew();
            attr.add_to_modified(node.cached.skew);
        }
        Ok(AttrOut::new(attr, Duration::ZERO))
    }
}
