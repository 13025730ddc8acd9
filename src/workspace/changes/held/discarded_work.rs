//! Keeps the work of held commits for the guest, when the user's git takes it out of the folder.
//!
//! To their git that work is uncommitted, so `git stash`, `reset --hard` and `clean` remove it. Without it, the guest's
//! next commit would revert it.

use super::approval::{Candidate, MAX_COMMITTED};
use crate::changes::{Recorder, Stamp};
use crate::copy::make_folders;
use crate::git::{Difference, Entry, Index, Worktree, text_merge};
use crate::mask::Visibility;
use gix::objs::tree::EntryKind;
use rustix::fs::FileType;
use rustix::io::{Errno, Result};
use std::path::Path;

/// What has become of the guest's committed change to a file.
enum WorkState {
    /// It is in the folder, or the user has changed it by hand.
    InPlace,
    /// The guest should have this there, or nothing.
    Discarded(Option<Vec<u8>>),
    /// It was discarded, and what the user has written since does not go with it.
    Disputed,
}

impl Recorder {
    /// `indexes` are the host's as it was last looked at and as it is, if it has changed.
    fn work_state(&self, worktree: &Worktree, change: &Difference, indexes: Option<[&Index; 2]>) -> Option<WorkState> {
        let name = change.path.as_ref();
        let path = worktree.path_of(change.path.as_ref());
        let blob = |entry: Entry| worktree.store().blob(entry.id);
        let whole = || Some(WorkState::Discarded(change.new.map_or(Some(None), |new| blob(new).map(Some))?));
        let Some(old) = change.old else {
            let is_removed = self.event_log.last_step(&path).is_some()
                && !self.event_log.overlay_entries.contains_key(&*path)
                && self.folders.is_absent(&path)
                && !self.is_as_left(&path);
            return if is_removed { whole() } else { Some(WorkState::InPlace) };
        };
        let [earlier, now] = indexes?;
        // Git notes a file's metadata when it has written it, or has found it to be as staged.
        if now.entry(name) != Some(old) || !now.has_newer_stat(earlier, name) || self.is_as_left(&path) {
            return Some(WorkState::InPlace);
        }
        if self.has_checked_out(worktree, &path, old) {
            return whole();
        }
        let users = self.folders.read(&path, MAX_COMMITTED).ok()?;
        let is_file = self.folders.metadata(&path).ok()??.kind().is_file();
        let new = change.new.filter(|new| is_file && ![old.kind, new.kind].contains(&EntryKind::Link));
        let merged = || text_merge::lines(&blob(old)?, &users, &blob(new?)?, self.syntax(&path)?);
        Some(match merged() {
            Some(merged) if merged != users => WorkState::Discarded(Some(merged)),
            None if !self.has_in_place(worktree, &path, change.new) => WorkState::Disputed,
            _ => WorkState::InPlace,
        })
    }

    /// Returns whether the guest can stay on its commits.
    pub(super) fn keep_discarded_work(&mut self, worktree: &Worktree) -> Result<bool> {
        let index = worktree.git.join("index");
        let stamp = self.folders.metadata(&index)?.as_ref().map(Stamp::of);
        let indexes = self.held_at(&index).filter(|held| held.origin.stamp != stamp).and_then(|held| {
            let earlier = self.object_content(held.origin.copy?)?;
            worktree.parse_index(&self.folders, &earlier).zip(self.masks().hosts_index(worktree))
        });
        for change in self.held_changes(worktree).unwrap_or_default() {
            let path = worktree.path_of(change.path.as_ref());
            let state = self.work_state(worktree, &change, indexes.as_ref().map(|(earlier, now)| [earlier, now]));
            // A file that is held keeps up with the host's by itself.
            let needs_no_keeping = || {
                self.held_at(&path).is_some_and(|held| held.object.is_some())
                    || self.visibility(&path) != Visibility::Shown
            };
            match state {
                None | Some(WorkState::InPlace) => {}
                _ if needs_no_keeping() => {}
                Some(WorkState::Disputed) => return Ok(false),
                Some(WorkState::Discarded(kept)) => {
                    // The user may have put a file where its folder was.
                    if make_folders(&self.folders, path.parent().ok_or(Errno::INVAL)?).is_err() {
                        return Ok(false);
                    }
                    self.hold_anew(&path, kept.as_deref(), change.new.map_or(0, |new| new.mode()))?;
                }
            }
        }
        Ok(true)
    }

    /// Whether what is held at `path` is the guest's own work on an ordinary file, which was kept so.
    pub(super) fn is_kept_work(&self, path: &Path) -> bool {
        let is_unapproved = || {
            let file = self.blob_store.open(self.held_at(path)?.object?).ok()?;
            let mode = file.metadata().ok()?.mode;
            let bytes = file.read(MAX_COMMITTED).ok()?;
            Some(!self.is_approved(path, Candidate { mode, bytes: &bytes }))
        };
        // A script stops being a trigger in the middle of a checkout of a commit that does not run it.
        self.guards(path, FileType::RegularFile).is_none()
            && self.visibility(path) == Visibility::Shown
            && is_unapproved() == Some(true)
    }
}
