//! Plans a repository's reflogs and its list of stashes.

use super::reflog;
use super::repository::Repository;
use crate::changes::entry::Entry;
use crate::changes::outcome::Conflict;
use crate::git::MAX_FILE;
use crate::git::refs::{branch_of, head_commit};
use crate::guard::git_file::{GitFile, classify};
use crate::path_key::PathKey;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

#[derive(Clone, Copy, PartialEq)]
enum Log {
    Plain,
    Stashes { drops_added: bool },
}

impl Repository<'_> {
    /// The lines of a reflog once the guest's removals are undone.
    fn undone_reflog(&mut self, path: &Path, log: Log) -> Option<Vec<reflog::Line>> {
        let recorder = self.recorder;
        let lines = |entry: &Entry| match entry {
            Entry::Absent => Some(Vec::new()),
            _ => recorder.read(path, entry, MAX_FILE).ok().map(|bytes| reflog::lines(&bytes)),
        };
        let plan = self.plan(path);
        let mut now = lines(&plan.now)?;
        let segments = plan.segments.clone();
        for segment in segments.iter().rev() {
            let Some(before) = lines(&segment.before) else { continue };
            let after = lines(&segment.after).unwrap_or_default();
            if log == (Log::Stashes { drops_added: true }) {
                now = reflog::without_added_lines(&before, &after, &now);
            }
            now = reflog::with_removed_lines(&before, &after, &now, |line| {
                reflog::ids(line).iter().skip(usize::from(log != Log::Plain)).all(|id| self.can_be_named(id))
            });
        }
        Some(now)
    }

    fn set_reflog(&mut self, path: &Path, lines: Option<Vec<reflog::Line>>) {
        let recorder = self.recorder;
        let plan = self.plan(path);
        plan.dismiss();
        let like =
            plan.segments.first().map(|first| &first.before).filter(|_| plan.now.is_absent()).unwrap_or(&plan.now);
        let wanted = lines.map_or(Entry::Absent, |lines| like.with_bytes(lines.concat()));
        if !recorder.is_same(path, &wanted, &plan.now) {
            plan.wanted = wanted;
        }
    }

    /// Stashes are a list, in which the user's own may have come and gone since.
    /// Returns those of the user's that come back.
    pub(super) fn amend_stash(&mut self) -> Vec<String> {
        let tip = self.common.join("refs/stash");
        let log = self.common.join("logs/refs/stash");
        let Some(plan) = self.plans.get(&*log) else { return Vec::new() };
        let present = reflog::lines(&self.recorder.read(&log, &plan.now, MAX_FILE).unwrap_or_default());
        // A stash of the agent's may have work of the user's, so it goes only once every file is back.
        let are_files_back =
            self.plans.iter().all(|(path, plan)| plan.conflict.is_none() || path.starts_with(self.common));
        let Some(stashes) = self.undone_reflog(&log, Log::Stashes { drops_added: are_files_back }) else {
            self.plan(&log).leave(Some(Conflict::NoCopy));
            return Vec::new();
        };
        let id = |line: &reflog::Line| String::from(reflog::ids(line)[1]);
        let newest = stashes.last().map(|line| Entry::Ref(id(line)));
        self.set_reflog(&log, newest.as_ref().map(|_| reflog::chained(&stashes)));
        let plan = self.plan(&log);
        plan.is_counted = true;
        if !are_files_back {
            plan.undone = 0;
        }
        let plan = self.plan(&tip);
        plan.dismiss();
        plan.wanted = newest.unwrap_or(Entry::Absent);
        let present = BTreeSet::from_iter(present.iter().map(id));
        stashes.iter().map(id).filter(|stash| !present.contains(stash)).collect()
    }

    /// A reflog keeps the agent's lines, gets back those that it removed, and says where its ref now goes.
    pub(super) fn amend_reflogs(&mut self, worktrees: &BTreeSet<PathBuf>) {
        let log_of = |git: &Path, name: &Path| PathKey(git.join("logs").join(name));
        let mut logs = BTreeSet::from_iter(self.paths(GitFile::Reflog));
        for path in self.paths(GitFile::Ref).iter().filter(|path| self.plans[*path].changes()) {
            logs.extend(
                classify(&self.recorder.rules, path)
                    .and_then(|(git, _)| Some(log_of(git, path.strip_prefix(git).ok()?))),
            );
        }
        logs.extend(worktrees.iter().map(|git| log_of(git, Path::new("HEAD"))));
        logs.remove(&*self.common.join("logs/refs/stash"));
        for log in logs {
            let Some((git, _)) = classify(&self.recorder.rules, &log) else { continue };
            let Ok(name) = log.strip_prefix(git.join("logs")) else { continue };
            let path = git.join(name);
            let (old, new) = match name == Path::new("HEAD") {
                true => {
                    (head_commit(git, |path| self.value_now(path)), head_commit(git, |path| self.value_wanted(path)))
                }
                false => (self.value_now(&path), self.value_wanted(&path)),
            };
            if !self.plans.contains_key(&log) && old == new {
                continue;
            }
            if self.value_wanted(&path).is_none() {
                self.set_reflog(&log, None);
                continue;
            }
            let is_kept = !self.plan(&log).now.is_absent();
            match self.undone_reflog(&log, Log::Plain).filter(|lines| is_kept || !lines.is_empty()) {
                Some(mut lines) => {
                    let moves =
                        old.zip(new).filter(|(old, new)| old != new && branch_of(old).or(branch_of(new)).is_none());
                    lines.extend(moves.map(|(old, new)| reflog::own_line(old, new, "undo")));
                    self.set_reflog(&log, Some(lines));
                }
                None => self.plan(&log).dismiss(),
            }
        }
    }
}
