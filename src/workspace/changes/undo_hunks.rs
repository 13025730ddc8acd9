//! `undo -p`: takes back some files of a run, and some hunks of others.
//!
//! A file's steps become two: one with the hunks that stay, and one with those that go. The second is then undone as
//! any step is, so it merges with the user's later edits, and a crash in between changes nothing.

use super::entry::{Body, Entry};
use super::outcome::Conflict;
use super::patch::{FileChange, FilePatch, Hunk, LineDiff};
use super::plan::{Mode, Plan, Plans, Segment};
use super::state::{ReplacedBy, Step};
use super::{Change, Changes, Event, Recorder, Runs, Scope, Undone};
use crate::path_key::PathKey;
use anyhow::Result;
use sbx_base::progress::Progress;
use std::collections::BTreeSet;
use std::path::PathBuf;

/// What the user has chosen to take back of one run.
#[derive(Default)]
pub struct Selection {
    whole: BTreeSet<PathKey>,
    parts: Vec<Part>,
}

struct Part {
    path: PathKey,
    /// The guest's edits as they were shown.
    edits: Vec<[Entry; 2]>,
    /// The file without any of them, and with those that stay.
    old: Entry,
    remaining: Entry,
}

impl Selection {
    pub fn add_file(&mut self, file: FileChange<'_>) {
        self.whole.extend(file.source.into_iter().chain([file.change]).map(|end| PathKey::from(&end.path)));
    }

    /// `hunks` are of `diff`, in order, and that is of `patch`. `with_mode` takes back the change of mode too.
    pub fn add_hunks(
        &mut self,
        change: &Change,
        patch: &FilePatch,
        diff: &LineDiff<'_>,
        hunks: &[Hunk],
        with_mode: bool,
    ) {
        let [Some(old), Some(new)] = &patch.sides else { return };
        let file = |mode, bytes| Entry::File { mode, body: Body::Bytes(bytes) };
        self.parts.push(Part {
            path: PathKey::from(&change.path),
            edits: change.edits.clone(),
            old: match &change.edits[..] {
                [[before, _]] => before.clone(),
                _ => file(old.mode, old.bytes.clone().unwrap_or_default()),
            },
            remaining: file(if with_mode { old.mode } else { new.mode }, diff.without(hunks)),
        });
    }
}

impl Changes {
    /// The changes of a run that can be undone one by one. A folder with changes in it cannot.
    pub fn selectable(&mut self, run: u64, paths: &[PathBuf]) -> Result<Vec<Change>> {
        // An open step would not look the same once it is closed.
        self.edit(|_| Ok(()))?;
        let listed = self.list(Runs::One(run));
        let has_more_inside = Vec::from_iter(listed.windows(2).map(|pair| pair[1].path.starts_with(&pair[0].path)));
        let is_selectable = |(at, change): &(usize, Change)| {
            super::is_chosen(&change.path, paths)
                && !change.held
                && self.recorder.rules.git_folder_of(&change.path).is_none()
                && has_more_inside.get(*at) != Some(&true)
        };
        Ok(listed.into_iter().enumerate().filter(is_selectable).map(|(_, change)| change).collect())
    }

    pub fn undo_selection(&mut self, run: u64, selection: Selection, progress: &dyn Progress) -> Result<Undone> {
        self.edit(|recorder| {
            let mut undone = Undone::default();
            if !selection.whole.is_empty() {
                let mut folders = recorder.folders_that_follow(&selection.whole);
                folders.retain(|folder| !recorder.held().any(|(path, _)| path.starts_with(&**folder)));
                let paths = selection.whole.into_iter().chain(folders).map(|path| path.0).collect();
                undone = recorder.undo(&Scope { runs: run..=run, paths, force: false }, progress)?;
            }
            recorder.sweep(selection.parts.iter().map(|part| &*part.path));
            let mut plans = Plans::new();
            for part in selection.parts {
                plans.insert(part.path.clone(), recorder.plan_part(run, &part)?);
            }
            recorder.carry_out(&mut plans, progress)?;
            for (path, plan) in plans {
                if plan.changes() {
                    undone.restored += 1;
                    undone.merged += usize::from(matches!(plan.wanted.body(), Some(Body::Bytes(_))));
                }
                undone.left.extend(plan.conflict.map(|conflict| (path.0, conflict)));
            }
            Ok(undone)
        })
    }
}

impl Recorder {
    /// Splits the path's steps, if the hunks can be taken back, and plans that.
    fn plan_part(&mut self, run: u64, Part { path, edits, old, remaining }: &Part) -> Result<Plan> {
        self.recognise_result(path)?;
        let mut steps = self.event_log.steps.get(path).cloned().unwrap_or_default();
        let segments = self.segments(path, &steps, &(run..=run));
        let ends = segments.first().zip(segments.last()).filter(|_| self.edits_of(path, &segments) == *edits);
        let Some((first, last)) = ends else {
            let conflict = Conflict::Failed("the agent has changed it again; look at it once more".into());
            return Ok(Plan { conflict: Some(conflict), ..Plan::new(Entry::Absent, Vec::new()) });
        };
        let places = first.steps.start..last.steps.end;
        let after = edits.last().map_or(&last.after, |[_, after]| after);
        let going = |before, at| Segment {
            before,
            after: after.clone(),
            steps: at..at + 1,
            checkout: None,
            moved_from: Vec::new(),
        };
        let trial = self.plan(path, vec![going(remaining.clone(), 0)], Mode::Usual);
        if trial.conflict.is_some() {
            return Ok(trial);
        }

        let replaced = &steps[places.clone()];
        for step in replaced {
            self.keep_version(path, step.before.clone(), ReplacedBy::Agent, None)?;
        }
        let is_unseen = replaced.iter().any(|step| step.is_unseen);
        let latest = Step { is_unseen, moved_from: None, ..steps[places.end - 1].clone() };
        let middle = self.keep_copy(path, remaining)?;
        let mut split = Vec::new();
        if !self.is_same(path, old, remaining) {
            let before = self.keep_copy(path, old)?;
            split.push(Step { before, after: middle.clone(), stamp: None, ..latest.clone() });
        }
        let segment = going(Entry::from(&middle), places.start + split.len());
        split.push(Step { before: middle, after: self.keep_copy(path, after)?, ..latest });
        steps.splice(places, split);
        self.record(&Event::Steps(path.clone(), steps))?;
        self.withdraw_approval(path);
        Ok(self.plan(path, vec![segment], Mode::Usual))
    }
}
