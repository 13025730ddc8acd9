//! Finds the repositories that an undo touches. One that the guest made goes whole, and the user's go back by meaning.

use super::objects::{Objects, is_trap, loose_id};
use super::repository::Repository;
use crate::changes::Recorder;
use crate::changes::entry::Entry;
use crate::changes::event_log::beneath;
use crate::changes::outcome::Conflict;
use crate::changes::plan::{Plan, Plans};
use crate::git::refs::head_commit;
use crate::git::{common_folder, top_of};
use crate::guard::git_file::{GitFile, classify};
use crate::path_key::PathKey;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// A larger file is not compared with what is committed.
const MAX_COMPARED: u64 = 64 << 20;

/// The repositories that an undo touches, each by the folder that has its refs and objects.
pub struct Repositories {
    users: BTreeMap<PathBuf, UsersRepository>,
    /// The git folders that the guest made, those of worktrees too.
    made: BTreeSet<PathBuf>,
    made_objects: HashSet<gix::ObjectId>,
}

struct UsersRepository {
    /// Those that have plans.
    files: Vec<(PathKey, GitFile)>,
    /// The guest deleted its objects whole.
    was_deleted: bool,
}

impl Repositories {
    pub fn find(recorder: &Recorder, plans: &Plans) -> Self {
        let mut users = BTreeMap::new();
        let mut made = BTreeSet::new();
        let is_new = |path: &Path| plans.get(path).is_some_and(Plan::was_absent);
        for path in plans.keys() {
            let Some((git, file)) = classify(&recorder.rules, path) else { continue };
            let common = common_folder(git);
            if is_new(git) {
                made.insert(git.to_owned());
            } else if !is_new(&git.join("HEAD")) {
                // A `HEAD` that the guest put in a folder of the user's does not make a repository of that.
                let was_deleted = || recorder.folders.is_absent(&common.join("objects"));
                users
                    .entry(common.to_owned())
                    .or_insert_with(|| UsersRepository { files: Vec::new(), was_deleted: was_deleted() })
                    .files
                    .push((path.clone(), file));
            }
        }
        let new_objects = plans.keys().filter(|path| is_new(path) && recorder.store_of(path).is_some());
        Self { users, made, made_objects: new_objects.filter_map(|path| loose_id(path)).collect() }
    }

    /// Those of the user's that the guest has deleted.
    pub fn deleted<'a>(&'a self, plans: &'a Plans) -> impl Iterator<Item = &'a Path> {
        let had_objects =
            |common: &Path| plans.get(&*common.join("objects")).is_some_and(|plan| plan.wanted.is_folder());
        self.users
            .iter()
            .filter(move |(common, repository)| repository.was_deleted && had_objects(common))
            .map(|(common, _)| &**common)
    }

    /// Takes out the plans for objects. They are carried out first, since the rest is planned by reading objects.
    pub fn take_objects(&self, recorder: &Recorder, plans: &mut Plans) -> Plans {
        let mut taken = Plans::new();
        for (common, UsersRepository { files, was_deleted }) in &self.users {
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
                    let steps = recorder.event_log.steps.get(path).and_then(|steps| steps.get(plan.undone_steps()));
                    let mut deleted = steps.into_iter().flatten().map(|step| Entry::from(&step.before));
                    plan.wanted = deleted
                        .rfind(|old| old.body().is_some() && recorder.is_available(old))
                        .unwrap_or(Entry::Absent);
                }
            }
            let objects = Objects::open(recorder, common);
            let is_repacked = |path: &Path, plan: &Plan| {
                let pack_index = own.get(&*path.with_extension("idx")).unwrap_or(plan);
                let is_in_store = path.starts_with(common.join("objects")) && plan.now.is_absent();
                is_in_store
                    && objects.as_ref().is_some_and(|objects| objects.has_all_of(recorder, path, &pack_index.wanted))
            };
            let needless = own.iter().filter(|(path, plan)| {
                (plan.wanted.is_absent() && !is_trap(plan.now.kind())) || is_repacked(path, plan)
            });
            let needless = HashSet::<PathKey>::from_iter(needless.map(|(path, _)| path.clone()));
            for (path, plan) in &mut own {
                if needless.contains(path) || plan.conflict.is_some() {
                    plan.dismiss();
                }
            }
            taken.append(&mut own);
        }
        taken
    }

    pub fn amend(&self, recorder: &Recorder, plans: &mut Plans, force: bool) {
        let mut staying = Vec::new();
        for git in &self.made {
            let is_nested = git.ancestors().skip(1).any(|above| self.made.contains(above));
            if !is_nested && !remove_whole(recorder, plans, git) {
                staying.push(git.clone());
            }
        }
        for (common, UsersRepository { files, was_deleted }) in &self.users {
            let objects = Objects::open(recorder, common);
            let was_deleted = *was_deleted;
            let made_objects = &self.made_objects;
            staying.extend(
                Repository { recorder, plans, common, files, objects, made_objects, was_deleted, force }.amend(),
            );
        }
        for git in staying {
            keep_checkout(recorder, plans, &git, force);
        }
    }
}

/// A repository that the guest made goes whole, or stays whole if the user has worked in it.
fn remove_whole(recorder: &Recorder, plans: &mut Plans, git: &Path) -> bool {
    let mut pending = vec![git.to_owned()];
    let mut litter = Vec::new();
    let mut is_used = false;
    while let Some(folder) = pending.pop() {
        for (name, kind) in recorder.folders.list(&folder).unwrap_or_default() {
            let path = folder.join(name);
            let file = classify(&recorder.rules, &path).map(|(_, file)| file);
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
        let plan = plans.entry(PathKey::from(&path)).or_insert_with(|| Plan::of_present(recorder, &path));
        plan.dismiss();
        plan.wanted = Entry::Absent;
    }
    !is_used
}

/// The worktree of `git` stays on its commit. So what it has of that commit stays too, or the next would revert it.
fn keep_checkout(recorder: &Recorder, plans: &mut Plans, git: &Path, force: bool) -> Option<()> {
    let top = top_of(&recorder.folders, git)?;
    if let Some(pointer) =
        plans.get_mut(&*top.join(".git")).filter(|plan| plan.wanted.is_absent() && plan.now.body().is_some())
    {
        pointer.leave(None);
    }
    let mut objects = Objects::open(recorder, git).filter(|_| !force)?;
    let committed = objects.files(head_commit(git, |path| recorder.ref_value(path)).as_deref())?;
    let is_committed = |path: &Path, plan: &Plan| {
        let name = gix::bstr::BStr::new(path.strip_prefix(&top).ok()?.as_os_str().as_bytes());
        let Some(entries) = committed.get(name) else { return Some(false) };
        let bytes = recorder.read(path, &plan.now, MAX_COMPARED).ok()?;
        Some(gix::objs::compute_hash(objects.hash, gix::objs::Kind::Blob, &bytes).ok()? == entries.first()?.id)
    };
    let changing = beneath(plans, &top).filter(|(path, plan)| plan.changes() && is_committed(path, plan) == Some(true));
    for path in Vec::from_iter(changing.map(|(path, _)| path.clone())) {
        plans.get_mut(&path)?.leave(Some(Conflict::Committed));
    }
    Some(())
}
