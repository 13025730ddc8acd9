//! Watches the folders and the files that the guest has cached, for as long as it knows them.

use super::Inbox;
use super::state::{Attributes, CachedFolder};
use crate::server::Server;
use crate::server::nodes::NodeId;
use crate::server::tree::Resolved;
use sbx_host::fs::{FileEvents, LinkWatchId, Metadata, WatchId};
use std::collections::HashMap;
use std::fs::File;
use std::hash::Hash;
use std::sync::Arc;

/// Returns whether that was the last node with this watch.
fn leave<K: Hash + Eq>(watched: &mut HashMap<K, Vec<NodeId>>, watch: K, node: NodeId) -> bool {
    let Some(nodes) = watched.get_mut(&watch) else { return false };
    nodes.retain(|other| *other != node);
    nodes.is_empty() && watched.remove(&watch).is_some()
}

impl Server {
    /// Lets the guest keep for long what these events cover.
    pub fn watch_with(&mut self, events: Arc<dyn FileEvents>) {
        // Without that, the log is still read at each tick.
        if let Err(error) = self.overlay.recorder.event_log.watch(&*events) {
            tracing::warn!(%error, "cannot watch the record of changes");
        }
        self.cache.inbox = Some(Inbox::new(events).into());
    }

    /// With the events that a file server on this host would have.
    #[cfg(any(test, feature = "fuzz"))]
    pub(in crate::server) fn watching(#[allow(unused_mut)] mut self) -> Self {
        #[cfg(target_os = "linux")]
        if let Some(queues) = sbx_host::fs::EventQueues::open() {
            self.watch_with(Arc::new(queues));
        }
        self
    }

    /// To be called before anything in `folder` is looked at for the guest, so that no later change goes unseen.
    pub(in crate::server) fn watch_folder(&mut self, node: NodeId, folder: &Resolved) {
        let Some(cached) = self.tree.nodes.cached(node).filter(|it| it.folder.is_none() && folder.kind().is_dir())
        else {
            return;
        };
        let is_local = sbx_host::fs::is_local(folder.file.file_system());
        let inbox = self
            .cache
            .inbox
            .as_ref()
            .filter(|inbox| is_local && self.cache.watched.len() < inbox.source.folder_limit());
        let watch = inbox.and_then(|inbox| inbox.source.watch_folder(&folder.file).ok());
        if let Some(watch) = watch {
            self.cache.watched.entry(watch).or_default().push(node);
        }
        cached.folder = Some(Box::new(CachedFolder { is_local, watch, ..CachedFolder::default() }));
        // The caller's metadata is from before the watch.
        self.cache.changes.push_back((node, Box::default(), sbx_host::fs::Change::default()));
    }

    /// The watch of a folder.
    pub(in crate::server) fn watch_of(&self, node: NodeId) -> Option<WatchId> {
        self.tree.nodes.get(node).ok()?.cached.watch()
    }

    /// Whether an edit of this file raises an event. It does not if it is made under another name.
    pub(super) fn is_watched(&self, node: NodeId, metadata: &Metadata) -> bool {
        let parent = self.tree.nodes.parent(node).filter(|parent| parent.identity.device == metadata.device);
        metadata.links == 1 && parent.is_some_and(|parent| parent.cached.watch().is_some())
    }

    /// Watches a pinned file for a second name. Returns whether one that it got after `metadata` would be noticed.
    pub(super) fn watch_links(&mut self, id: NodeId, metadata: &Metadata) -> bool {
        let Ok(node) = self.tree.nodes.get_mut(id) else { return false };
        if node.cached.link_watch.is_some() {
            return true;
        }
        let inbox = self.cache.inbox.as_ref().filter(|it| self.cache.watched_files.len() < it.source.link_limit());
        let Some((inbox, file)) = inbox.zip(node.open.reader()) else { return false };
        let Ok(watch) = inbox.source.watch_links(file) else { return false };
        node.cached.link_watch = Some(watch);
        self.cache.watched_files.entry(watch).or_default().push(id);
        Metadata::of(file).is_ok_and(|now| Attributes::of(&now) == Attributes::of(metadata))
    }

    pub(super) fn end_watch(&mut self, node: NodeId, watch: Option<WatchId>) {
        if let Some((watch, inbox)) = watch.zip(self.cache.inbox.as_ref())
            && leave(&mut self.cache.watched, watch, node)
        {
            inbox.source.unwatch(watch);
        }
    }

    pub(in crate::server) fn end_link_watch(&mut self, node: NodeId, watch: Option<LinkWatchId>, pin: Option<&File>) {
        let Some(watch) = watch.filter(|watch| leave(&mut self.cache.watched_files, *watch, node)) else { return };
        match self.cache.inbox.as_ref().zip(pin) {
            Some((inbox, pin)) => inbox.source.unwatch_links(pin),
            // It cannot be removed without a descriptor, so it still counts towards the limit.
            None => _ = self.cache.watched_files.insert(watch, Vec::new()),
        }
    }

    /// Ends the watches of what the guest has forgotten.
    pub(in crate::server) fn end_watches(&mut self) {
        for (id, node) in std::mem::take(&mut self.tree.nodes.forgotten) {
            self.end_watch(id, node.cached.watch());
            self.end_link_watch(id, node.cached.link_watch, node.open.reader());
        }
    }
}
