//! Decides for how long the guest may keep what it is told, and notes what that was.

use super::state::{CachedFolder, Known, Pages, is_racy};
use crate::changes::Owner;
use crate::fuse::{AttrOut, Name};
use crate::guard::git_file::{GitFile, classify};
use crate::server::Server;
use crate::server::locks::databases;
use crate::server::nodes::NodeId;
use crate::server::tree::Resolved;
use crate::spelling::is_plain;
use rustix::fs::FileType;
use rustix::io::Result;
use sbx_host::fs::Metadata;
use sbx_protocol::shares::CacheHint;
use std::path::Path;
use std::time::Duration;

pub const LONG: Duration = Duration::from_secs(24 * 60 * 60);
/// It leaves time for a hint, within the second in which a host edit must show.
pub(super) const SHORT: Duration = Duration::from_millis(700);
/// The guest asks again at each use, much as with none, but keeps the file's pages meanwhile.
pub(super) const ONE_TICK: Duration = Duration::from_nanos(1);
/// The guest never says when it forgets that a name is free, so it may keep only this many.
const MAX_ABSENT: usize = 100_000;

impl Server {
    pub(super) fn cached_folder(&mut self, node: NodeId) -> Option<&mut CachedFolder> {
        self.tree.nodes.cached(node)?.folder.as_deref_mut()
    }

    /// Of a name that leads to a file of this kind, or to none.
    pub(super) fn name_lifetime(&self, folder: NodeId, path: &Path, kind: Option<FileType>) -> Duration {
        let name = path.file_name().unwrap_or_default().as_encoded_bytes();
        if kind != Some(FileType::Directory) {
            // Whoever has just taken their lock must read them as they are, or would undo what the host did.
            match classify(&self.overlay.recorder.rules, path) {
                Some((_, GitFile::Ref | GitFile::PackedRefs | GitFile::Reftable)) => return Duration::ZERO,
                Some((_, GitFile::Index)) => return ONE_TICK,
                _ if databases::is_sidecar(name) => return Duration::ZERO,
                _ => {}
            }
        }
        let Ok(parent) = self.tree.nodes.get(folder) else { return SHORT };
        match (parent.cached.watch(), kind) {
            // The server hears of no open, so a lookup is its only chance to notice that the file was replaced.
            (None, Some(FileType::RegularFile)) => ONE_TICK,
            (None, _) => SHORT,
            // What is shown there also depends on git's state.
            _ if self.overlay.entry_at(path).is_some() => SHORT,
            (Some(_), Some(_)) => LONG,
            // The event for a file that takes this name might have it in another form.
            (Some(_), None) if parent.ignores_case != Some(false) || !is_plain(name) => SHORT,
            (Some(_), None) => LONG,
        }
    }

    /// Notes that the guest is told where `name` leads, and returns for how long it may trust that.
    pub(in crate::server) fn tell_name(
        &mut self,
        parent: NodeId,
        path: &Path,
        name: Name<'_>,
        node: NodeId,
    ) -> Duration {
        let kind = self.tree.nodes.get(node).ok().map(|node| node.identity.kind());
        let lifetime = self.name_lifetime(parent, path, kind);
        if let Some(cached) = self.tree.nodes.cached(node) {
            cached.is_uncacheable = databases::is_sidecar(name.bytes());
        }
        let known = Known::Node { node, is_lasting: lifetime == LONG };
        self.note_name(parent, name, known);
        self.note_recent_name(parent, name, Some(known).filter(|_| lifetime == SHORT));
        lifetime
    }

    /// The same for a name that leads to nothing, though the host may have a file there.
    pub(in crate::server) fn tell_absence(
        &mut self,
        parent: NodeId,
        path: &Path,
        name: Name<'_>,
        is_hidden: bool,
    ) -> Duration {
        let lifetime = self.name_lifetime(parent, path, None);
        self.note_recent_name(parent, name, Some(Known::Absent).filter(|_| lifetime == SHORT));
        let Some(folder) = self.cached_folder(parent) else { return lifetime };
        let is_news = is_hidden && !folder.hidden.contains(name.bytes());
        let is_known = folder.watch.is_none() || folder.names.contains_key(name.bytes());
        if !is_known && self.cache.absent >= MAX_ABSENT {
            return Duration::ZERO;
        }
        self.cache.absent += usize::from(!is_known);
        self.note_name(parent, name, Known::Absent);
        if is_news && self.overlay.entry_at(path).is_none() {
            self.drop_listing(parent);
        }
        if is_hidden { lifetime.min(SHORT) } else { lifetime }
    }

    /// Takes off the names that have been used since, or whose folders are forgotten.
    pub(super) fn recount_absent(&mut self) {
        if self.cache.absent >= MAX_ABSENT {
            let folders = self.cache.watched.values().flatten().filter_map(|node| self.tree.nodes.get(*node).ok());
            self.cache.absent = folders.filter_map(|node| Some(node.cached.folder.as_ref()?.absent)).sum();
        }
    }

    /// The guest may learn of a change by asking, before its event is handled. Its listing is then stale all the same.
    fn note_name(&mut self, parent: NodeId, name: Name<'_>, known: Known) {
        let Some(folder) = self.cached_folder(parent).filter(|folder| folder.watch.is_some()) else { return };
        let was_there = folder.set(name.bytes(), Some(known)).is_some_and(|old| old != Known::Absent);
        if was_there != (known != Known::Absent) && folder.is_listed_whole {
            self.drop_listing(parent);
        }
    }

    /// The guest's kernel moves a name with the lifetime that it had, which may be too long for the new place.
    pub(in crate::server) fn note_renamed(&mut self, parent: NodeId, name: Name<'_>, node: NodeId, was: Option<Known>) {
        let is_lasting = matches!(was, Some(Known::Node { is_lasting: true, .. }));
        self.note_name(parent, name, Known::Node { node, is_lasting });
        let Ok(Resolved { metadata, path: Some(path), .. }) = self.find(node) else { return };
        self.note_own_change(node, &metadata);
        self.note_recent_name(parent, name, (!metadata.kind().is_file()).then_some(Known::Node { node, is_lasting }));
        if is_lasting && self.name_lifetime(parent, &path, Some(metadata.kind())) != LONG {
            self.cache.hints.add(CacheHint::Name(parent, name.bytes().into()));
            self.cache.hints.add(CacheHint::Node(node));
            self.ring();
        }
    }

    /// Notes that the guest is being given the listing of a folder.
    pub(in crate::server) fn tell_listing(&mut self, node: NodeId, metadata: &Metadata) {
        self.observe(node, metadata);
        if let Some(folder) = self.cached_folder(node) {
            folder.is_listed_whole = false;
            folder.was_ever_listed = true;
        }
        if let Some(cached) = self.tree.nodes.cached(node) {
            cached.pages = cached.pages.max(if is_racy(metadata) { Pages::Racy } else { Pages::Dated });
        }
    }

    pub(in crate::server) fn note_end_of_listing(&mut self, node: NodeId) {
        self.cached_folder(node).into_iter().for_each(|folder| folder.is_listed_whole = true);
    }

    /// Notes that the listing leaves out a file that the host has.
    pub(in crate::server) fn note_hidden(&mut self, node: NodeId, name: Name<'_>) {
        let Some(cached) = self.tree.nodes.cached(node) else { return };
        if cached.folder.as_mut().is_some_and(|folder| folder.hidden.insert(name.bytes().into())) && cached.is_lasting {
            self.cache.hints.add(CacheHint::Node(node));
        }
    }

    /// Has init list a folder whose files are looked up one by one, as `git status` does, once that is a fair part
    /// of them. A program that is in the middle of listing it would go on in init's listing, and meet its own new files.
    pub(in crate::server) fn note_lookup(&mut self, node: NodeId, metadata: &Metadata) {
        let Some(folder) = self.cached_folder(node).filter(|it| it.watch.is_some() && !it.was_ever_listed) else {
            return;
        };
        folder.lookups += 1;
        if folder.lookups == (metadata.size / 1024).max(4) {
            self.cache.hints.add(CacheHint::Prefetch(node));
            self.ring();
        }
    }

    /// A node's attributes, for the guest to keep. It has no `path` if it was deleted or moved away.
    pub(in crate::server) fn describe(
        &mut self,
        node: NodeId,
        metadata: &Metadata,
        path: Option<&Path>,
    ) -> Result<AttrOut> {
        self.observe(node, metadata);
        self.note_recent_attributes(node);
        let is_followed = match metadata.kind() {
            FileType::Directory => self.review_listing(node, path),
            FileType::RegularFile => {
                self.has_no_writer(node, metadata)
                    && !is_racy(metadata)
                    && self.is_watched(node, metadata)
                    && self.watch_links(node, metadata)
            }
            _ => self.is_watched(node, metadata),
        };
        let is_lasting = is_followed && path.is_some_and(|path| self.overlay.entry_at(path).is_none());
        let owner = path.map_or(Owner::AGENT, |path| self.overlay.recorder.owner_of(path));
        let mut attr = self.tree.attributes(metadata);
        Owner { uid: attr.uid, gid: attr.gid } = owner;
        let cached = &mut self.tree.nodes.get_mut(node)?.cached;
        cached.owner = Some(owner);
        cached.is_lasting |= is_lasting;
        // The hint would come too late for the program that is asking.
        let is_stale = cached.pages == Pages::Stale;
        if metadata.kind().is_dir() || is_stale {
            attr.add_to_modified(cached.skew);
        }
        let lifetime = match is_lasting {
            _ if cached.is_uncacheable || is_stale => Duration::ZERO,
            true => LONG,
            false => SHORT,
        };
        Ok(AttrOut::new(attr, lifetime))
    }

    /// Drops a listing that has gone stale with no event. Returns whether that cannot happen to it.
    fn review_listing(&mut self, node: NodeId, path: Option<&Path>) -> bool {
        let Some(cached) = self.tree.nodes.get(node).ok().map(|node| &node.cached) else { return false };
        let Some((folder, path)) = cached.folder.as_ref().zip(path) else { return false };
        let is_still_hidden = |name: &[u8]| {
            let Ok(path) = Name::new(name).map(|name| name.within(path)) else { return true };
            matches!(self.overlay.recorder.folders.metadata(&path), Ok(Some(host)) if !self.overlay.shows(&path, &host))
        };
        let is_followed = folder.watch.is_some() && folder.hidden.is_empty();
        let is_racy = folder.watch.is_none() && cached.pages == Pages::Racy;
        if is_racy || !folder.hidden.iter().all(|name| is_still_hidden(name)) {
            self.drop_listing(node);
        }
        is_followed
    }
}
