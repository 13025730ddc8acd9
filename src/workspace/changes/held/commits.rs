//! Shows the user the commits that are held, and gives them to the host's branch once the user agrees.

use super::approval::Placement;
use super::follow_host::{advance, index_bytes};
use super::pointers::Pointer;
use super::release::keeping_ref;
use crate::changes::outcome::{Applied, Conflict};
use crate::changes::{Intent, OverlayEntry, Recorder, Shown};
use crate::copy::{Durability, Source, land_from, make_folders};
use crate::git::refs::{branch_of, id_of, parse_ref};
use crate::git::{Difference, Entry, Index, Worktree, common_folder};
use crate::mask::Visibility;
use gix::ObjectId;
use gix::objs::tree::EntryKind;
use rustix::fs::AtFlags;
use rustix::io::Result;
use std::path::{Path, PathBuf};

const MAX_LISTED: usize = 50;

/// A branch or a `HEAD` that has moved only in the guest.
pub struct HeldCommits {
    /// The start of its id and its subject, for each that the host's does not have, the newest first.
    pub commits: Vec<(String, String)>,
    /// The files that they are held for, each as the host's commit has it and as the guest's does.
    pub files: Vec<(PathBuf, [Option<Shown>; 2])>,
}

impl Recorder {
    /// Whether a hold is on a branch or a `HEAD` that names a commit, as opposed to a file.
    pub(in crate::changes) fn is_of_commits(&self, path: &Path, held: &OverlayEntry) -> bool {
        let value = held.object.and_then(|object| parse_ref(&self.object_content(object)?));
        match self.pointer(path) {
            Some((_, Pointer::Branch)) => value.is_some_and(|value| id_of(&value).is_some()),
            Some((_, Pointer::Head)) => value.is_some(),
            _ => false,
        }
    }

    /// Whether it is held only along with others, or has nothing that the host lacks.
    pub(in crate::changes) fn is_held_along(&self, path: &Path, held: &OverlayEntry) -> bool {
        let value = held.object.and_then(|object| parse_ref(&self.object_content(object)?));
        match self.pointer(path) {
            Some((_, Pointer::Index)) => true,
            Some((git, Pointer::Head)) => {
                let branch = value.as_deref().and_then(branch_of).map(|branch| common_folder(git).join(branch));
                held.object.is_none()
                    || (value.is_some() && value == self.base_value(held))
                    || branch.is_some_and(|it| self.held_at(&it).is_some())
            }
            Some((git, Pointer::Branch)) => {
                let [guests, users] = [value.clone(), self.ref_value(path)].map(|value| id_of(&value?));
                let repository = self
                    .repositories
                    .open(&self.folders, git)
                    .filter(|_| self.base_value(held) != self.ref_value(path));
                let is_merged = repository
                    .zip(guests.zip(users))
                    .is_some_and(|(it, (guests, users))| it.store.is_ancestor(guests, users));
                value.is_some() && (guests == users || is_merged)
            }
            _ => self.aux_ref(path).is_some() || path.parent().is_some_and(|folder| self.is_past_operation(folder)),
        }
    }

    pub(in crate::changes) fn held_commit(&self, path: &Path, held: &OverlayEntry) -> Option<ObjectId> {
        let value = parse_ref(&self.object_content(held.object?)?)?;
        match branch_of(&value) {
            Some(branch) => id_of(&self.guests_ref(&common_folder(self.pointer(path)?.0).join(branch), None)?),
            None => id_of(&value),
        }
    }

    /// The worktree that would move with a held branch or `HEAD`, and whether its `HEAD` would become the guest's.
    fn moving_with(&self, path: &Path) -> Option<(Worktree, bool)> {
        let (git, pointer) = self.pointer(path)?;
        let is_guests = |worktree: &Worktree| {
            let head = worktree.git.join("HEAD");
            self.held_at(path).is_some()
                && Self::branch_of(worktree, self.guests_ref(&head, None)).as_deref() == Some(path)
        };
        let guests = self.checkouts(common_folder(git)).into_iter().find(is_guests).map(|worktree| (worktree, true));
        guests.or_else(|| Some((self.checkout_of(path)?, pointer == Pointer::Head)))
    }

    pub(in crate::changes) fn describe_commits(&self, path: &Path, held: &OverlayEntry) -> Option<HeldCommits> {
        let commit = self.held_commit(path, held)?;
        let moving = self.moving_with(path);
        let any = || self.checkouts(common_folder(self.pointer(path)?.0)).into_iter().next();
        let worktree = moving.as_ref().map(|(worktree, _)| worktree.clone()).or_else(any)?;
        let repository = &worktree.repository;
        let store = worktree.store();
        let base = self.base_value(held).and_then(|value| id_of(&value)).or(self.hosts_commit(&worktree));
        let (changes, placement) = match moving {
            Some(_) => (Self::changes_between(&worktree, [base, Some(commit)])?, Placement::CheckedOut),
            None => (self.changes_aside(&worktree, commit)?, Placement::Aside),
        };
        let show = |entry: Option<Entry>| {
            let entry = entry?;
            Some(Shown { mode: entry.mode(), bytes: store.blob(entry.id).filter(|bytes| bytes.len() <= 1 << 20) })
        };
        let earlier = self.unapproved_on_the_way(&worktree, commit).unwrap_or_default();
        let carried = earlier.iter().rev().take(MAX_LISTED);
        let carried = carried.chain(changes.iter().filter(|change| !self.admits(&worktree, change, placement)));
        let mut seen = std::collections::HashSet::new();
        let carried = carried.filter(|change| seen.insert((&change.path, change.new)));
        let new = store.commits_beyond(commit, repository.tips(&self.folders, "refs/heads"), MAX_LISTED);
        Some(HeldCommits {
            commits: new
                .into_iter()
                .map(|id| (id.to_hex_with_len(10).to_string(), store.subject(id).unwrap_or_default()))
                .collect(),
            files: carried
                .map(|change| (worktree.path_of(change.path.as_ref()), [change.old, change.new].map(show)))
                .collect(),
        })
    }

    /// Whether the host's folder has `entry` at `path`, or nothing for none.
    pub(super) fn has_in_place(&self, worktree: &Worktree, path: &Path, entry: Option<Entry>) -> bool {
        entry.map_or_else(|| self.folders.is_absent(path), |entry| self.has_checked_out(worktree, path, entry))
    }

    /// Writes the new side of each change over a file that still has the old side, as git's own fast-forward does.
    /// Most have it already, since the guest's edits landed, and one that it left otherwise stays so.
    pub(super) fn check_out(&mut self, worktree: &Worktree, changes: &[Difference]) -> Result<()> {
        let mut changes = Vec::from_iter(
            changes.iter().filter(|it| [it.old, it.new].iter().flatten().all(|it| it.kind != EntryKind::Commit)),
        );
        changes.sort_by_key(|change| change.new.is_some());
        for change in changes {
            let path = worktree.path_of(change.path.as_ref());
            let has_old = self.has_in_place(worktree, &path, change.old);
            let is_guests_choice = self.is_as_left(&path) && self.hold_at(&path).is_none();
            if !has_old
                || is_guests_choice
                || self.visibility(&path) != Visibility::Shown
                || self.rules.git_folder_of(&path).is_some()
            {
                continue;
            }
            let Some(new) = change.new else {
                self.around(&[(&path, Intent::Delete)], |folders| folders.unlink(&path, AtFlags::empty()))?;
                if self.held_at(&path).is_some_and(|held| held.object.is_none()) {
                    self.end_hold(&path)?;
                }
                self.remove_emptied_folders(&path)?;
                continue;
            };
            // The user may have put a file where its folder would be. Git then shows it as deleted.
            let folder = path.parent().unwrap_or(&path);
            let has_folder = make_folders(&self.folders, folder).and_then(|()| self.folders.list(folder)).is_ok();
            let Some(blob) = worktree.store().blob(new.id).filter(|_| has_folder) else { continue };
            let source = Source::of(&blob, new.mode());
            self.around(&[(&path, Intent::Destroy)], |folders| {
                land_from(folders, &path, &source, new.mode(), Durability::Synced)
            })?;
            self.guard_what_it_runs(&path)?;
            self.follow_host(&path)?;
        }
        Ok(())
    }

    /// Whether the user's version of that file lacks the guest's change, so that their next commit would revert it.
    fn is_disputed(&self, worktree: &Worktree, change: &Difference) -> bool {
        let path = worktree.path_of(change.path.as_ref());
        let has = |entry| self.has_in_place(worktree, &path, entry);
        self.hold_at(&path).is_some()
            && self.visibility(&path) == Visibility::Shown
            && !has(change.old)
            && !has(change.new)
    }

    /// Fast-forwards or merges. A worktree that is on that branch moves with it.
    pub(in crate::changes) fn apply_commits(&mut self, path: &Path) -> std::result::Result<Applied, Conflict> {
        let failed = |why: &str| Conflict::Failed(why.into());
        let (git, pointer) = self.pointer(path).ok_or(failed("it is in no repository"))?;
        let shown =
            self.hold_at(path).and_then(|held| self.held_commit(path, &held)).ok_or(failed("it names no commit"))?;
        self.follow_git(common_folder(git))?;
        let Some(held) = self.hold_at(path) else { return Ok(Applied::Whole) };
        let by_hand = |why: String| Conflict::Diverged(why, keeping_ref(shown).display().to_string());
        let commit = match pointer {
            Pointer::Branch => self.merge_branch(path, &held).map_err(by_hand)?,
            _ if self.held_at(path).is_none() => return Err(by_hand("you have switched since".into())),
            _ => self.held_commit(path, &held).ok_or(failed("it names no commit"))?,
        };
        let moving = self.moving_with(path);
        let any = self.checkouts(common_folder(git)).into_iter().next();
        let mut changes = Vec::new();
        if let Some((worktree, _)) = &moving {
            changes =
                Self::changes_between(worktree, [self.hosts_commit(worktree), Some(commit)]).ok_or(Conflict::Pruned)?;
            if changes
                .iter()
                .filter_map(|change| change.new)
                .any(|new| new.kind != EntryKind::Commit && !worktree.store().has(new.id))
            {
                return Err(Conflict::Pruned);
            }
            if let Some(change) = changes.iter().find(|change| self.is_disputed(worktree, change)) {
                return Err(failed(&format!("it changes {:?}, which you have edited; apply that first", change.path)));
            }
            let locks = [worktree.git.join("index"), worktree.git.join("HEAD"), path.into()]
                .map(|it| it.with_added_extension("lock"));
            if locks.iter().any(|lock| !self.folders.is_absent(lock)) {
                return Err(failed("git is at work in this repository, or has left a lock behind"));
            }
            let mut index =
                Index::clone(&*self.masks().hosts_index(worktree).ok_or(by_hand("your index cannot be read".into()))?);
            advance(&mut index, &changes);
            let bytes = index_bytes(&index)
                .filter(|_| !index.has_clash())
                .ok_or(by_hand("it does not go with your index".into()))?;
            self.write_pointer(&worktree.git.join("index"), &bytes, true)?;
        }
        if let Some(worktree) = moving.as_ref().map(|(worktree, _)| worktree).or(any.as_ref()) {
            self.approve(
                worktree,
                &[changes.clone(), self.changes_aside(worktree, commit).unwrap_or_default()].concat(),
            );
        }
        if pointer == Pointer::Branch {
            self.write_pointer(path, format!("{commit}\n").as_bytes(), false)?;
            self.end_hold(path)?;
        }
        if let Some((worktree, takes_head)) = &moving {
            let head = worktree.git.join("HEAD");
            if let Some(value) = self.guests_ref(&head, None).filter(|_| *takes_head && self.held_at(&head).is_some()) {
                let bytes = format!("{value}\n").into_bytes();
                self.write_pointer(&head, &bytes, false)?;
                self.hold_anew(&head, Some(&bytes), 0o644)?;
            }
            self.check_out(worktree, &changes)?;
        }
        for kept in [shown, commit] {
            self.stop_keeping(path, Some(kept));
        }
        self.release_git(git)?;
        Ok(if commit == shown { Applied::Whole } else { Applied::Merged })
    }
}
