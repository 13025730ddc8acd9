//! Makes, links, removes and renames the entries of folders. Each starts from [`Server::writable`].

use super::Server;
use super::cache::Known;
use super::nodes::NodeId;
use super::tree::Resolved;
use crate::fuse::{EntryOut, Name};
use crate::guard::worktrees::Action;
use crate::identity::Identity;
use crate::overlay::{New, Overlay};
use rustix::io::{Errno, Result};
use sbx_host::fs::RenameMode;
use sbx_protocol::shares::CacheHint;
use std::fs::File;
use std::path::PathBuf;

/// A name that may be taken away, and what the guest sees under it.
struct Place {
    share: usize,
    path: PathBuf,
    occupant: Option<Identity>,
    node: Option<NodeId>,
    is_watched: bool,
}

impl Server {
    fn place(&mut self, folder: NodeId, name: Name<'_>) -> Result<Place> {
        let found = self.writable(folder)?;
        let path = found.join(name)?;
        if found.file.metadata_at(name.bytes()).is_ok_and(|host| self.tree.pinned.contains(&Identity::of(&host))) {
            return Err(Errno::BUSY);
        }
        self.watch_folder(folder, &found);
        let seen = self.overlay.see(&path)?;
        self.follow_effects();
        let occupant = seen.map(|seen| Identity::of(&seen.metadata));
        let node = occupant.and_then(|identity| self.tree.nodes.with_identity(found.share, identity));
        if let Some((node, seen)) = node.zip(seen) {
            self.observe(node, &seen.metadata);
            // The guest may have it open. If it cannot be read, it is pinned all the same.
            let _ = self.pin(node);
        }
        Ok(Place { share: found.share, occupant, node, is_watched: self.watch_of(folder).is_some(), path })
    }

    /// A program mostly closes a file just before it gives it its name, and init may not have said so yet. If it writes
    /// more, that is admitted anew.
    fn finish_before_naming(&mut self, node: NodeId) {
        if let Ok(found) = self.tree.nodes.get_mut(node) {
            found.open.is_writing = false;
        }
        if self.tree.nodes.get(node).is_ok_and(|node| node.identity.kind().is_file()) {
            self.finish(node);
        }
    }

    /// Notes that the guest's own request has taken a name from the file that had it.
    fn note_unnamed(&mut self, place: &Place, folder: NodeId, name: Name<'_>) -> Option<Known> {
        self.note_own_entries(folder);
        self.note_recent_name(folder, name, None);
        let known = self.tree.nodes.cached(folder)?.folder.as_mut().and_then(|cached| cached.set(name.bytes(), None));
        if let Some(identity) = place.occupant {
            self.note_own_removal(folder, name);
            self.tree.nodes.removed(place.share, identity, folder, name);
        }
        known
    }

    /// Does what may delete a file that the guest has open for writing.
    fn keeping_writable<T>(&mut self, node: Option<NodeId>, delete: impl FnOnce(&mut Overlay) -> T) -> T {
        node.into_iter().for_each(|node| self.pin_writable(node));
        let outcome = delete(&mut self.overlay);
        node.into_iter().for_each(|node| self.unpin_writable(node));
        outcome
    }

    fn note_deleted(&mut self, place: &Place) {
        let Some(node) = place.node else { return };
        if let Some(metadata) = self.pinned_metadata(node) {
            self.note_own_change(node, &metadata);
        }
        if let Ok(node) = self.tree.nodes.get_mut(node) {
            node.open.is_deleted = true;
        }
    }

    /// Notes that the guest's own request has moved a file here. What it knew of the old name it now holds of this.
    fn note_moved(&mut self, moved: &Place, folder: NodeId, name: Name<'_>, known: Option<Known>) {
        // The host has just replaced it, and the guest takes the former file to have moved.
        let believed = if let Some(Known::Node { node, .. }) = known { Some(node) } else { None };
        if moved.is_watched && (believed.is_none() || believed != moved.node) {
            self.cache.hints.add(CacheHint::Name(folder, name.bytes().into()));
            self.ring();
        }
        let Some((identity, node)) = moved.occupant.zip(moved.node) else { return };
        self.tree.nodes.placed(moved.share, identity, folder, name);
        self.note_renamed(folder, name, node, known);
    }

    pub(super) fn make(&mut self, folder: NodeId, name: Name<'_>, new: New<'_>) -> Result<EntryOut> {
        let name = self.real_name(folder, name)?;
        let found = self.writable(folder)?;
        let name = Name::new(&name)?;
        let action = if matches!(new, New::Folder(_)) { Action::MakeFolder } else { Action::Alter };
        let path = found.join(name)?;
        self.protect_worktrees(&path, action)?;
        self.watch_folder(folder, &found);
        let file = self.overlay.make(&path, new)?;
        log_lost_owner(self.overlay.recorder.note_maker(&path, self.caller));
        self.follow_effects();
        self.enter_made(&found, folder, name, file)
    }

    fn enter_made(&mut self, found: &Resolved, folder: NodeId, name: Name<'_>, file: Option<File>) -> Result<EntryOut> {
        self.note_own_entries(folder);
        let host = found.file.metadata_at(name.bytes()).ok();
        if host.is_some() {
            self.learn_letter_case(folder, found, name)?;
        }
        Some(self.enter(found, folder, name, host, file)?).filter(|entry| entry.node != 0).ok_or(Errno::NOENT)
    }

    /// The new name could be written through, so the old one must be writable too.
    pub(super) fn link(&mut self, source: NodeId, folder: NodeId, name: Name<'_>) -> Result<EntryOut> {
        let name = self.real_name(folder, name)?;
        self.check_free(folder, Name::new(&name)?)?;
        self.finish_before_naming(source);
        let source = self.writable(source)?;
        let found = self.writable(folder)?;
        let name = Name::new(&name)?;
        if source.share != found.share {
            return Err(Errno::XDEV);
        }
        self.protect_worktrees(source.path().map_err(|_| Errno::NOENT)?, Action::Alter)?;
        self.protect_worktrees(&found.join(name)?, Action::Alter)?;
        self.overlay.link(source.path().map_err(|_| Errno::NOENT)?, &found.join(name)?)?;
        self.follow_effects();
        self.watch_folder(folder, &found);
        self.enter_made(&found, folder, name, None)
    }

    pub(super) fn remove(&mut self, folder: NodeId, name: Name<'_>, is_folder: bool) -> Result<()> {
        let place = self.place(folder, name)?;
        self.protect_worktrees(&place.path, Action::Remove)?;
        if is_folder {
            self.unpin_deleted();
        }
        self.keeping_writable(place.node, |overlay| overlay.remove(&place.path, is_folder))?;
        log_lost_owner(self.overlay.recorder.take_owners(&place.path).map(drop));
        self.note_unnamed(&place, folder, name);
        self.note_deleted(&place);
        Ok(())
    }

    pub(super) fn rename(
        &mut self,
        (old_folder, old_name): (NodeId, Name<'_>),
        (new_folder, new_name): (NodeId, Name<'_>),
        mode: RenameMode,
    ) -> Result<()> {
        let mut old = self.place(old_folder, old_name)?;
        let is_unfinished = self.overlay.recorder.is_busy(&old.path) || self.overlay.entry_at(&old.path).is_some();
        if let Some(node) = old.node.filter(|_| is_unfinished) {
            self.finish_before_naming(node);
            old = self.place(old_folder, old_name)?;
        }
        let new = self.place(new_folder, new_name)?;
        let share = old.share;
        if new.share != share {
            return Err(Errno::XDEV);
        }
        if self.discards_rename(&old.path, &new.path, mode)? {
            // The guest takes the deleted file to have the new name.
            self.cache.hints.add(CacheHint::Name(new_folder, new_name.bytes().into()));
            self.ring();
            return self.remove(old_folder, old_name, false);
        }
        let held = self.keeping_writable(new.node, |overlay| overlay.rename(&old.path, &new.path, mode))?;
        // Two links to one file both stay.
        if old.occupant != new.occupant {
            log_lost_owner(self.overlay.recorder.move_owners(&old.path, &new.path, mode == RenameMode::Exchange));
            let was_old = self.note_unnamed(&old, old_folder, old_name);
            let was_new = self.note_unnamed(&new, new_folder, new_name);
            self.note_moved(&old, new_folder, new_name, was_old);
            if mode == RenameMode::Exchange {
                self.note_moved(&new, old_folder, old_name, was_new);
            } else {
                self.note_deleted(&new);
            }
        }
        self.follow_effects();
        for path in held {
            let node = self
                .overlay
                .see(&path)?
                .and_then(|seen| self.tree.nodes.with_identity(share, Identity::of(&seen.metadata)));
            if !node.is_some_and(|node| self.tree.nodes.get(node).is_ok_and(|node| node.open.is_writing)) {
                self.overlay.closed(&path);
            }
        }
        Ok(())
    }
}

/// The change itself has been made, so the request must not fail.
fn log_lost_owner(recorded: Result<()>) {
    if let Err(error) = recorded {
        tracing::warn!(%error, "cannot record a file's owner, so the guest may see another");
    }
}
