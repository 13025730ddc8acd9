//! Amends the plans for one repository's files, so that together they leave one that makes sense.

use super::objects::Objects;
use crate::changes::Recorder;
use crate::changes::entry::{Body, Entry};
use crate::changes::outcome::Conflict;
use crate::changes::plan::{Plan, Plans};
use crate::git::refs::{branch_of, id_of, parse_packed, without_refs};
use crate::git::{MAX_FILE, git_folders};
use crate::guard::git_file::{GitFile, classify};
use crate::path_key::PathKey;
use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};

/// One of the user's, with all its worktrees.
pub struct Repository<'a> {
    pub recorder: &'a Recorder,
    pub plans: &'a mut Plans,
    pub common: &'a Path,
    pub files: &'a [(PathKey, GitFile)],
    pub objects: Option<Objects>,
    /// The loose ones that the guest wrote.
    pub made_objects: &'a HashSet<gix::ObjectId>,
    /// Then all that comes back is of one moment.
    pub was_deleted: bool,
    pub force: bool,
}

impl Repository<'_> {
    pub(super) fn paths(&self, wanted: GitFile) -> Vec<PathKey> {
        let is_file = |path: &PathKey| self.plans.get(path).is_some_and(|plan| !plan.is_about_a_folder());
        self.files
            .iter()
            .filter(|(path, file)| *file == wanted && is_file(path))
            .map(|(path, _)| path.clone())
            .collect()
    }

    pub(super) fn plan(&mut self, path: &Path) -> &mut Plan {
        self.plans.entry(path.into()).or_insert_with(|| Plan::of_present(self.recorder, path))
    }

    pub(super) fn value_now(&self, path: &Path) -> Option<String> {
        self.plans.get(path).map_or_else(|| self.recorder.ref_value(path), |plan| plan.now.ref_value().map(Into::into))
    }

    pub(super) fn value_wanted(&self, path: &Path) -> Option<String> {
        self.plans
            .get(path)
            .map_or_else(|| self.recorder.ref_value(path), |plan| plan.wanted.ref_value().map(Into::into))
    }

    pub(super) fn can_be_named(&mut self, value: &str) -> bool {
        let Some(objects) = self.objects.as_mut() else { return self.was_deleted };
        // No ref is left to vouch for the history, and to read all of that would take too long.
        if self.was_deleted {
            id_of(value).is_none_or(|id| id.is_null() || objects.has(id))
        } else {
            objects.can_be_named(value)
        }
    }

    pub(super) fn branch(&self, head: Option<String>) -> Option<PathBuf> {
        Some(self.common.join(branch_of(&head?)?))
    }

    /// Returns the git folders of the worktrees whose `HEAD` stays where the agent took it.
    pub(super) fn amend(mut self) -> Vec<PathBuf> {
        for (path, file) in self.files {
            if let Some(plan) = self.plans.get_mut(path) {
                plan.is_counted &=
                    !plan.is_about_a_folder() && matches!(file, GitFile::Ref | GitFile::Index | GitFile::Other);
            }
        }
        let unstashed = self.amend_stash();
        for path in self.paths(GitFile::Ref) {
            let plan = self.plan(&path);
            let wanted = plan.wanted.ref_value().filter(|_| plan.changes()).map(String::from);
            if wanted.is_some_and(|value| !self.can_be_named(&value)) {
                self.plan(&path).leave(Some(Conflict::Pruned));
            }
            // A later fetch is nobody's work.
            if path.starts_with(self.common.join("refs/remotes")) && self.plan(&path).conflict == Some(Conflict::Moved)
            {
                self.plan(&path).dismiss();
            }
        }
        self.amend_reftable();
        let mut worktrees = BTreeSet::from_iter(git_folders(&self.recorder.folders, self.common));
        worktrees
            .extend(self.files.iter().filter_map(|(path, _)| Some(classify(&self.recorder.rules, path)?.0.to_owned())));
        // One that goes whole has no branch to protect.
        worktrees.retain(|git| !self.plans.get(&**git).is_some_and(|plan| plan.wanted.is_absent()));
        let staying = Vec::from_iter(worktrees.iter().filter(|git| !self.amend_checkout(git)).cloned());
        // A later undo may take that ref back, and has to know then what the guest did to each `HEAD` and index.
        let is_unfinished = self.paths(GitFile::Ref).iter().any(|path| self.plans[path].conflict.is_some());
        for git in &worktrees {
            if let Some(head) = self.plans.get_mut(&*git.join("HEAD")).filter(|head| is_unfinished && !head.changes()) {
                head.undone = 0;
            }
            let heads = self.heads(git);
            self.amend_operation(git, &heads);
            self.amend_index(git, &heads, is_unfinished);
            self.keep_unstashed(git, &heads, &unstashed);
        }
        self.amend_packed_refs();
        self.amend_reflogs(&worktrees);
        self.amend_caches();
        staying
    }

    fn amend_reftable(&mut self) {
        let paths = self.paths(GitFile::Reftable);
        let list = self.common.join("reftable/tables.list");
        if self.plans.get(&*list).is_some_and(|plan| plan.conflict.is_some()) {
            for path in paths.iter().filter(|path| path.0 != list) {
                self.plan(path).leave(None);
            }
        } else if let Some(plan) = self.plans.get_mut(&*list) {
            plan.is_counted = true;
        }
    }

    /// Refs come back as loose files, so `packed-refs` only has to lose those that go.
    fn amend_packed_refs(&mut self) {
        let recorder = self.recorder;
        let common = self.common;
        let path = common.join("packed-refs");
        let refs = self.paths(GitFile::Ref);
        let plan = self.plan(&path);
        // With its repository, it comes back as it was.
        let deleted = plan.segments.last().filter(|last| last.after.is_absent() && plan.now.is_absent());
        let deleted = deleted.map(|last| last.before.clone());
        plan.dismiss();
        let start = plan.now.clone();
        let start = deleted.filter(|_| self.was_deleted).unwrap_or(start);
        let Ok(bytes) = recorder.read(&path, &start, MAX_FILE) else { return };
        let packed = parse_packed(&bytes);
        let is_going = |name: &&Path| match self.plans.get(&*common.join(name)) {
            Some(plan) => plan.wanted.is_absent() && (plan.changes() || self.was_deleted),
            None => false,
        };
        let going = HashSet::from_iter(packed.keys().map(PathBuf::as_path).filter(is_going));
        self.plan(&path).wanted = if going.is_empty() { start } else { start.with_bytes(without_refs(&bytes, &going)) };
        if !matches!(self.plan(&path).now.body(), Some(Body::Host(_))) {
            for path in refs {
                let value = path.strip_prefix(common).ok().and_then(|name| packed.get(name));
                let plan = self.plan(&path);
                plan.comes_packed =
                    plan.now.is_absent() && value.is_some() && value.map(String::as_str) == plan.wanted.ref_value();
            }
        }
    }

    /// An old cache may name objects that are gone, and git does without one. A lock that the guest left goes.
    fn amend_caches(&mut self) {
        for path in self.paths(GitFile::Cache) {
            let was_deleted = self.was_deleted;
            let plan = self.plan(&path);
            let is_lock = path.extension().is_some_and(|extension| extension == "lock");
            if was_deleted && !is_lock && plan.conflict.is_none() {
                continue;
            }
            let goes = plan.conflict.is_none() && plan.changes() && (is_lock || !plan.was_absent());
            plan.dismiss();
            if goes {
                plan.wanted = Entry::Absent;
            }
        }
    }
}
