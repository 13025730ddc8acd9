//! `accept`: marks steps, so that `diff` and `undo` pass over them.
//!
//! The steps themselves stay. They hold the old versions, and they tell the guard and the masks what the guest wrote.
//! A path is accepted as it is now, whichever runs changed it, so its accepted steps always come before the others.

use super::event_log::beneath;
use super::report::is_chosen;
use super::state::Step;
use super::{Changes, Event, Recorder, Runs};
use crate::git::common_folder;
use crate::path_key::PathKey;
use anyhow::Result;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

#[derive(Debug, PartialEq)]
pub struct Accepted {
    /// As `diff --all` listed them.
    pub files: usize,
    /// Whether commits, or other changes in git's own folders, are among them.
    pub has_git_changes: bool,
}

impl Changes {
    /// Accepts what has landed at or beneath `paths`, or anywhere if there are none. What is held stays held.
    pub fn accept(&mut self, paths: &[PathBuf]) -> Result<Accepted> {
        let [files, in_git] = self.count_landed();
        self.edit(|recorder| recorder.accept(&recorder.with_dependants(paths)))?;
        let [files_left, mut in_git_left] = self.count_landed();
        // With its last file, the user has accepted all that a commit has.
        if files > 0 && files_left == 0 && !paths.is_empty() {
            self.edit(|recorder| {
                let in_git = recorder.pending().filter(|path| recorder.rules.git_folder_of(path).is_some());
                recorder.accept(&in_git.cloned().collect())
            })?;
            in_git_left = 0;
        }
        Ok(Accepted { files: files.saturating_sub(files_left), has_git_changes: in_git_left < in_git })
    }

    /// The changes to files, and those in git's own folders.
    fn count_landed(&self) -> [usize; 2] {
        let landed = self.list_landed(Runs::All);
        let in_git = landed.iter().filter(|change| change.is_in_git_folder).count();
        [landed.len() - in_git, in_git]
    }
}

impl Recorder {
    /// The paths that have a step which is not accepted.
    fn pending(&self) -> impl Iterator<Item = &PathKey> {
        let paths = self.event_log.steps.keys();
        paths.filter(|path| self.pending_steps(path).next().is_some() && self.folders.root_of(path).is_some())
    }

    fn pending_steps(&self, path: &Path) -> impl DoubleEndedIterator<Item = &Step> {
        self.event_log.steps.get(path).into_iter().flatten().filter(|step| !step.is_accepted)
    }

    /// The pending paths among `paths`, and those that make no sense without them.
    fn with_dependants(&self, paths: &[PathBuf]) -> BTreeSet<PathKey> {
        // A branch, `HEAD` and the index are undone together.
        let whole = |path: &PathBuf| self.rules.git_folder_of(path).map_or(&**path, common_folder).to_owned();
        let paths = Vec::from_iter(paths.iter().map(whole));
        let mut chosen = BTreeSet::from_iter(self.pending().filter(|path| is_chosen(path, &paths)).cloned());
        let is_vacated = |path: &Path| self.pending_steps(path).next_back().is_some_and(|last| last.after.is_absent());
        let mut renames = Vec::new();
        for path in self.pending() {
            let sources = self.pending_steps(path).filter_map(|step| step.moved_from.as_ref());
            renames.extend(sources.filter(|source| is_vacated(source)).map(|source| [source, path]));
        }
        // A file that was renamed twice is a chain of these.
        loop {
            let ends = Vec::from_iter(renames.extract_if(.., |ends| ends.iter().any(|end| chosen.contains(*end))));
            if ends.is_empty() {
                break;
            }
            chosen.extend(ends.into_iter().flatten().cloned());
        }
        let folders = self.folders_that_follow(&chosen);
        chosen.extend(folders);
        // A file that stays needs the folders that the guest made for it.
        let remaining = chosen.iter().filter(|path| !is_vacated(path));
        let above = BTreeSet::from_iter(remaining.flat_map(|path| path.ancestors().skip(1)));
        let is_new = |folder: &&Path| self.pending_steps(folder).next().is_some_and(|first| !first.before.is_folder());
        let new_folders = Vec::from_iter(above.into_iter().filter(is_new).map(PathKey::from));
        chosen.extend(new_folders);
        chosen
    }

    /// The folders above `chosen` that the guest made or removed, and in which nothing else is pending.
    pub(super) fn folders_that_follow(&self, chosen: &BTreeSet<PathKey>) -> BTreeSet<PathKey> {
        let above = BTreeSet::from_iter(chosen.iter().flat_map(|path| path.ancestors().skip(1)));
        let mut following = BTreeSet::<PathKey>::new();
        for folder in above.into_iter().rev() {
            let first = self.pending_steps(folder).next();
            let last = self.pending_steps(folder).next_back();
            let comes_or_goes = first.zip(last).is_some_and(|(first, last)| first.before.kind() != last.after.kind());
            let is_settled = |path: &PathKey| {
                **path == *folder
                    || chosen.contains(path)
                    || following.contains(path)
                    || self.pending_steps(path).next().is_none()
            };
            if comes_or_goes && beneath(&self.event_log.steps, folder).all(|(path, _)| is_settled(path)) {
                following.insert(folder.into());
            }
        }
        following
    }

    fn accept(&mut self, paths: &BTreeSet<PathKey>) -> Result<()> {
        for path in paths {
            let steps = self.event_log.steps.get(path).into_iter().flatten();
            let steps = steps.map(|step| Step { is_accepted: true, ..step.clone() }).collect();
            self.record(&Event::Steps(path.clone(), steps))?;
        }
        Ok(())
    }
}
