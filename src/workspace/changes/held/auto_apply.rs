//! Applies a held work file without asking, once the guest has finished with it, if it does no harm.

use super::approval::{Candidate, MAX_COMMITTED};
use crate::changes::{Intent, OverlayEntry, OverlayKind, Recorder, beneath};
use crate::copy::{Durability, land};
use crate::git::refs::id_of;
use crate::git::{Worktree, pointer_target};
use crate::guard::Guarded;
use crate::mask::{Replacement, Visibility};
use crate::rooted_dirs::RootedDirs;
use gix::ObjectId;
use rustix::fs::{AtFlags, Timespec, Timestamps, UTIME_OMIT, utimensat};
use rustix::io::Result;
use sbx_host::fs::Metadata;
use std::path::{Path, PathBuf};

/// The guest's git has noted the time of the file that it wrote. With another, it would take the file for edited.
fn copy_time(folders: &RootedDirs, path: &Path, guests: &Metadata) {
    let times = Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        last_modification: guests.modified.into(),
    };
    // Only a file's owner may, and its content is right either way.
    let _ = folders.parent(path).and_then(|(folder, name)| utimensat(folder, name, &times, AtFlags::SYMLINK_NOFOLLOW));
}

impl Recorder {
    /// The guest has no more to write to the file that is held at `path`, for now.
    pub fn auto_apply(&mut self, path: &Path) -> Result<()> {
        self.being_written.remove(path);
        match self.pointer(path) {
            Some((git, _)) => self.release_git(git),
            None if self.aux_ref(path).is_some() => self.auto_apply_aux_ref(path),
            None => self.follow_host(path).and_then(|()| self.auto_apply_file(path)),
        }
    }

    fn auto_apply_file(&mut self, path: &Path) -> Result<()> {
        let Some(held @ OverlayEntry { object: Some(object), origin, .. }) = self.held_at(path) else { return Ok(()) };
        let source = self.blob_store.open(object)?;
        let host = self.folders.metadata(path)?;
        let ours = source.metadata()?;
        let visibility = self.visibility(path);
        let is_of_placeholder = origin.stamp.is_none() && origin.copy.is_some() && origin.replacement.is_none();
        let is_in_the_way = host.is_some_and(|host| host.kind().is_dir())
            || self.is_irregular(path, ours.kind())
            || self.is_live_table(path);
        if visibility == Visibility::Hidden || is_of_placeholder || is_in_the_way {
            return Ok(());
        }
        let why = self.guards(path, ours.kind());
        let has_same_mode = host.is_some_and(|host| host.mode == ours.mode);
        // What is checked is what lands, whatever happens to the file meanwhile.
        let mut checked = None;
        if why.is_some() || visibility != Visibility::Shown {
            let mut new = source.read(MAX_COMMITTED)?;
            let old = host.map(|_| self.folders.read(path, MAX_COMMITTED)).transpose()?;
            let seen = if let Visibility::Replaced(_, shown) = &visibility { Some(&shown[..]) } else { old.as_deref() };
            // Git writes a file anew with the usual permissions.
            let is_as_shown = has_same_mode || host.is_some_and(|host| (host.mode ^ ours.mode) & 0o170100 == 0);
            if seen == Some(&new) && has_same_mode && visibility == Visibility::Shown {
                // Another name of it may be outside the share.
                if host.is_some_and(|host| host.links == 1 && host.modified.seconds != ours.modified.seconds) {
                    self.around(&[(path, Intent::Keep)], |folders| {
                        copy_time(folders, path, &ours);
                        Ok(())
                    })?;
                }
                return self.end_hold(path);
            }
            if seen == Some(&new) && is_as_shown && visibility != Visibility::Shown {
                return self.set_overlay(path, Some((OverlayKind::View, Some(object))));
            }
            new = self.with_whole_ids(why.as_ref(), new);
            if let Visibility::Replaced(how, _) = visibility {
                let restorable = old.filter(|_| how != Replacement::Settings && ours.kind().is_file());
                let Some(whole) = restorable.and_then(|old| self.masks().restore(how, path, &old, &new)) else {
                    return Ok(());
                };
                new = whole;
            }
            if !why.as_ref().is_none_or(|why| self.is_harmless(path, why, Candidate { mode: ours.mode, bytes: &new })) {
                return Ok(());
            }
            checked = Some(new);
        }
        // It would take back what the user has changed meanwhile. `apply` merges the two.
        if !self.is_as_seen(path, held.origin)? {
            return Ok(());
        }
        if let Some((why, bytes)) = why.zip(checked.as_deref()) {
            self.guard_targets_of(path, &why, Candidate { mode: ours.mode, bytes });
        }
        let is_unseen = visibility != Visibility::Shown;
        self.around_unseen(&[(path, Intent::Destroy)], is_unseen, |folders| {
            land(folders, path, &source, ours.mode, checked.as_deref(), Durability::Buffered)
                .map(|()| copy_time(folders, path, &ours))
        })?;
        self.end_hold(path)
    }

    /// Guards what a file that is about to land leads to, since the next scan comes too late for that.
    fn guard_targets_of(&mut self, path: &Path, why: &Guarded<'_>, version: Candidate<'_>) {
        if *why == Guarded::Pointer {
            let top = path.with_file_name("");
            self.unscanned
                .worktrees
                .extend(pointer_target(&top, version.bytes).map(|git| (git, top.components().collect())));
        } else {
            self.unscanned.references.extend(self.newly_run_by(path, version));
        }
        self.apply_unscanned();
    }

    /// Whether the user's own commits, on which `commit` is built or from which it is being rebased, lack this file.
    fn is_absent_by_the_user(&self, worktree: &Worktree, commit: ObjectId, path: &Path) -> bool {
        let repository = &worktree.repository;
        let store = worktree.store();
        let lacks_it = |commit: ObjectId| {
            store
                .tree_of(Some(commit))
                .zip(worktree.name_of(path))
                .is_some_and(|(tree, name)| store.entry(tree, name).is_none())
        };
        let rebased = self.folders.read(&worktree.git.join("rebase-merge/orig-head"), 100).unwrap_or_default();
        let tips = [Some(commit), id_of(String::from_utf8_lossy(&rebased).trim())];
        lacks_it(commit)
            && tips.into_iter().flatten().flat_map(|tip| repository.bases_of_new(&self.folders, tip)).any(lacks_it)
    }

    /// Tries again to apply what is held in a worktree, now that the guest's git is on `commit` there.
    pub(super) fn auto_apply_worktree(&mut self, worktree: &Worktree, commit: Option<ObjectId>) -> Result<()> {
        let held = beneath(&self.event_log.overlay_entries, &worktree.top).map(|(path, _)| path.0.clone());
        let held = Vec::from_iter(held.filter(|path| self.rules.git_folder_of(path).is_none()));
        for path in held.iter().rev() {
            match self.held_at(path) {
                Some(OverlayEntry { object: Some(_), .. })
                    if !self.being_written.contains(&**path)
                        && !self.event_log.is_users
                        && !self.is_kept_work(path) =>
                {
                    if let Err(error) = self.auto_apply_file(path) {
                        tracing::warn!(%error, ?path, "cannot check a held change, so it stays held");
                    }
                }
                Some(OverlayEntry { object: None, origin, .. })
                    if self.visibility(path) == Visibility::Shown
                        && self.is_as_seen(path, origin)?
                        && self.has_approved_file(path)
                        && commit.is_some_and(|commit| self.is_absent_by_the_user(worktree, commit, path)) =>
                {
                    self.land_deletion(path)?
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// The guest has removed `folder`, and so the repository that tracked its own triggers in there.
    pub fn auto_apply_removed_folder(&mut self, folder: &Path) -> Result<()> {
        let deleted = beneath(&self.event_log.overlay_entries, folder)
            .filter(|(path, overlaid)| overlaid.object.is_none() && path.0 != folder);
        for path in Vec::<PathBuf>::from_iter(deleted.map(|(path, _)| path.0.clone())).iter().rev() {
            let Some(host) = self.folders.metadata(path)?.filter(|host| !host.kind().is_dir()) else { continue };
            let is_harmless = self.guards(path, host.kind()).is_some_and(|why| self.is_harmless_to_remove(path, &why));
            if is_harmless && self.is_guests_own(path) && self.visibility(path) == Visibility::Shown {
                self.land_deletion(path)?;
            }
        }
        Ok(())
    }

    fn land_deletion(&mut self, path: &Path) -> Result<()> {
        self.around(&[(path, Intent::Delete)], |folders| folders.unlink(path, AtFlags::empty()))?;
        self.replace_overlay(path, None)?;
        self.remove_emptied_folders(path)
    }

    /// Removes the folders that the guest has deleted, and that stayed only for the file at `path`.
    pub(in crate::changes) fn remove_emptied_folders(&mut self, path: &Path) -> Result<()> {
        for folder in path.ancestors().skip(1) {
            let is_deleted =
                self.event_log.overlay_entries.get(folder).is_some_and(|overlaid| overlaid.object.is_none());
            if !is_deleted
                || self.around(&[(folder, Intent::Keep)], |folders| folders.unlink(folder, AtFlags::REMOVEDIR)).is_err()
            {
                break;
            }
            self.replace_overlay(folder, None)?;
        }
        Ok(())
    }
}
