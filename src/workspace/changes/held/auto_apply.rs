//! Lets a held work file through by itself, if the guest has finished with it and it does no harm.

use super::approval::{MAX_COMMITTED, Version};
use crate::changes::{Intent, Journal, Shadow, ShadowKind, beneath};
use crate::copy::land;
use crate::git::refs::id_of;
use crate::git::{Worktree, pointer_target};
use crate::guard::Guarded;
use crate::mask::{Replacement, Visibility};
use crate::rooted_dirs::Folders;
use gix::ObjectId;
use rustix::fs::{AtFlags, Timespec, Timestamps, UTIME_OMIT, utimensat};
use rustix::io::Result;
use sbx_host::fs::Metadata;
use std::path::{Path, PathBuf};

/// The guest's git has noted the time of the file that it wrote. With another, it would take the file for edited.
fn copy_time(folders: &Folders, path: &Path, guests: &Metadata) {
    let times = Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        last_modification: guests.modified.into(),
    };
    // Only a file's owner may, and its content is right either way.
    let _ = folders.parent(path).and_then(|(folder, name)| utimensat(folder, name, &times, AtFlags::SYMLINK_NOFOLLOW));
}

impl Journal {
    /// The guest has no more to write to the file that is held at `path`, for now.
    pub fn settle(&mut self, path: &Path) -> Result<()> {
        self.being_written.remove(path);
        match self.pointer(path) {
            Some((git, _)) => self.release_git(git),
            None if self.trace(path).is_some() => self.settle_trace(path),
            None => self.follow_host(path).and_then(|()| self.settle_file(path)),
        }
    }

    fn settle_file(&mut self, path: &Path) -> Result<()> {
        let Some(held @ Shadow { object: Some(object), origin, .. }) = self.held_at(path) else { return Ok(()) };
        let (source, host) = (self.vault.open(object)?, self.folders.status(path)?);
        let (ours, visibility) = (source.metadata()?, self.visibility(path));
        let is_of_stand_in = origin.stamp.is_none() && origin.copy.is_some() && origin.replacement.is_none();
        let is_in_the_way = host.is_some_and(|host| host.kind().is_dir())
            || self.is_irregular(path, ours.kind())
            || self.is_live_table(path);
        if visibility == Visibility::Hidden || is_of_stand_in || is_in_the_way {
            return Ok(());
        }
        let why = self.guards(path, ours.kind());
        let has_same_mode = host.is_some_and(|host| host.mode == ours.mode);
        // What is judged is what lands, whatever happens to the file meanwhile.
        let mut judged = None;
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
                return self.shadow(path, Some((ShadowKind::View, Some(object))));
            }
            new = self.with_whole_ids(why.as_ref(), new);
            if let Visibility::Replaced(how, _) = visibility {
                let restorable = old.filter(|_| how != Replacement::Settings && ours.kind().is_file());
                let Some(whole) = restorable.and_then(|old| self.masks().restore(how, path, &old, &new)) else {
                    return Ok(());
                };
                new = whole;
            }
            if !why.as_ref().is_none_or(|why| self.is_harmless(path, why, Version { mode: ours.mode, bytes: &new })) {
                return Ok(());
            }
            judged = Some(new);
        }
        // It would take back what the user has changed meanwhile. `apply` merges the two.
        if !self.is_as_seen(path, held.origin)? {
            return Ok(());
        }
        if let Some((why, bytes)) = why.zip(judged.as_deref()) {
            self.learn_from(path, &why, Version { mode: ours.mode, bytes });
        }
        let is_unseen = visibility != Visibility::Shown;
        self.around_unseen(&[(path, Intent::Destroy)], is_unseen, |folders| {
            land(folders, path, &source, ours.mode, judged.as_deref(), false).map(|()| copy_time(folders, path, &ours))
        })?;
        self.end_hold(path)
    }

    /// Guards what a file that is about to land leads to, since the next survey comes too late for that.
    fn learn_from(&mut self, path: &Path, why: &Guarded<'_>, version: Version<'_>) {
        if *why == Guarded::Pointer {
            let top = path.with_file_name("");
            self.learnt
                .worktrees
                .extend(pointer_target(&top, version.bytes).map(|git| (git, top.components().collect())));
        } else {
            self.learnt.references.extend(self.newly_run_by(path, version));
        }
        self.apply_learnt();
    }

    /// Whether the user's own commits, on which `commit` is built or from which it is being rebased, lack this file.
    fn is_absent_by_the_user(&self, worktree: &Worktree, commit: ObjectId, path: &Path) -> bool {
        let (repository, store) = (&worktree.repository, worktree.store());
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

    /// Settles once more what is held in a worktree, now that the guest's git is on `commit` there.
    pub(super) fn settle_worktree(&mut self, worktree: &Worktree, commit: Option<ObjectId>) -> Result<()> {
        let held = beneath(&self.ledger.shadows, &worktree.top).map(|(path, _)| path.0.clone());
        let held = Vec::from_iter(held.filter(|path| self.rules.git_folder_of(path).is_none()));
        for path in held.iter().rev() {
            match self.held_at(path) {
                // If that fails, it simply stays held.
                Some(Shadow { object: Some(_), .. })
                    if !self.being_written.contains(&**path) && !self.ledger.is_users && !self.is_kept_work(path) =>
                {
                    _ = self.settle_file(path)
                }
                Some(Shadow { object: None, origin, .. })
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
    pub fn settle_removed_folder(&mut self, folder: &Path) -> Result<()> {
        let deleted =
            beneath(&self.ledger.shadows, folder).filter(|(path, shadow)| shadow.object.is_none() && path.0 != folder);
        for path in Vec::<PathBuf>::from_iter(deleted.map(|(path, _)| path.0.clone())).iter().rev() {
            let Some(host) = self.folders.status(path)?.filter(|host| !host.kind().is_dir()) else { continue };
            let is_harmless = self.guards(path, host.kind()).is_some_and(|why| self.is_harmless_to_remove(path, &why));
            if is_harmless && self.is_guests_own(path) && self.visibility(path) == Visibility::Shown {
                self.land_deletion(path)?;
            }
        }
        Ok(())
    }

    fn land_deletion(&mut self, path: &Path) -> Result<()> {
        self.around(&[(path, Intent::Delete)], |folders| folders.unlink(path, AtFlags::empty()))?;
        self.replace_shadow(path, None)?;
        self.remove_emptied_folders(path)
    }

    /// Those that the guest has deleted, and that stayed only for the file at `path`.
    pub(in crate::changes) fn remove_emptied_folders(&mut self, path: &Path) -> Result<()> {
        for folder in path.ancestors().skip(1) {
            let is_deleted = self.ledger.shadows.get(folder).is_some_and(|shadow| shadow.object.is_none());
            if !is_deleted
                || self.around(&[(folder, Intent::Keep)], |folders| folders.unlink(folder, AtFlags::REMOVEDIR)).is_err()
            {
                break;
            }
            self.replace_shadow(folder, None)?;
        }
        Ok(())
    }
}
