//! Amends the plans for the files of git folders, so that together they leave a repository that makes sense.
//!
//! A ref goes back only if it has the agent's value, `HEAD` only if the branches on both sides are as the agent
//! knew them, and the index follows what `HEAD` is going to be.

use super::objects::Objects;
use super::refs::{branch_of, head_commit, parse_packed, without_refs};
use super::staging::{Heads, Staging, undo_entries};
use super::{GitFile, MAX_FILE, classify, common_folder, reflog};
use crate::workspace::changes::Journal;
use crate::workspace::changes::entry::{Body, Entry};
use crate::workspace::changes::ledger::beneath;
use crate::workspace::changes::plan::{Conflict, Plan, Plans};
use crate::workspace::key::{Key, normalise};
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// A larger file is not compared with what is committed.
const MAX_COMPARED: u64 = 64 << 20;

/// The repositories that an undo touches, each by the folder that has its refs and objects.
pub struct Repositories {
    /// The user's, with the files that have plans, and whether the guest deleted its objects whole.
    users: BTreeMap<PathBuf, (Vec<(Key, GitFile)>, bool)>,
    /// The git folders that the guest made, those of worktrees too.
    made: BTreeSet<PathBuf>,
}

struct Repository<'a> {
    journal: &'a Journal,
    plans: &'a mut Plans,
    common: &'a Path,
    files: &'a [(Key, GitFile)],
    objects: Option<Objects>,
    /// Then all that comes back is of one moment, and needs no check.
    was_deleted: bool,
    force: bool,
}

impl Repositories {
    pub fn find(journal: &Journal, plans: &Plans) -> Self {
        let (mut users, mut made) = (BTreeMap::new(), BTreeSet::new());
        let is_new = |path: &Path| plans.get(path).is_some_and(Plan::was_absent);
        for path in plans.keys() {
            let Some((git, file)) = classify(&journal.rules, path) else { continue };
            let common = common_folder(git);
            if is_new(git) {
                made.insert(git.to_owned());
            } else if !is_new(&git.join("HEAD")) {
                // A `HEAD` that the guest put in a folder of the user's does not make a repository of that.
                let was_deleted = || journal.folders.is_absent(&common.join("objects"));
                users
                    .entry(common.to_owned())
                    .or_insert_with(|| (Vec::new(), was_deleted()))
                    .0
                    .push((path.clone(), file));
            }
        }
        Self { users, made }
    }

    /// Takes out the plans for objects. They are carried out first, since the rest is planned by reading objects.
    pub fn take_objects(&self, journal: &Journal, plans: &mut Plans) -> Plans {
        let mut taken = Plans::new();
        for (common, (files, was_deleted)) in &self.users {
            let mut own = Plans::from_iter(
                files
                    .iter()
                    .filter(|(_, file)| *file == GitFile::Object)
                    .filter_map(|(path, _)| plans.remove_entry(path)),
            );
            // Those that the guest made and deleted again return too, unless nothing is left of the repository.
            let has_users_files = || beneath(plans, common).any(|(_, plan)| !plan.wanted.is_absent());
            if !was_deleted || has_users_files() {
                for (path, plan) in own.iter_mut().filter(|(_, plan)| plan.now.is_absent() && plan.wanted.is_absent()) {
                    let steps = journal.ledger.steps.get(path).and_then(|steps| steps.get(plan.undone_steps()));
                    let mut deleted = steps.into_iter().flatten().map(|step| Entry::from(&step.before));
                    plan.wanted =
                        deleted.rfind(|old| old.body().is_some() && journal.is_available(old)).unwrap_or(Entry::Absent);
                }
            }
            let objects = Objects::open(journal, common);
            let is_repacked = |path: &Path, plan: &Plan| {
                let pack_index = own.get(&*path.with_extension("idx")).unwrap_or(plan);
                let is_in_store = path.starts_with(common.join("objects")) && plan.now.is_absent();
                is_in_store
                    && objects.as_ref().is_some_and(|objects| objects.has_all_of(journal, path, &pack_index.wanted))
            };
            let needless = own.iter().filter(|(path, plan)| plan.wanted.is_absent() || is_repacked(path, plan));
            let needless = HashSet::<Key>::from_iter(needless.map(|(path, _)| path.clone()));
            for (path, plan) in &mut own {
                if needless.contains(path) || plan.conflict.is_some() {
                    plan.dismiss();
                }
            }
            taken.append(&mut own);
        }
        taken
    }

    pub fn amend(&self, journal: &Journal, plans: &mut Plans, force: bool) {
        let mut staying = Vec::new();
        for git in &self.made {
            let is_nested = git.ancestors().skip(1).any(|above| self.made.contains(above));
            if !is_nested && !remove_whole(journal, plans, git) {
                staying.push(git.clone());
            }
        }
        for (common, (files, was_deleted)) in &self.users {
            let objects = Objects::open(journal, common);
            staying.extend(
                Repository { journal, plans, common, files, objects, was_deleted: *was_deleted, force }.amend(),
            );
        }
        for git in staying {
            keep_checkout(journal, plans, &git, force);
        }
    }
}

/// A repository that the guest made goes whole, or stays whole if the user has worked in it.
fn remove_whole(journal: &Journal, plans: &mut Plans, git: &Path) -> bool {
    let (mut pending, mut litter, mut is_used) = (vec![git.to_owned()], Vec::new(), false);
    while let Some(folder) = pending.pop() {
        for (name, kind) in journal.folders.list(&folder).unwrap_or_default() {
            let path = folder.join(name);
            let file = classify(&journal.rules, &path).map(|(_, file)| file);
            if kind.is_dir() {
                pending.push(path.clone());
            }
            if !plans.get(&*path).is_some_and(|plan| plan.wanted.is_absent()) {
                is_used |= !kind.is_dir() && !matches!(file, Some(GitFile::Cache | GitFile::Operation));
                litter.push(path);
            }
        }
    }
    let paths = Vec::from_iter(beneath(plans, git).map(|(path, _)| path.clone()));
    for path in paths {
        if let Some(plan) = plans.get_mut(&path) {
            plan.is_counted = false;
            if is_used {
                plan.leave(None);
            }
        }
    }
    if let Some(plan) = plans.get_mut(git) {
        plan.is_counted = true;
        plan.conflict = is_used.then_some(Conflict::RepositoryInUse);
    }
    for path in litter.into_iter().filter(|_| !is_used) {
        let plan = plans.entry(Key::from(&path)).or_insert_with(|| Plan::of_present(journal, &path));
        plan.dismiss();
        plan.wanted = Entry::Absent;
    }
    !is_used
}

fn work_tree(journal: &Journal, git: &Path) -> Option<PathBuf> {
    if git.ends_with(".git") {
        return git.parent().map(Into::into);
    }
    let named = match journal.folders.read(&git.join("gitdir"), libc::PATH_MAX as u64) {
        Ok(pointer) => Path::new(OsStr::from_bytes(pointer.trim_ascii_end())).parent()?.to_owned(),
        Err(_) => OsStr::from_bytes(&journal.git_setting(git, "core.worktree")?).into(),
    };
    Some(normalise(&git.join(named)))
}

/// The worktree of `git` stays on its commit. So what it has of that commit stays too, or the next would revert it.
fn keep_checkout(journal: &Journal, plans: &mut Plans, git: &Path, force: bool) -> Option<()> {
    let top = work_tree(journal, git)?;
    if let Some(pointer) =
        plans.get_mut(&*top.join(".git")).filter(|plan| plan.wanted.is_absent() && plan.now.body().is_some())
    {
        pointer.leave(None);
    }
    let mut objects = Objects::open(journal, git).filter(|_| !force)?;
    let committed = objects.files(head_commit(git, |path| journal.ref_value(path)).as_deref())?;
    let is_committed = |path: &Path, plan: &Plan| {
        let name = gix::bstr::BStr::new(path.strip_prefix(&top).ok()?.as_os_str().as_bytes());
        let Some(entries) = committed.get(name) else { return Some(false) };
        let bytes = journal.read(path, &plan.now, MAX_COMPARED).ok()?;
        Some(gix::objs::compute_hash(objects.hash, gix::objs::Kind::Blob, &bytes).ok()? == entries.first()?.id)
    };
    let changing = beneath(plans, &top).filter(|(path, plan)| plan.changes() && is_committed(path, plan) == Some(true));
    for path in Vec::from_iter(changing.map(|(path, _)| path.clone())) {
        plans.get_mut(&path)?.leave(Some(Conflict::Committed));
    }
    Some(())
}

impl Repository<'_> {
    fn paths(&self, wanted: GitFile) -> Vec<Key> {
        let is_file = |path: &Key| self.plans.get(path).is_some_and(|plan| !plan.is_about_a_folder());
        self.files
            .iter()
            .filter(|(path, file)| *file == wanted && is_file(path))
            .map(|(path, _)| path.clone())
            .collect()
    }

    fn plan(&mut self, path: &Path) -> &mut Plan {
        self.plans.entry(path.into()).or_insert_with(|| Plan::of_present(self.journal, path))
    }

    fn value_now(&self, path: &Path) -> Option<String> {
        self.plans.get(path).map_or_else(|| self.journal.ref_value(path), |plan| plan.now.ref_value().map(Into::into))
    }

    fn value_wanted(&self, path: &Path) -> Option<String> {
        self.plans
            .get(path)
            .map_or_else(|| self.journal.ref_value(path), |plan| plan.wanted.ref_value().map(Into::into))
    }

    fn can_be_named(&mut self, value: &str) -> bool {
        self.was_deleted || self.objects.as_mut().is_some_and(|objects| objects.can_be_named(value))
    }

    fn branch(&self, head: Option<String>) -> Option<PathBuf> {
        Some(self.common.join(branch_of(&head?)?))
    }

    /// Returns the git folders of the worktrees whose `HEAD` stays where the agent took it.
    fn amend(mut self) -> Vec<PathBuf> {
        for (path, file) in self.files {
            if let Some(plan) = self.plans.get_mut(path) {
                plan.is_counted &=
                    !plan.is_about_a_folder() && matches!(file, GitFile::Ref | GitFile::Index | GitFile::Other);
            }
        }
        self.amend_stash();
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
        let mut worktrees = BTreeSet::from_iter(self.journal.worktrees(self.common));
        worktrees
            .extend(self.files.iter().filter_map(|(path, _)| Some(classify(&self.journal.rules, path)?.0.to_owned())));
        // One that goes whole has no branch to protect.
        worktrees.retain(|git| !self.plans.get(&**git).is_some_and(|plan| plan.wanted.is_absent()));
        let staying = Vec::from_iter(worktrees.iter().filter(|git| !self.amend_checkout(git)).cloned());
        for git in &worktrees {
            let heads = self.heads(git);
            self.amend_operation(git, &heads);
            self.amend_index(git, &heads);
        }
        self.amend_packed_refs();
        self.amend_reflogs(&worktrees);
        self.amend_caches();
        staying
    }

    fn heads(&self, git: &Path) -> Heads {
        Heads {
            now: head_commit(git, |path| self.value_now(path)),
            wanted: head_commit(git, |path| self.value_wanted(path)),
        }
    }

    fn staging(&mut self, git: &Path, heads: &Heads) -> Option<Staging> {
        let has_reftable = !self.journal.folders.is_absent(&self.common.join("reftable"));
        let path = git.join("index");
        let plan = self.plans.entry(Key::from(&path)).or_insert_with(|| Plan::of_present(self.journal, &path));
        undo_entries(self.journal, self.objects.as_mut().filter(|_| !has_reftable)?, &path, plan, heads, self.force)
    }

    /// False if the worktree has to stay on its commit, though the agent took it there.
    fn amend_checkout(&mut self, git: &Path) -> bool {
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
                plan.segments.last().is_some_and(|last| self.journal.is_same_content(&head, &last.after, &plan.now));
            !plan.now.is_absent() && !self.force && (!is_as_left || plan.segments.len() > 1)
        });
        if plan.is_some_and(Plan::changes) && (has_user_switched || !self.can_switch_back(&head)) {
            self.plan(&head).leave(Some(Conflict::Moved));
        }
        let switches = self.plans.get(&*head).is_some_and(Plan::changes);
        let is_forced = self.force;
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
            if loses_its_branch || !(is_agents_checkout || is_forced) {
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
            return self.force || is_clear(self.branch(self.value_now(head)));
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
        let has_branch = self
            .branch(plan.wanted.ref_value().map(Into::into))
            .is_none_or(|branch| self.value_wanted(&branch).is_some());
        plan.now.is_absent()
            || (self.force && has_branch)
            || (is_as_known(plan.wanted.ref_value(), &checkout.commit_before)
                && is_as_known(plan.now.ref_value(), &checkout.commit_after))
    }

    fn has_ref_conflict(&self, git: &Path) -> bool {
        let head = git.join("HEAD");
        let refs = [self.branch(self.value_wanted(&head)), Some(head), Some(self.common.join("reftable/tables.list"))];
        refs.iter().flatten().any(|path| self.plans.get(&**path).is_some_and(|plan| plan.conflict.is_some()))
    }

    /// A merge or a rebase that was under way is so again only on the commit that it was on.
    fn amend_operation(&mut self, git: &Path, heads: &Heads) {
        let first = self.plans.get(&*git.join("index")).and_then(|index| index.segments.first());
        let has_moved =
            first.and_then(|first| first.checkout.as_ref()).is_some_and(|then| then.commit_before != heads.wanted);
        let is_stale = !self.was_deleted && (has_moved || self.has_ref_conflict(git));
        for (path, file) in self.files {
            if *file == GitFile::Operation && classify(&self.journal.rules, path).is_some_and(|(own, _)| own == git) {
                let plan = self.plan(path);
                if is_stale || plan.conflict.is_some() {
                    plan.dismiss();
                }
            }
        }
    }

    fn amend_index(&mut self, git: &Path, heads: &Heads) {
        let path = git.join("index");
        if !self.plans.contains_key(&*path) && heads.now == heads.wanted {
            return;
        }
        let (journal, force, has_ref_conflict) = (self.journal, self.force, self.has_ref_conflict(git));
        let staging = self.staging(git, heads);
        let plan = self.plan(&path);
        if plan.segments.is_empty() && plan.now.is_absent() {
            return;
        }
        if let Some(Staging { wanted, conflicts, .. }) = staging {
            match conflicts.is_empty() {
                // The steps are needed again if the branch goes back later.
                true if has_ref_conflict => plan.leave(None),
                true => plan.dismiss(),
                false => plan.leave(Some(Conflict::Staged(conflicts))),
            }
            plan.wanted = wanted;
            return;
        }
        // It cannot be read. Every commit rewrites it, so it can go back only if it is the very file that the guest left.
        let is_as_left = plan.segments.len() == 1 && journal.is_as_left(&path) && !has_ref_conflict;
        if plan.changes() && !is_as_left && !force && !plan.now.is_absent() {
            plan.leave(Some(Conflict::Edited));
        }
    }

    fn amend_reftable(&mut self) {
        let paths = self.paths(GitFile::Reftable);
        let list = self.common.join("reftable/tables.list");
        if self.plans.get(&*list).is_some_and(|plan| plan.conflict.is_some()) {
            paths.iter().filter(|path| path.0 != list).for_each(|path| self.plan(path).leave(None));
        } else if let Some(plan) = self.plans.get_mut(&*list) {
            plan.is_counted = true;
        }
    }

    /// The lines of a reflog once the guest's removals are undone, and with `is_stash` its additions too.
    fn undone_reflog(&mut self, path: &Path, is_stash: bool) -> Option<Vec<reflog::Line>> {
        let journal = self.journal;
        let lines = |entry: &Entry| match entry {
            Entry::Absent => Some(Vec::new()),
            _ => journal.read(path, entry, MAX_FILE).ok().map(|bytes| reflog::lines(&bytes)),
        };
        let plan = self.plan(path);
        let (mut now, segments) = (lines(&plan.now)?, plan.segments.clone());
        for segment in segments.iter().rev() {
            let Some(before) = lines(&segment.before) else { continue };
            let after = lines(&segment.after).unwrap_or_default();
            if is_stash {
                now = reflog::without_added_lines(&before, &after, &now);
            }
            now = reflog::with_removed_lines(&before, &after, &now, |line| {
                reflog::ids(line).iter().skip(usize::from(is_stash)).all(|id| self.can_be_named(id))
            });
        }
        Some(now)
    }

    fn set_reflog(&mut self, path: &Path, lines: Option<Vec<reflog::Line>>) {
        let journal = self.journal;
        let plan = self.plan(path);
        plan.dismiss();
        let like =
            plan.segments.first().map(|first| &first.before).filter(|_| plan.now.is_absent()).unwrap_or(&plan.now);
        let wanted = lines.map_or(Entry::Absent, |lines| like.with_bytes(lines.concat()));
        if !journal.is_same(path, &wanted, &plan.now) {
            plan.wanted = wanted;
        }
    }

    /// Stashes are a list, in which the user's own may have come and gone since.
    fn amend_stash(&mut self) {
        let (tip, log) = (self.common.join("refs/stash"), self.common.join("logs/refs/stash"));
        if !self.plans.contains_key(&*log) {
            return;
        }
        let Some(stashes) = self.undone_reflog(&log, true) else {
            return self.plan(&log).leave(Some(Conflict::NoCopy));
        };
        let newest = stashes.last().map(|line| Entry::Ref(reflog::ids(line)[1].into()));
        self.set_reflog(&log, newest.as_ref().map(|_| reflog::chained(&stashes)));
        self.plan(&log).is_counted = true;
        let plan = self.plan(&tip);
        plan.dismiss();
        plan.wanted = newest.unwrap_or(Entry::Absent);
    }

    /// A reflog keeps the agent's lines, gets back those that it removed, and says where its ref now goes.
    fn amend_reflogs(&mut self, worktrees: &BTreeSet<PathBuf>) {
        let log_of = |git: &Path, name: &Path| Key(git.join("logs").join(name));
        let mut logs = BTreeSet::from_iter(self.paths(GitFile::Reflog));
        for path in self.paths(GitFile::Ref).iter().filter(|path| self.plans[*path].changes()) {
            logs.extend(
                classify(&self.journal.rules, path)
                    .and_then(|(git, _)| Some(log_of(git, path.strip_prefix(git).ok()?))),
            );
        }
        logs.extend(worktrees.iter().map(|git| log_of(git, Path::new("HEAD"))));
        logs.remove(&*self.common.join("logs/refs/stash"));
        for log in logs {
            let Some((git, _)) = classify(&self.journal.rules, &log) else { continue };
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
            match self.undone_reflog(&log, false).filter(|lines| is_kept || !lines.is_empty()) {
                Some(mut lines) => {
                    let moves =
                        old.zip(new).filter(|(old, new)| old != new && branch_of(old).or(branch_of(new)).is_none());
                    lines.extend(moves.map(|(old, new)| reflog::undo_line(&old, &new)));
                    self.set_reflog(&log, Some(lines));
                }
                None => self.plan(&log).dismiss(),
            }
        }
    }

    /// Refs come back as loose files, so `packed-refs` only has to lose those that go.
    fn amend_packed_refs(&mut self) {
        let (journal, common) = (self.journal, self.common);
        let path = common.join("packed-refs");
        let refs = self.paths(GitFile::Ref);
        let plan = self.plan(&path);
        // With its repository, it comes back as it was.
        let deleted = plan.segments.last().filter(|last| last.after.is_absent() && plan.now.is_absent());
        let deleted = deleted.map(|last| last.before.clone());
        plan.dismiss();
        let start = plan.now.clone();
        let start = deleted.filter(|_| self.was_deleted).unwrap_or(start);
        let Ok(bytes) = journal.read(&path, &start, MAX_FILE) else { return };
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
