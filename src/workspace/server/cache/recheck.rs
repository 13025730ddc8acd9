//! Looks again at what the host's events, the record of changes or the rules say may have changed.

use super::lifetimes::LONG;
use super::state::{Known, Pages};
use crate::fuse::Name;
use crate::identity::Identity;
use crate::overlay::GuestFile;
use crate::server::Server;
use crate::server::nodes::{Node, NodeId};
use sbx_host::fs::{Change, Metadata};
use sbx_protocol::shares::CacheHint;
use std::path::Path;
use std::time::{Duration, Instant};

/// With more edits than this to look at, the guest is told to stand by before they are.
const BURST: usize = 2000;
/// At each tick, files that raise no events are checked for this long, so many at a time. One takes about a microsecond.
const SWEEP_TIME: Duration = Duration::from_micros(1500);
const SWEEP_STEP: usize = 100;
const ANY_CHANGE: Change = Change {
    is_new: false,
    is_edit: true,
    is_folder: false,
    is_opened: true,
    write_closes: 0,
    removals: 0,
    has_ended: false,
};

impl Server {
    /// Turns all that has happened on the host into hints, or as much as it can by `deadline`. Returns whether it is
    /// done.
    pub(crate) fn follow_host(&mut self, deadline: Option<Instant>) -> bool {
        self.queue_events();
        self.queue_recorded();
        while deadline.is_none_or(|deadline| Instant::now() < deadline) {
            if let Some((folder, name, change)) = self.cache.changes.pop_front() {
                self.recheck(folder, &name, change);
            } else if let Some(node) = self.cache.relinked.pop_first() {
                self.recheck_opened(node);
            } else if let Some(folder) = self.cache.unchecked.pop_first() {
                self.recheck_all_in(folder);
            } else {
                self.cache.hints.note_followed();
                return true;
            }
        }
        false
    }

    /// Finds what no event tells of.
    pub(in crate::server) fn review_cache(&mut self) {
        self.drop_suspect_pages();
        if self.cache.inbox.as_ref().is_some_and(|inbox| inbox.source.have_mounts_changed()) {
            self.queue_subfolders();
        }
        self.sweep();
        self.recount_absent();
        self.cache.recent.expire_if_many();
        let nodes = &self.tree.nodes;
        self.cache.hints.repeat(|node| nodes.get(node).is_ok());
    }

    /// The guest soon asks again about a file that raises no events, but not for a program that has mapped it.
    fn sweep(&mut self) {
        let is_due =
            |node: &Node| !node.cached.is_lasting && node.cached.pages != Pages::None && node.open.reader().is_some();
        let start = Instant::now();
        loop {
            let next = self.tree.nodes.after(self.cache.swept).take(SWEEP_STEP);
            let nodes = Vec::from_iter(next.map(|(id, node)| (id, is_due(node))));
            self.cache.swept = nodes.get(SWEEP_STEP - 1).map_or(0, |(id, _)| *id);
            for (node, _) in nodes.into_iter().filter(|(_, is_due)| *is_due) {
                if let Some(metadata) = self.current_metadata(node) {
                    self.observe(node, &metadata);
                }
            }
            if self.cache.swept == 0 || start.elapsed() > SWEEP_TIME {
                return;
            }
        }
    }

    pub(super) fn current_metadata(&self, node: NodeId) -> Option<Metadata> {
        self.pinned_metadata(node).or_else(|| Some(self.find(node).ok()?.metadata))
    }

    fn queue_events(&mut self) {
        let Some(events) = self.cache.inbox.as_ref().map(|inbox| inbox.take()) else { return };
        let mut edited = Vec::new();
        let mut edits = events.relinked.len();
        let own_removals = std::mem::take(&mut self.cache.own_removals);
        for ((watch, name), change) in events.by_entry {
            for folder in self.cache.watched.get(&watch).cloned().unwrap_or_default() {
                if change.has_ended {
                    self.watch_again(folder);
                }
                if change.is_edit {
                    edits += 1;
                    edited.push(folder);
                }
                let entry = (folder, name.clone());
                if change.removals > own_removals.get(&entry).copied().unwrap_or(0) {
                    self.cache.hints.note_freed(entry.clone());
                }
                self.cache.changes.push_back((folder, entry.1, change));
            }
        }
        let relinked = events.relinked.iter().filter_map(|watch| self.cache.watched_files.get(watch));
        self.cache.relinked.extend(relinked.flatten());
        edited.sort_unstable();
        edited.dedup();
        self.cache.changes.extend(edited.into_iter().map(|folder| (folder, Box::default(), Change::default())));
        if events.has_overflowed {
            tracing::debug!("the host's events have overflowed, so all that the guest has cached is checked");
            self.queue_everything();
        }
        if events.has_overflowed || (edits > 0 && self.cache.changes.len() + self.cache.relinked.len() > BURST) {
            self.ring();
        }
    }

    fn queue_everything(&mut self) {
        self.cache.unchecked.extend(self.cache.watched.values().flatten());
    }

    fn queue_subfolders(&mut self) {
        for (_, node) in self.tree.nodes.after(0).filter(|(_, node)| node.identity.kind().is_dir()) {
            self.cache.changes.extend(node.places().map(|(folder, name)| (folder, name.into(), ANY_CHANGE)));
        }
    }

    /// Holds, masks and owners change with the record of changes, whoever writes to that.
    fn queue_recorded(&mut self) {
        let Some(recorded) = self.overlay.recorder.event_log.view_changes.as_mut().map(std::mem::take) else { return };
        if recorded.has_new_rules {
            self.queue_everything();
            let unwatched = self.tree.nodes.after(0).filter(|(_, node)| node.cached.watch().is_none());
            let listed = unwatched.filter(|(_, node)| node.cached.folder.is_some());
            Vec::from_iter(listed.map(|(id, _)| id)).into_iter().for_each(|folder| self.drop_listing(folder));
        }
        for path in recorded.paths {
            let Some((parent, name)) = path.parent().zip(path.file_name()) else { continue };
            for folder in self.nodes_at(parent) {
                self.cache.changes.push_back((folder, name.as_encoded_bytes().into(), ANY_CHANGE));
            }
        }
        for path in recorded.owners {
            let mut pending = self.nodes_at(&path);
            while let Some(node) = pending.pop() {
                let Some(folder) = self.tree.nodes.cached(node).and_then(|cached| cached.folder.as_ref()) else {
                    continue;
                };
                if self.cache.unchecked.insert(node) {
                    pending.extend(folder.names.values().filter_map(|known| match known {
                        Known::Node { node, .. } => Some(*node),
                        _ => None,
                    }));
                }
            }
        }
    }

    fn nodes_at(&self, path: &Path) -> Vec<NodeId> {
        let Ok(Some(metadata)) = self.overlay.recorder.folders.metadata(path) else { return Vec::new() };
        self.nodes_of(&metadata)
    }

    fn nodes_of(&self, metadata: &Metadata) -> Vec<NodeId> {
        self.tree.shares().filter_map(|share| self.tree.nodes.with_identity(share, Identity::of(metadata))).collect()
    }

    /// For a folder whose watch has ended, or that now stands for another.
    pub(in crate::server) fn watch_again(&mut self, node: NodeId) {
        self.drop_listing(node);
        let Some(old) = self.tree.nodes.cached(node).and_then(|cached| cached.folder.take()) else { return };
        self.end_watch(node, old.watch);
        self.cache.hints.add(CacheHint::Node(node));
        // Each is looked up anew, and the first lookup begins the new watch.
        for (name, known) in old.names {
            self.drop_name(node, &name, known);
            if let Known::Node { node, .. } = known {
                self.cache.hints.add(CacheHint::Node(node));
            }
        }
    }

    fn recheck_all_in(&mut self, node: NodeId) {
        let Some(folder) = self.cached_folder(node) else { return };
        for name in Vec::from_iter(folder.names.keys().cloned()) {
            self.recheck(node, &name, ANY_CHANGE);
        }
        self.recheck(node, &[], ANY_CHANGE);
        if self.tree.nodes.cached(node).is_some_and(|cached| cached.pages == Pages::Racy) {
            self.drop_listing(node);
        }
    }

    /// An empty `name` stands for the folder itself.
    fn recheck(&mut self, folder: NodeId, name: &[u8], change: Change) {
        let Ok(name) = Name::new(name) else {
            if let Ok(found) = self.find(folder) {
                self.recheck_node(folder, &found.metadata, found.path.as_deref(), change);
            }
            return;
        };
        let Some(cached) = self.cached_folder(folder) else { return };
        let known = cached.names.get(name.bytes()).copied();
        if cached.watch.is_none() {
            return self.drop_listing(folder);
        }
        if !change.is_edit {
            if let Some(Known::Node { node, .. }) = known {
                self.recheck_opened(node);
            }
            return;
        }
        // The host has moved the folder, and may move it to where the guest finds it again.
        let Some(path) = self.find(folder).ok().and_then(|found| found.join(name).ok()) else {
            return self.note_stale_name(folder, name, known);
        };
        match known {
            Some(Known::Node { node, is_lasting }) => {
                let seen = self.overlay.see(&path).ok().flatten();
                self.follow_effects();
                let identity = self.tree.nodes.get(node).ok().map(|node| node.identity);
                match seen.filter(|seen| Some(Identity::of(&seen.metadata)) == identity) {
                    Some(GuestFile { metadata, .. }) => {
                        if is_lasting && self.name_lifetime(folder, &path, Some(metadata.kind())) != LONG {
                            self.cache.hints.add(CacheHint::Name(folder, name.bytes().into()));
                            self.cache.hints.add(CacheHint::Node(node));
                        }
                        self.recheck_node(node, &metadata, Some(&path), change);
                    }
                    None => self.note_stale_name(folder, name, known),
                }
            }
            _ => self.recheck_unopened(folder, name, &path, change),
        }
    }

    /// Of a name for which the guest has no node.
    fn recheck_unopened(&mut self, folder: NodeId, name: Name<'_>, path: &Path, change: Change) {
        let Some(cached) = self.tree.nodes.cached(folder) else { return };
        let known = cached.folder.as_ref().and_then(|folder| folder.names.get(name.bytes())).copied();
        let is_cached = known.is_some() || cached.pages != Pages::None;
        if !is_cached && !change.is_new {
            return;
        }
        let host = self.overlay.recorder.folders.metadata(path).ok().flatten();
        if let Some(host) = host.filter(|host| host.kind().is_file() && host.links > 1) {
            self.nodes_of(&host).into_iter().for_each(|node| _ = self.observe(node, &host));
        }
        if !is_cached {
            return;
        }
        let is_own = self.overlay.entry_at(path).is_some_and(|entry| entry.object.is_some());
        let is_there = is_own || host.is_some_and(|host| self.overlay.shows(path, &host));
        if is_there != (known == Some(Known::Listed)) {
            self.note_stale_name(folder, name, known);
        } else if !is_there && host.is_some() && self.overlay.entry_at(path).is_none() {
            self.note_hidden(folder, name);
            // From now on a commit could show it.
            if let Some(known) = known {
                self.drop_name(folder, name.bytes(), known);
            }
        }
    }

    fn note_stale_name(&mut self, folder: NodeId, name: Name<'_>, known: Option<Known>) {
        if let Some(known) = known {
            self.drop_name(folder, name.bytes(), known);
        }
        self.drop_listing(folder);
    }

    fn drop_name(&mut self, folder: NodeId, name: &[u8], known: Known) {
        if let Some(cached) = self.cached_folder(folder) {
            cached.set(name, None);
        }
        let hint = CacheHint::Name(folder, name.into());
        match known {
            Known::Listed => {}
            Known::Absent => self.cache.hints.add(hint),
            Known::Node { node: id, .. } => match self.tree.nodes.get_mut(id) {
                Ok(node) if node.identity.kind().is_file() && node.places().count() == 1 => {
                    // A mask may be the reason.
                    node.open.must_check = true;
                    self.cache.hints.add_through_node(id, hint);
                }
                _ => self.cache.hints.add(hint),
            },
        }
    }

    fn recheck_opened(&mut self, node: NodeId) {
        let is_cached = |node: &Node| node.cached.is_lasting || node.cached.pages != Pages::None;
        if !self.tree.nodes.get(node).is_ok_and(|node| node.identity.kind().is_file() && is_cached(node)) {
            return;
        }
        match self.current_metadata(node) {
            Some(metadata) => {
                self.observe(node, &metadata);
                self.has_no_writer(node, &metadata);
            }
            None => self.cache.hints.add(CacheHint::Node(node)),
        }
    }

    fn recheck_node(&mut self, node: NodeId, metadata: &Metadata, path: Option<&Path>, change: Change) {
        let mut is_stale = self.observe(node, metadata);
        let owner = path.map(|path| self.overlay.recorder.owner_of(path));
        let Some(cached) = self.tree.nodes.cached(node) else { return };
        is_stale |= owner.zip(cached.owner).is_some_and(|(now, told)| now != told);
        if change.write_closes > 0 {
            // Someone who wrote in the same tick as the guest leaves no other trace.
            is_stale |= change.write_closes > std::mem::take(&mut cached.own_closes) && cached.pages >= Pages::Racy;
        }
        if is_stale {
            self.cache.hints.add(CacheHint::Node(node));
        }
        if change.is_opened {
            self.recheck_opened(node);
        }
    }
}
