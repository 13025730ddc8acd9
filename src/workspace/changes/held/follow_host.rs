//! Keeps what is held up with the host. If the user changes it too, the guest gets the two merged, or else the user's.
//!
//! A stale copy would have the guest's next commit take back the user's change.

use super::pointers::Pointer;
use crate::changes::{OverlayEntry, Recorder, Stamp};
use crate::git::refs::{id_of, parse_ref};
use crate::git::{Difference, Index, MAX_FILE, Worktree, common_folder, reflog_of, text_merge};
use crate::guard::git_hazards::MAX_CHECKED;
use crate::mask::{GuestWork, Replacement, Visibility};
use gix::ObjectId;
use gix::bstr::BStr;
use rustix::fs::FileType;
use rustix::io::Result;
use std::collections::HashSet;
use std::path::Path;

/// Stages each change, unless something else is staged there.
pub fn advance(index: &mut Index, changes: &[Difference]) {
    for change in changes {
        if index.entry(change.path.as_ref()) == change.old
            && index.files.contains_key(&change.path) == change.old.is_some()
        {
            index.stage(change);
        }
    }
}

/// Git trusts no stat that is as new as the index itself.
pub fn index_bytes(index: &Index) -> Option<Vec<u8>> {
    index.to_bytes(std::time::UNIX_EPOCH.elapsed().ok()?.as_secs() as i64 - 1)
}

impl Recorder {
    /// To be called before the guest is shown what is held at `path`.
    pub fn follow_host(&mut self, path: &Path) -> Result<()> {
        let Some(held) = self.held_at(path) else { return Ok(()) };
        if self.aux_ref(path).is_some() {
            return self.follow_aux_ref(path);
        }
        match self.pointer(path) {
            Some((git, Pointer::Head | Pointer::Index | Pointer::Branch)) => {
                self.while_locked(|it| it.follow_git(common_folder(git)))
            }
            _ if held.object.is_none() || self.folders.metadata(path)?.as_ref().map(Stamp::of) == held.base => Ok(()),
            _ => self.while_locked(|recorder| recorder.follow_file(path)),
        }
    }

    fn follow_file(&mut self, path: &Path) -> Result<()> {
        let Some(OverlayEntry { object: Some(object), origin, .. }) = self.held_at(path) else { return Ok(()) };
        let host = self.folders.metadata(path)?;
        let ours = self.blob_store.open(object)?.metadata()?;
        let base = origin.copy.and_then(|copy| self.object_content(copy));
        let is_of_placeholder = origin.stamp.is_none() && base.is_some() && origin.replacement.is_none();
        let seen = match origin.replacement {
            Some(how @ (Replacement::Logins | Replacement::Settings)) => {
                base.as_ref().and_then(|base| self.masks().redact(how, base))
            }
            _ => base.clone(),
        };
        let is_news = match self.visibility(path) {
            _ if is_of_placeholder => false,
            Visibility::Hidden => false,
            Visibility::Replaced(_, shown) => seen.as_deref() != Some(&*shown) && !self.is_as_seen(path, origin)?,
            Visibility::Shown => origin.replacement == Some(Replacement::Staged) || !self.is_as_seen(path, origin)?,
        };
        if !is_news {
            return self.note_host(path);
        }
        let is_shown = origin.replacement.is_none() && self.visibility(path) == Visibility::Shown;
        let has_kind = host.is_some_and(|host| host.kind() == ours.kind());
        let both =
            || self.folders.read(path, MAX_CHECKED).ok().zip(self.blob_store.open(object).ok()?.read(MAX_FILE).ok());
        let merged = || {
            let (users, guests) = both()?;
            if users == guests {
                return Some(users);
            }
            let syntax = self.syntax(path).filter(|_| self.pointer(path).is_none() && ours.kind().is_file())?;
            text_merge::lines(base.as_ref()?, &users, &guests, syntax)
        };
        match (is_shown && has_kind).then(merged).flatten() {
            Some(merged)
                if self.folders.read(path, MAX_CHECKED)? == merged && host.is_some_and(|it| it.mode == ours.mode) =>
            {
                self.end_hold(path)
            }
            Some(merged) => self.hold_anew(path, Some(&merged), ours.mode),
            None => {
                self.supersede(path)?;
                // On top of a commit that has its own version, the user's would look like an edit that reverts that.
                self.worktree_with_held_commit_of(path).map_or(Ok(()), |worktree| self.leave_checkout(&worktree))
            }
        }
    }

    /// What the guest's commit has in a worktree, and the host's has not.
    pub(super) fn held_changes(&self, worktree: &Worktree) -> Option<Vec<Difference>> {
        Self::changes_between(worktree, [self.hosts_commit(worktree), self.guests_commit(worktree, None)])
    }

    fn worktree_with_held_commit_of(&self, path: &Path) -> Option<Worktree> {
        let worktree = self.masks().worktree_of(path).filter(|it| self.held_at(&it.git.join("HEAD")).is_some())?;
        let is_changed =
            self.held_changes(&worktree)?.iter().any(|change| worktree.path_of(change.path.as_ref()) == path);
        is_changed.then_some(worktree)
    }

    /// The value that the host had for a ref when its hold began, or last caught up.
    pub(super) fn base_value(&self, held: &OverlayEntry) -> Option<String> {
        parse_ref(&self.object_content(held.origin.copy?)?)
    }

    /// The guest goes back to the host's `HEAD` and index. Its files stay as they are, and its commits wait for
    /// `apply`.
    fn leave_checkout(&mut self, worktree: &Worktree) -> Result<()> {
        let head = worktree.git.join("HEAD");
        let heads = [self.held_at(&head).and_then(|held| self.base_value(&held)), self.ref_value(&head)];
        for branch in heads.into_iter().filter_map(|head| Self::branch_of(worktree, head)) {
            self.supersede(&branch)?;
        }
        let is_detached = self
            .guests_ref(&head, None)
            .filter(|own| Some(own) != self.ref_value(&head).as_ref())
            .and_then(|own| id_of(&own));
        let was_detached_there =
            self.held_at(&head).and_then(|held| self.base_value(&held)).and_then(|base| id_of(&base));
        if is_detached.is_some() && is_detached != was_detached_there {
            self.supersede(&head)?;
        }
        self.replace_overlay(&head, None)?;
        self.replace_overlay(&worktree.git.join("index"), None)
    }

    /// The commit that has both the user's and the guest's for a branch. The error is why there is none.
    pub(super) fn merge_branch(&self, path: &Path, held: &OverlayEntry) -> std::result::Result<ObjectId, String> {
        let guests =
            held.object.and_then(|object| parse_ref(&self.object_content(object)?)).and_then(|value| id_of(&value));
        let repository = self.pointer(path).and_then(|(git, _)| self.repositories.open(&self.folders, git));
        let (guests, repository) = guests.zip(repository).ok_or("it names no commit")?;
        let [base, users] = [self.base_value(held), self.ref_value(path)].map(|value| id_of(&value?));
        let Some(users) = users else {
            return if base.is_none() { Ok(guests) } else { Err("you have deleted that branch meanwhile".into()) };
        };
        // Both committed from one folder, the user last, so theirs has the guest's edit in it or replaces it knowingly.
        let worktree = self.checkout_of(path).filter(|_| self.held_at(path).is_some());
        let users_wins = |name: &BStr| {
            let path = worktree.as_ref().map(|worktree| worktree.path_of(name));
            path.is_some_and(|path| {
                self.guards(&path, FileType::RegularFile).is_none() && self.visibility(&path) == Visibility::Shown
            })
        };
        repository.store.merge(&self.folders, base, [users, guests], users_wins)
    }

    fn follow_branch(&mut self, path: &Path, checkouts: &[Worktree]) -> Result<()> {
        let Some(held) = self.held_at(path).filter(|held| self.base_value(held) != self.ref_value(path)) else {
            return Ok(());
        };
        let is_on_it = |worktree: &&Worktree| {
            let head = worktree.git.join("HEAD");
            [self.guests_ref(&head, None), self.ref_value(&head)]
                .map(|head| Self::branch_of(worktree, head))
                .map(|it| it.as_deref() == Some(path))
        };
        let affected =
            checkouts.iter().map(|worktree| (worktree, is_on_it(&worktree))).find(|(_, sides)| sides.contains(&true));
        let old = self.guests_ref(path, None).and_then(|value| id_of(&value));
        let is_unmoved = self.guests_ref(path, None) == self.base_value(&held);
        let merged = if is_unmoved {
            self.ref_value(path).and_then(|value| id_of(&value))
        } else {
            self.merge_branch(path, &held).ok()
        };
        let Some(merged) = merged else {
            self.supersede(path)?;
            return affected.map_or(Ok(()), |(worktree, _)| self.leave_checkout(worktree));
        };
        self.hold_anew(path, Some(format!("{merged}\n").as_bytes()), 0o644)?;
        self.keep(path, merged)?;
        let checkout = affected.filter(|(_, [is_guests, _])| *is_guests).map(|(worktree, _)| worktree);
        let logs = self.pointer(path).and_then(|(git, _)| reflog_of(git, path));
        for log in logs.into_iter().chain(checkout.map(|worktree| worktree.git.join("logs/HEAD"))) {
            if let Some(old) = old
                && old != merged
            {
                self.log_merge(&log, [old, merged])?;
            }
        }
        let Some(worktree) = checkout else { return Ok(()) };
        let changes = Self::changes_between(worktree, [old, Some(merged)]);
        self.edit_guests_index(worktree, |index| changes.map(|changes| advance(index, &changes)))
    }

    /// Also gives the guest's index what the user has staged since it was last looked at.
    pub(super) fn edit_guests_index(
        &mut self,
        worktree: &Worktree,
        edit: impl FnOnce(&mut Index) -> Option<()>,
    ) -> Result<()> {
        if !self.keep_discarded_work(worktree)? {
            return self.leave_checkout(worktree);
        }
        let path = worktree.git.join("index");
        let hash = worktree.store().hash;
        let edited = || {
            let parse = |bytes: Option<Vec<u8>>| {
                bytes.map_or(Some(Index::empty(hash)), |bytes| worktree.parse_index(&self.folders, &bytes))
            };
            let users = self.masks().shown_index(worktree)?;
            let (mut index, base) = match self.held_at(&path) {
                Some(held) => (
                    parse(self.held_content(&path))?,
                    parse(held.origin.copy.and_then(|copy| self.object_content(copy)))?,
                ),
                None => (Index::clone(&users), Index::clone(&users)),
            };
            let untouched = HashSet::<_>::from_iter(
                base.differing(&users).into_iter().filter(|name| index.files.get(*name) == base.files.get(*name)),
            );
            edit(&mut index)?;
            let committed = worktree.store().tree_of(self.hosts_commit(worktree))?;
            let guests = worktree.store().tree_of(self.guests_commit(worktree, None))?;
            for name in base.differing(&users) {
                let entry = users.entry(name.as_ref());
                let [is_committed, is_guests] =
                    [committed, guests].map(|tree| worktree.store().entry(tree, name.as_ref()) == entry);
                // What the user has committed reaches the guest's index through the merge of the two commits.
                let is_only_staged = worktree.store().entry(guests, name.as_ref()) != index.entry(name.as_ref());
                // Without the guest's own change to that file, it would revert that.
                let is_behind = self.held_at(&worktree.path_of(name.as_ref())).is_some()
                    && worktree.store().entry(guests, name.as_ref())
                        != worktree.store().entry(committed, name.as_ref());
                if !is_committed && !is_behind
                    || is_guests
                    || is_only_staged && untouched.contains(name) && index.files.get(name) == base.files.get(name)
                {
                    index.set(name.as_ref(), users.files.get(name));
                }
            }
            index_bytes(&index)
        };
        match edited() {
            Some(bytes) => self.hold_anew(&path, Some(&bytes), 0o644),
            None => self.leave_checkout(worktree),
        }
    }

    fn follow_index(&mut self, worktree: &Worktree) -> Result<()> {
        let path = worktree.git.join("index");
        match self.held_at(&path) {
            _ if self.held_at(&worktree.git.join("HEAD")).is_none() || self.being_written.contains(&*path) => Ok(()),
            Some(held) if held.origin.stamp == self.folders.metadata(&path)?.as_ref().map(Stamp::of) => {
                if self.keep_discarded_work(worktree)? { Ok(()) } else { self.leave_checkout(worktree) }
            }
            Some(_) => self.edit_guests_index(worktree, |_| Some(())),
            // An undo has dropped it, and has left the commit.
            None => {
                let changes = self.held_changes(worktree);
                self.edit_guests_index(worktree, |index| changes.map(|changes| advance(index, &changes)))
            }
        }
    }

    pub(super) fn follow_git(&mut self, common: &Path) -> Result<()> {
        let checkouts = self.checkouts(common);
        for worktree in &checkouts {
            let head = worktree.git.join("HEAD");
            let branch = Self::branch_of(worktree, self.ref_value(&head));
            let has_switched = match self.held_at(&head) {
                Some(held) => self.base_value(&held) != self.ref_value(&head),
                None => branch.iter().chain([&worktree.git.join("index")]).any(|path| self.held_at(path).is_some()),
            };
            if has_switched {
                self.leave_checkout(worktree)?;
            }
        }
        for (path, _) in self.held_pointers(common).iter().filter(|(_, pointer)| *pointer == Pointer::Branch) {
            self.follow_branch(path, &checkouts)?;
        }
        checkouts
            .iter()
            .try_for_each(|worktree| self.follow_index(worktree).and_then(|()| self.forget_pruned(worktree)))
    }
}
