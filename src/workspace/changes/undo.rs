//! `undo`: chooses the steps to take back, plans each path, and has the plans carried out.

use super::entry::{Body, Entry};
use super::event_log::{Run, beneath};
use super::execute::set_mode;
use super::git::Repositories;
use super::plan::{Mode, Plan, Plans, merge_mode};
use super::report::is_chosen;
use super::state::{Author, Place, ReplacedBy};
use super::{Changes, Event, Recorder};
use crate::changes::outcome::Conflict;
use crate::path_key::PathKey;
use anyhow::Result;
use sbx_base::progress::Progress;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

/// What to take back.
pub struct Scope {
    pub runs: RangeInclusive<u64>,
    /// At or beneath these, or anywhere if there are none.
    pub paths: Vec<PathBuf>,
    /// Where the user's later change does not merge, the old version wins.
    pub force: bool,
}

#[derive(Default)]
pub struct Undone {
    pub restored: usize,
    /// Those among them in which later edits of the user's stay.
    pub merged: usize,
    /// Held changes.
    pub dropped: usize,
    pub left: Vec<(PathBuf, Conflict)>,
}

impl Changes {
    /// The newest run that has not been undone, whether or not it changed anything.
    pub fn run_to_undo(&self) -> Option<u64> {
        let event_log = &self.recorder.event_log;
        let standing = event_log.runs.iter().filter(|(_, run)| !run.is_undone).map(|(number, _)| *number);
        standing.chain(self.runs_with_steps(&[])).max()
    }

    pub fn undo(&mut self, scope: &Scope, progress: &dyn Progress) -> Result<Undone> {
        self.edit(|recorder| recorder.undo(scope, progress))
    }
}

impl Recorder {
    pub(super) fn undo(&mut self, scope: &Scope, progress: &dyn Progress) -> Result<Undone> {
        let in_scope = |path: &Path| is_chosen(path, &scope.paths) && self.folders.root_of(path).is_some();
        let changed = self
            .event_log
            .steps
            .iter()
            .filter(|(path, steps)| in_scope(path) && steps.iter().any(|step| step.is_covered_by(&scope.runs)));
        let paths = Vec::from_iter(changed.map(|(path, _)| path.clone()));
        let mut folder_modes = self.unlock_folders(&paths);
        let restored = self.restore(&paths, scope, &mut folder_modes, progress);
        let mut undone = Undone::default();
        for (path, mode) in folder_modes.iter().rev() {
            let is_folder = self
                .folders
                .metadata(path)
                .is_ok_and(|now| now.is_some_and(|now| now.kind().is_dir() && now.mode != *mode));
            if is_folder && let Err(error) = set_mode(&self.folders, path, *mode) {
                undone.left.push((path.0.clone(), error.into()));
            }
        }
        let mut has_changed_folders = false;
        for (path, plan) in restored? {
            if plan.changes() && plan.is_counted && plan.is_about_a_folder() {
                has_changed_folders = true;
            } else if plan.changes() && plan.is_counted {
                undone.restored += 1;
                let is_merge =
                    matches!(plan.wanted.body(), Some(Body::Bytes(_))) && self.rules.git_folder_of(&path).is_none();
                undone.merged += usize::from(is_merge);
            }
            undone.left.extend(plan.conflict.map(|conflict| (path.0, conflict)));
        }
        undone.restored = undone.restored.max(has_changed_folders.into());
        undone.dropped = self.drop_held(scope)?;
        if scope.force {
            self.give_up(scope, &undone)?;
        }
        if undone.restored + undone.dropped > 0 || (scope.force && !undone.left.is_empty()) {
            self.mark_undone(&scope.runs)?;
        }
        Ok(undone)
    }

    /// The guest may have locked a folder against its owner. Returns the modes that they had.
    fn unlock_folders(&self, paths: &[PathKey]) -> BTreeMap<PathKey, u16> {
        let mut modes = BTreeMap::new();
        let inside = paths.iter().flat_map(|path| path.ancestors()).filter(|path| self.folders.root_of(path).is_some());
        for folder in BTreeSet::from_iter(inside) {
            if let Ok(Some(now)) = self.folders.metadata(folder)
                && now.kind().is_dir()
                && now.mode & 0o700 != 0o700
                && set_mode(&self.folders, folder, now.mode | 0o700).is_ok()
            {
                modes.insert(folder.into(), now.mode);
            }
        }
        modes
    }

    /// Leaves in `folder_modes` the mode that each folder is to get.
    fn restore(
        &mut self,
        paths: &[PathKey],
        scope: &Scope,
        folder_modes: &mut BTreeMap<PathKey, u16>,
        progress: &dyn Progress,
    ) -> Result<Plans> {
        self.sweep(paths.iter().map(|path| &**path));
        let comparing = progress.wait("Comparing files");
        for path in paths {
            self.recognise_result(path)?;
        }
        let mut plans = self.plan_all(paths, scope);
        let mut revived = self.plan_revival(&plans, scope);
        if !revived.is_empty() {
            self.carry_out_with_git(&mut revived, scope, progress)?;
            let remaining =
                Vec::from_iter(paths.iter().filter(|path| self.event_log.steps.contains_key(*path)).cloned());
            plans = self.plan_all(&remaining, scope);
        }
        for (path, plan) in &mut plans {
            // It was planned with the mode that it has for the moment.
            if let (Some(locked), Entry::Folder { mode }) = (folder_modes.get(path), &mut plan.wanted) {
                let old_and_new =
                    plan.segments.iter().rev().filter_map(|segment| segment.before.mode().zip(segment.after.mode()));
                *mode = old_and_new.fold(*locked, |mode, (old, new)| merge_mode(new, mode, old));
                plan.now = Entry::Folder { mode: *locked };
            }
        }
        drop(comparing);
        self.carry_out_with_git(&mut plans, scope, progress)?;
        for (path, first) in revived {
            if plans.get(&path).is_none_or(|later| !later.changes() && later.conflict.is_none()) {
                plans.insert(path, first);
            }
        }
        for (path, plan) in &plans {
            if let (true, Entry::Folder { mode }) = (plan.changes(), &plan.wanted) {
                folder_modes.insert(path.clone(), *mode);
            }
        }
        Ok(plans)
    }

    /// A repository that the guest deleted first comes back as it was then. The rest is undone in it as in any other.
    fn plan_revival(&self, plans: &Plans, scope: &Scope) -> Plans {
        let mut revival = Plans::new();
        for git in Repositories::find(self, plans).deleted(plans) {
            for (path, _) in beneath(plans, git) {
                let steps = &self.event_log.steps[path];
                let Some(at) = steps.iter().rposition(|step| step.is_covered_by(&scope.runs)) else { continue };
                if steps[at].after.is_absent() {
                    let mut deletion = self.segments(path, &steps[at..=at], &scope.runs);
                    for segment in &mut deletion {
                        segment.steps = at..at + 1;
                    }
                    revival.insert(path.clone(), self.plan(path, deletion, Mode::Usual));
                }
            }
        }
        revival
    }

    fn carry_out_with_git(&mut self, plans: &mut Plans, scope: &Scope, progress: &dyn Progress) -> Result<()> {
        let repositories = Repositories::find(self, plans);
        let mut objects = repositories.take_objects(self, plans);
        self.carry_out(&mut objects, progress)?;
        let comparing = progress.wait("Reading the repository");
        repositories.amend(self, plans, scope.force);
        // That leaves a file alone if it stays committed, and it may be one end of a move.
        let files = Vec::from_iter(plans.keys().filter(|path| self.rules.git_folder_of(path).is_none()).cloned());
        self.keep_moves_whole(&files, plans, scope);
        drop(comparing);
        for (path, _) in plans.iter().filter(|(_, plan)| plan.changes()) {
            self.withdraw_approval(path);
        }
        self.carry_out(plans, progress)?;
        // However many objects came back, that is one change.
        let mut returned = objects.values_mut().filter(|plan| plan.changes() && !plan.is_about_a_folder());
        returned.next();
        for plan in returned {
            plan.is_counted = false;
        }
        for plan in objects.values_mut().filter(|plan| plan.is_about_a_folder()) {
            plan.is_counted = false;
        }
        plans.append(&mut objects);
        Ok(())
    }

    /// A file that the guest wrote is still that, if only its times have changed.
    pub(super) fn recognise_result(&mut self, path: &Path) -> Result<()> {
        let Some((id, last_seen, Author::Fixed)) = self.blob_at(path) else { return Ok(()) };
        let Ok(now @ Entry::File { body: Body::Host(stamp), .. }) = self.present(path) else { return Ok(()) };
        let left = self.event_log.last_step(path).map(|last| Entry::from(&last.after));
        if !stamp.has_same_content(last_seen)
            && left.is_some_and(|left| {
                left.kept().is_some_and(|left| left.blob == id) && self.is_same_content(path, &left, &now)
            })
        {
            self.set_blob(id, Place::Share(path.into(), stamp), Author::Fixed)?;
        }
        Ok(())
    }

    fn plan_path(&self, path: &PathKey, scope: &Scope, mode: Mode) -> Plan {
        let steps = self.event_log.steps.get(path).map_or(&[][..], |steps| steps);
        self.plan(path, self.segments(path, steps, &scope.runs), mode)
    }

    fn plan_all(&self, paths: &[PathKey], scope: &Scope) -> Plans {
        let mode = if scope.force { Mode::Force } else { Mode::Usual };
        let mut plans = Plans::from_iter(paths.iter().map(|path| (path.clone(), self.plan_path(path, scope, mode))));
        for path in paths {
            if let Some(file) = self.file_in_the_way(path, &plans) {
                let conflict =
                    Conflict::Failed(format!("{:?} is no longer a folder", file.file_name().unwrap_or_default()));
                plans.entry(path.clone()).and_modify(|plan| plan.leave(Some(conflict)));
            }
        }
        self.keep_moves_whole(paths, &mut plans, scope);
        plans
    }

    /// A file that was moved may leave its place only for its old one. If it stays, that may strand others in turn.
    fn keep_moves_whole(&self, paths: &[PathKey], plans: &mut Plans, scope: &Scope) {
        let mut staying = HashSet::new();
        loop {
            let arriving = HashSet::<_>::from_iter(plans.values().filter_map(|plan| Some(plan.wanted.kept()?.blob)));
            let is_stranded = |plan: &Plan| {
                let mut sources = plan.undone_segments().iter().flat_map(|segment| &segment.moved_from);
                sources.any(|source| plans.get(source).is_some_and(|there| there.conflict.is_some()))
                    || (!scope.force && plan.moves_away.iter().any(|blob| !arriving.contains(blob)))
            };
            let stranded =
                Vec::from_iter(paths.iter().filter(|path| is_stranded(&plans[*path]) && staying.insert(*path)));
            if stranded.is_empty() {
                break;
            }
            plans.extend(stranded.into_iter().map(|path| (path.clone(), self.plan_path(path, scope, Mode::KeepMoved))));
        }
        // While one end of a move is left alone, the other keeps its steps, even if it looks undone for now.
        let unfinished =
            paths.iter().map(|path| &plans[path]).flat_map(|plan| &plan.segments[..plan.segments.len() - plan.undone]);
        for source in Vec::from_iter(unfinished.flat_map(|segment| segment.moved_from.clone())) {
            if let Some(plan) = plans.get_mut(&source).filter(|plan| !plan.changes()) {
                plan.undone = 0;
            }
        }
    }

    /// What the user has put in the place of a folder that `path` would come back to.
    fn file_in_the_way<'a>(&self, path: &'a Path, plans: &Plans) -> Option<&'a Path> {
        plans.get(path).filter(|plan| plan.changes() && plan.now.is_absent())?;
        let nearest = path.ancestors().skip(1).find(|above| !self.folders.is_absent(above))?;
        let wanted = plans.get(nearest).map_or_else(|| self.present(nearest).ok(), |plan| Some(plan.wanted.clone()))?;
        wanted.body().map(|_| nearest)
    }

    /// Returns how many files that was.
    fn drop_held(&mut self, scope: &Scope) -> Result<usize> {
        let held =
            self.held().filter(|(path, overlaid)| scope.runs.contains(&overlaid.run) && is_chosen(path, &scope.paths));
        let mut dropped = 0;
        let held = held.map(|(path, overlaid)| (path.to_owned(), *overlaid, self.is_held_along(path, overlaid)));
        for (path, overlaid, is_along) in Vec::from_iter(held) {
            if !is_along {
                let version = self.keep_copy(&path, &self.held_entry(&overlaid)?)?;
                self.keep_version(&path, version, ReplacedBy::Dropped, None)?;
                dropped += usize::from(!self.present(&path).is_ok_and(|now| now.is_folder()));
            }
            self.stop_keeping(&path, self.held_commit(&path, &overlaid));
            self.end_hold(&path)?;
        }
        Ok(dropped)
    }

    /// Drops the steps that even `--force` could not undo, so that older runs can be undone.
    fn give_up(&mut self, scope: &Scope, undone: &Undone) -> Result<()> {
        if undone.left.iter().any(|(_, why)| matches!(why, Conflict::Failed(_))) {
            return Ok(());
        }
        let rest = self
            .event_log
            .steps
            .keys()
            .filter(|path| is_chosen(path, &scope.paths) && self.folders.root_of(path).is_some());
        for path in Vec::from_iter(rest.cloned()) {
            let (dropped, kept): (Vec<_>, Vec<_>) =
                self.event_log.steps[&path].iter().cloned().partition(|step| step.is_covered_by(&scope.runs));
            for step in &dropped {
                self.keep_version(&path, step.before.clone(), ReplacedBy::Agent, None)?;
            }
            if !dropped.is_empty() {
                self.record(&Event::Steps(path, kept))?;
            }
        }
        Ok(())
    }

    /// A run that still has steps is offered again all the same.
    fn mark_undone(&mut self, runs: &RangeInclusive<u64>) -> Result<()> {
        for (number, run) in
            Vec::from_iter(self.event_log.runs.range(runs.clone()).map(|(number, run)| (*number, *run)))
        {
            self.record(&Event::Run(number, Some(Run { is_undone: true, ..run })))?;
        }
        Ok(())
    }
}
