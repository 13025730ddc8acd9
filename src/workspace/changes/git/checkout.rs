//! Decides where a worktree ends up. `HEAD` goes back only if the branches on both sides are as the agent knew them,
//! and the index follows what `HEAD` is going to be.

use super::repository::Repository;
use super::staging::{Heads, Staging, undo_entries};
use crate::changes::entry::Entry;
use crate::changes::outcome::Conflict;
use crate::changes::plan::Plan;
use crate::git::refs::head_commit;
use crate::git::top_of;
use crate::guard::git_file::{GitFile, classify};
use crate::mask::is_checkout_of;
use crate::path_key::PathKey;
use gix::bstr::BString;
use rustix::fs::FileType;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

impl Repository<'_> {
    pub(super) fn heads(&self, git: &Path) -> Heads {
        let head = git.join("HEAD");
        let moved = [self.branch(self.value_now(&head)), self.branch(self.value_wanted(&head)), Some(head)];
        let segments =
            moved.iter().flatten().filter_map(|path| self.plans.get(&**path)).flat_map(|plan| &plan.segments);
        Heads {
            earlier: segments.filter_map(|segment| segment.before.ref_value()).map(Into::into).collect(),
            now: head_commit(git, |path| self.value_now(path)),
            wanted: head_commit(git, |path| self.value_wanted(path)),
        }
    }

    fn staging(&mut self, git: &Path, heads: &Heads) -> Option<Staging> {
        let has_reftable = !self.recorder.folders.is_absent(&self.common.join("reftable"));
        let path = git.join("index");
        let plan = self.plans.entry(PathKey::from(&path)).or_insert_with(|| Plan::of_present(self.recorder, &path));
        let objects = self.objects.as_mut().filter(|_| !has_reftable)?;
        undo_entries(self.recorder, objects, &path, plan, heads, self.made_objects, self.force)
    }

    /// False if the worktree has to stay on its commit, though the agent took it there.
    pub(super) fn amend_checkout(&mut self, git: &Path) -> bool {
        let goes_back = self.amend_head(git);
        let heads = self.heads(git);
        let staging = if heads.now == heads.wanted { None } else { self.staging(git, &heads) };
        let Some(Staging { conflicts, pins_head: true, .. }) = staging else { return goes_back };
        let head = git.join("HEAD");
        for path in self.branch(self.value_now(&head)).into_iter().chain([head]) {
            if let Some(plan) = self.plans.get_mut(&*path).filter(|plan| plan.changes()) {
                plan.leave(Some(Conflict::Staged(conflicts.clone())));
            }
        }
        false
    }

    /// False if the agent's switch of branch cannot be taken back.
    fn amend_head(&mut self, git: &Path) -> bool {
        let head = git.join("HEAD");
        let branch_now = self.branch(self.value_now(&head));
        let plan = self.plans.get(&*head).filter(|plan| !plan.segments.is_empty());
        let has_own_steps = plan.is_some();
        let has_user_switched = plan.is_some_and(|plan| {
            let is_as_left =
                plan.segments.last().is_some_and(|last| self.recorder.is_same_content(&head, &last.after, &plan.now));
            !plan.now.is_absent() && (!is_as_left || plan.segments.len() > 1)
        });
        if plan.is_some_and(Plan::changes) && (has_user_switched || !self.can_switch_back(&head)) {
            self.plan(&head).leave(Some(Conflict::Moved));
        }
        let switches = self.plans.get(&*head).is_some_and(Plan::changes);
        if let Some(branch) = self.branch(self.value_wanted(&head)).and_then(|branch| self.plans.get_mut(&*branch))
            && branch.changes()
            && !branch.now.is_absent()
        {
            // The index and the files follow a branch only if they moved with it.
            let was_on_it = |first: bool| {
                let segment = if first { branch.segments.first() } else { branch.segments.last() };
                segment.and_then(|segment| segment.checkout.as_ref()).map(|checkout| checkout.was_on_branch)
            };
            let is_agents_checkout = if has_own_steps { !has_user_switched } else { was_on_it(false) != Some(false) };
            let loses_its_branch = branch.wanted.is_absent() && !switches && was_on_it(true) != Some(true);
            if loses_its_branch || !is_agents_checkout {
                branch.leave(Some(Conflict::CheckedOut));
            }
        }
        let is_stuck =
            |path: Option<PathBuf>| path.and_then(|path| self.plans.get(&*path)).map(|plan| plan.conflict.clone());
        is_stuck(Some(head)).flatten().is_none() && is_stuck(branch_now).flatten() != Some(Conflict::CheckedOut)
    }

    /// Whether the branch that the agent left, and the one that it went to, have had nobody else's commits.
    fn can_switch_back(&self, head: &Path) -> bool {
        let Some(plan) = self.plans.get(head) else { return true };
        let Some(checkout) = plan.segments.last().and_then(|last| last.checkout.as_ref()) else {
            let is_clear = |branch: Option<PathBuf>| {
                branch.and_then(|path| self.plans.get(&*path)).is_none_or(|plan| plan.conflict.is_none())
            };
            return is_clear(self.branch(self.value_now(head)));
        };
        let is_as_known = |value: Option<&str>, commit: &Option<String>| {
            let Some(branch) = self.branch(value.map(Into::into)) else { return true };
            match self.plans.get(&*branch) {
                Some(plan) if plan.conflict.is_some() => false,
                Some(plan) if plan.changes() => {
                    plan.wanted.ref_value() == commit.as_deref()
                        || value != self.plans[head].now.ref_value()
                        || plan.wanted.is_absent()
                }
                _ => self.value_wanted(&branch) == *commit,
            }
        };
        plan.now.is_absent()
            || (is_as_known(plan.wanted.ref_value(), &checkout.commit_before)
                && is_as_known(plan.now.ref_value(), &checkout.commit_after))
    }

    fn has_ref_conflict(&self, git: &Path) -> bool {
        let head = git.join("HEAD");
        let refs = [self.branch(self.value_wanted(&head)), Some(head), Some(self.common.join("reftable/tables.list"))];
        refs.iter().flatten().any(|path| self.plans.get(&**path).is_some_and(|plan| plan.conflict.is_some()))
    }

    /// A merge or a rebase that was under way is so again only on the commit that it was on.
    pub(super) fn amend_operation(&mut self, git: &Path, heads: &Heads) {
        let first = self.plans.get(&*git.join("index")).and_then(|index| index.segments.first());
        let has_moved =
            first.and_then(|first| first.checkout.as_ref()).is_some_and(|then| then.commit_before != heads.wanted);
        let is_stale = !self.was_deleted && (has_moved || self.has_ref_conflict(git));
        for (path, file) in self.files {
            if *file == GitFile::Operation && classify(&self.recorder.rules, path).is_some_and(|(own, _)| own == git) {
                let plan = self.plan(path);
                if is_stale || plan.conflict.is_some() {
                    plan.dismiss();
                }
            }
        }
    }

    /// The guest's git only checked these out. They are the user's work and stay committed, so they stay, without what
    /// the agent has changed in them since.
    fn keep_files(&mut self, git: &Path, files: &[(BString, gix::ObjectId)]) {
        let Some(top) = top_of(&self.recorder.folders, git).filter(|_| !self.force) else { return };
        for (file, blob) in files {
            let path = top.join(OsStr::from_bytes(file));
            let Some(plan) = self.plans.get_mut(&*path).filter(|plan| plan.changes()) else { continue };
            plan.leave(Some(Conflict::Committed));
            let Some(bytes) = self.objects.as_ref().and_then(|objects| objects.small_blob(*blob)) else { continue };
            let is_checkout =
                |entry: &Entry| self.recorder.read(&path, entry, 2 << 20).is_ok_and(|it| is_checkout_of(&it, &bytes));
            let has_only_agents_edits = plan.segments.last().is_some_and(|last| {
                self.recorder.is_same_content(&path, &last.after, &plan.now)
                    && (plan.segments.len() == 1 || is_checkout(&last.before))
            });
            if has_only_agents_edits && plan.now.kind() == Some(FileType::RegularFile) && !is_checkout(&plan.now) {
                plan.wanted = plan.now.with_bytes(bytes);
            }
        }
    }

    /// The same for what the guest took out of a stash, and the user has committed since.
    pub(super) fn keep_unstashed(&mut self, git: &Path, heads: &Heads, stashes: &[String]) {
        let Some(objects) = self.objects.as_mut() else { return };
        let mut files = Vec::new();
        for stash in stashes {
            let base = objects.first_parent(stash);
            let trees = [Some(&**stash), base.as_deref(), heads.wanted.as_deref()].map(|commit| objects.files(commit));
            let [Some(stashed), Some(base), Some(committed)] = trees else { continue };
            let is_committed =
                |file: &&BString| base.get(*file) != stashed.get(*file) && committed.get(*file) == stashed.get(*file);
            files.extend(
                stashed.keys().filter(is_committed).filter_map(|file| Some((file.clone(), stashed[file].first()?.id))),
            );
        }
        self.keep_files(git, &files);
    }

    pub(super) fn amend_index(&mut self, git: &Path, heads: &Heads, keeps_steps: bool) {
        let path = git.join("index");
        if !self.plans.contains_key(&*path) && heads.now == heads.wanted {
            return;
        }
        let recorder = self.recorder;
        let force = self.force;
        let has_ref_conflict = self.has_ref_conflict(git);
        let reftable_goes_back = self.plans.get(&*self.common.join("reftable/tables.list")).is_some_and(Plan::changes);
        let staging = self.staging(git, heads);
        let plan = self.plan(&path);
        if plan.segments.is_empty() && plan.now.is_absent() {
            return;
        }
        if let Some(Staging { wanted, conflicts, checked_out, .. }) = staging {
            match conflicts.is_empty() {
                true if keeps_steps || has_ref_conflict => plan.leave(None),
                true => plan.dismiss(),
                false => plan.leave(Some(Conflict::Staged(conflicts))),
            }
            plan.wanted = wanted;
            let is_users = |(_, id): &&(BString, gix::ObjectId)| !self.made_objects.contains(id);
            let borrowed = Vec::from_iter(checked_out.iter().filter(is_users).cloned());
            return self.keep_files(git, &borrowed);
        }
        // It or `HEAD` cannot be read, so it can go back only if nobody has committed since. Every commit rewrites both
        // the index and a reftable, whereas `git status` rewrites only the first.
        let has_no_commit = recorder.is_as_left(&path) || reftable_goes_back;
        let is_as_left = plan.segments.len() == 1 && has_no_commit && !has_ref_conflict;
        if plan.changes() && !is_as_left && !force && !plan.now.is_absent() {
            plan.leave(Some(Conflict::Edited));
        }
    }
}
