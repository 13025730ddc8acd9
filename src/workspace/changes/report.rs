//! What the guest changed, as a list for the user.

use super::entry::{Body, Entry, Shown};
use super::held::Candidate;
use super::opened::MAX_SMALL;
use super::plan::Segment;
use super::{HeldCommits, OverlayEntry, Recorder, migrate};
use crate::guard::git_file::{GitFile, classify};
use crate::mask::{Replacement, Visibility};
use crate::path_key::PathKey;
use crate::rooted_dirs::RootedDirs;
use anyhow::{Result, ensure};
use rustix::fs::FileType;
use sbx_base::path::normalise;
use sbx_base::time::Timestamp;
use sbx_base::versioned_file;
use sbx_secret_scan::FileKind;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// One sandbox's changes, locked against other commands.
pub struct Changes {
    pub recorder: Recorder,
    /// The file server of an older sbx is still writing the record, so it can only be read.
    pub is_read_only: bool,
    _lock: std::fs::File,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Runs {
    Current,
    /// The last that changed anything.
    Latest,
    One(u64),
    All,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ChangeKind {
    Added,
    Modified,
    Deleted,
}

pub struct Change {
    pub path: PathBuf,
    pub kind: ChangeKind,
    pub held: bool,
    pub flagged: bool,
    /// Git's own bookkeeping, which undo covers but nobody wants to read.
    pub is_in_git_folder: bool,
    /// Each before and after. There are several if the user edited the path between them.
    pub(super) edits: Vec<[Entry; 2]>,
    pub(super) overlaid: Option<OverlayEntry>,
    /// Where the guest found the files that it has moved here.
    pub(super) moved_from: Vec<PathKey>,
}

impl Recorder {
    /// Before and after each segment that changed anything.
    pub(super) fn edits_of(&self, path: &Path, segments: &[Segment]) -> Vec<[Entry; 2]> {
        let changing = segments.iter().filter(|segment| !self.is_same(path, &segment.before, &segment.after));
        changing.map(|segment| [segment.before.clone(), segment.after.clone()]).collect()
    }

    pub(super) fn held_entry(&self, overlaid: &OverlayEntry) -> rustix::io::Result<Entry> {
        let Some(object) = overlaid.object else { return Ok(Entry::Absent) };
        Ok(Entry::File { mode: self.blob_store.open(object)?.metadata()?.mode, body: Body::Stored(object) })
    }
}

impl Changes {
    /// It reaches only `folders`, which are those that the guest can write, whatever the event log says.
    ///
    /// `is_served` says whether a file server runs. It is asked only if the record has an older format.
    pub fn open(folder: &Path, folders: RootedDirs, is_served: impl FnOnce() -> bool) -> Result<Self> {
        let lock = versioned_file::lock_folder(folder, || ())?;
        let is_read_only = migrate::is_needed(folder) && is_served();
        let mut recorder =
            if is_read_only { migrate::convert(folder, folders)? } else { Recorder::open(folder, folders)? };
        recorder.event_log.is_users = true;
        Ok(Self { recorder, is_read_only, _lock: lock })
    }

    /// Whether the record in `folder` has an older format.
    pub fn is_outdated(folder: &Path) -> bool {
        migrate::is_needed(folder)
    }

    /// Does `work` while the guest can change nothing.
    pub(super) fn edit<T>(&mut self, work: impl FnOnce(&mut Recorder) -> Result<T>) -> Result<T> {
        ensure!(!self.is_read_only, "an older sbx still runs this sandbox");
        self.recorder.locked(|recorder| {
            recorder.close_all_steps()?;
            work(recorder)
        })
    }

    /// Lends the recorder to work that is recorded as the guest's, while the guest itself can change nothing.
    pub(crate) fn lend_as_guest(self, work: impl FnOnce(Recorder) -> (Recorder, Result<()>)) -> Result<()> {
        let Self { mut recorder, is_read_only, _lock } = self;
        ensure!(!is_read_only, "an older sbx still runs this sandbox");
        recorder.event_log.is_users = false;
        recorder.lock()?;
        let (mut recorder, done) = work(recorder);
        recorder.unlock();
        done
    }

    /// Whether there is nothing to undo, to apply or to bring back.
    pub fn is_empty(&self) -> bool {
        let event_log = &self.recorder.event_log;
        event_log.steps.is_empty() && event_log.versions.is_empty() && self.recorder.held().next().is_none()
    }

    /// Whether the guest may have made what is at `path`, or moved a folder with that in it.
    pub fn has_touched(&self, path: &Path) -> bool {
        path.ancestors().any(|part| self.recorder.event_log.steps.contains_key(part))
    }

    /// The runs with something to undo at or beneath `paths`, or anywhere if there are none.
    pub fn runs_with_steps(&self, paths: &[PathBuf]) -> BTreeSet<u64> {
        let steps =
            self.recorder.event_log.steps.iter().flat_map(|(path, steps)| {
                steps.iter().filter(|step| !step.is_accepted).map(|step| (&**path, step.run))
            });
        let all = steps.chain(self.recorder.held().map(|(path, overlaid)| (path, overlaid.run)));
        all.filter(|(path, _)| is_chosen(path, paths) && self.recorder.folders.root_of(path).is_some())
            .map(|(_, run)| run)
            .collect()
    }

    /// The last run before `end` that changed anything there. One that only looked, with `git status` say, did not.
    pub fn last_run_with_changes(&self, end: u64, paths: &[PathBuf]) -> Option<u64> {
        let is_held_in =
            |run| self.recorder.held().any(|(path, overlaid)| overlaid.run == run && is_chosen(path, paths));
        let has_landed = |run| self.landed(&(run..=run)).any(|change| is_chosen(&change.path, paths));
        self.runs_with_steps(paths).range(..end).rev().copied().find(|run| is_held_in(*run) || has_landed(*run))
    }

    pub fn range(&self, runs: Runs) -> RangeInclusive<u64> {
        let current = self.recorder.event_log.run;
        let run = match runs {
            Runs::All => return 0..=current,
            Runs::Current => current,
            Runs::Latest => self.last_run_with_changes(u64::MAX, &[]).unwrap_or(current),
            Runs::One(run) => run,
        };
        run..=run
    }

    /// The outer `None` is for a run that is not kept.
    pub fn started(&self, run: u64) -> Option<Option<Timestamp>> {
        let known = self.recorder.event_log.runs.get(&run).map(|run| run.started);
        known.or_else(|| self.runs_with_steps(&[]).contains(&run).then_some(None))
    }

    fn landed(&self, runs: &RangeInclusive<u64>) -> impl Iterator<Item = Change> {
        let recorder = &self.recorder;
        let reachable = recorder.event_log.steps.iter().filter(|(path, _)| recorder.folders.root_of(path).is_some());
        reachable.filter_map(move |(path, steps)| {
            steps.iter().find(|step| step.is_covered_by(runs))?;
            let is_bookkeeping = match classify(&recorder.rules, path) {
                None | Some((_, GitFile::Other)) => false,
                Some((_, GitFile::Ref | GitFile::Index | GitFile::Reftable)) => {
                    steps.iter().any(|step| step.before.is_folder() || step.after.is_folder())
                }
                Some((_, GitFile::Reflog)) => !path.ends_with("stash"),
                Some(_) => true,
            };
            let is_link = steps.last().is_some_and(|last| last.after.kind() == Some(FileType::Symlink));
            // A hidden folder that went with the one around it is one change.
            let is_carried =
                |path: &Path| recorder.event_log.last_step(path).is_some_and(|it| it.is_unseen && it.after.is_folder());
            let is_apart = |folder: &Path| is_carried(folder) || recorder.rules.scan.guest_only.contains(folder);
            if (is_bookkeeping && !is_link) || path.ancestors().skip(1).any(is_apart) {
                return None;
            }
            let segments = recorder.segments(path, steps, runs);
            let edits = recorder.edits_of(path, &segments);
            // The user may have taken it back already.
            if let ([[before, _]], Ok(now)) = (&edits[..], recorder.present_as_spelled(path))
                && recorder.is_same(path, before, &now)
            {
                return None;
            }
            let moved_from = segments.into_iter().flat_map(|segment| segment.moved_from).collect();
            Some(Change { moved_from, ..self.change(path, edits, None)? })
        })
    }

    fn held_change(&self, path: &Path, overlaid: &OverlayEntry) -> Option<Change> {
        let recorder = &self.recorder;
        if recorder.is_held_along(path, overlaid) {
            return None;
        }
        // If the host's side cannot be read, the change is listed all the same.
        let now = recorder.present(path).unwrap_or(Entry::Absent);
        let ours = recorder.held_entry(overlaid).ok()?;
        // A folder stays for what is in it, and that is listed by itself, if it is not hidden.
        if (now.is_folder() && ours.is_absent()) || recorder.is_same(path, &now, &ours) {
            return None;
        }
        let seen = match (overlaid.origin.copy, overlaid.origin.stamp) {
            _ if recorder.is_of_commits(path, overlaid) => now,
            (Some(copy), Some(stamp)) => Entry::File { mode: stamp.mode(), body: Body::Stored(copy) },
            (Some(placeholder), None) => {
                Entry::File { mode: ours.mode().unwrap_or(0o100600), body: Body::Stored(placeholder) }
            }
            (None, None) if recorder.visibility(path) == Visibility::Shown && !ours.is_absent() => Entry::Absent,
            (None, _) => now,
        };
        self.change(path, vec![[seen, ours]], Some(*overlaid))
    }

    /// In order of path. What is held is listed from whichever run it is.
    pub fn list(&self, runs: Runs) -> Vec<Change> {
        let held = self.recorder.held().filter(|(path, _)| self.recorder.folders.root_of(path).is_some());
        let runs = self.range(runs);
        let all = self.landed(&runs).chain(held.filter_map(|(path, overlaid)| self.held_change(path, overlaid)));
        in_order(all)
    }

    /// The same, without what is held.
    pub(super) fn list_landed(&self, runs: Runs) -> Vec<Change> {
        in_order(self.landed(&self.range(runs)))
    }

    /// Whether a run before this one has changed a file at or beneath `paths`.
    pub fn has_earlier_changes(&self, run: u64, paths: &[PathBuf]) -> bool {
        let is_wanted = |change: Change| !change.is_in_git_folder && is_chosen(&change.path, paths);
        run.checked_sub(1).is_some_and(|last| self.landed(&(0..=last)).any(is_wanted))
    }

    fn change(&self, path: &Path, edits: Vec<[Entry; 2]>, overlaid: Option<OverlayEntry>) -> Option<Change> {
        let Recorder { rules, folders, .. } = &self.recorder;
        let first = &edits.first()?[0];
        let last = &edits.last()?[1];
        let held = overlaid.is_some();
        let kind = match (first, last) {
            (_, Entry::Absent) => ChangeKind::Deleted,
            (Entry::Absent, _) => ChangeKind::Added,
            _ => ChangeKind::Modified,
        };
        let is_in_git_folder = !held
            && rules.git_folder_of(path).is_some_and(|folder| folder != path || first.is_folder() || last.is_folder());
        let leaves = || {
            let target = self.recorder.read(path, last, 0).unwrap_or_default();
            let target = path.with_file_name("").join(OsStr::from_bytes(&target));
            folders.root_of(&target.canonicalize().unwrap_or_else(|_| normalise(&target))).is_none()
        };
        let is_unguarded =
            || !rules.scan.settings.guard && rules.guards(folders, path, FileType::RegularFile).is_some();
        let flagged = kind != ChangeKind::Deleted
            && ((!is_in_git_folder
                && (rules.flags(folders, path) || is_unguarded())
                && !(kind == ChangeKind::Added && self.is_worktree_copy(path)))
                || (last.kind() == Some(FileType::Symlink) && leaves()));
        let is_in_git_folder = is_in_git_folder && !flagged;
        Some(Change {
            path: path.into(),
            kind,
            held,
            flagged,
            is_in_git_folder,
            edits,
            overlaid,
            moved_from: Vec::new(),
        })
    }

    /// Whether this is a new worktree's copy of a file in the share, which is either the user's or flagged itself.
    fn is_worktree_copy(&self, path: &Path) -> bool {
        let folders = &self.recorder.folders;
        let is_worktree = |top: &&Path| {
            folders.read(&top.join(".git"), 4096).is_ok() && self.recorder.is_guests_own(&top.join(".git"))
        };
        let original = || {
            Some(folders.root_of(path)?.0.join(path.strip_prefix(path.ancestors().skip(1).find(is_worktree)?).ok()?))
        };
        original().is_some_and(|original| {
            original != path
                && folders.read(&original, MAX_SMALL).is_ok_and(|bytes| folders.read(path, MAX_SMALL) == Ok(bytes))
        })
    }

    /// What is held at `path` now.
    pub fn held_at(&self, path: &Path) -> Option<Change> {
        self.held_change(path, &self.recorder.hold_at(path)?)
    }

    pub fn is_of_commits(&self, change: &Change) -> bool {
        change.overlaid.is_some_and(|held| self.recorder.is_of_commits(&change.path, &held))
    }

    /// What a held branch or `HEAD` would bring.
    pub fn commits(&self, change: &Change) -> Option<HeldCommits> {
        self.recorder.describe_commits(&change.path, &change.overlaid.filter(|_| self.is_of_commits(change))?)
    }

    /// The files that a held trigger would run, and that are there although the user has not committed them so.
    pub fn newly_run(&self, change: &Change, shown: &Shown) -> Vec<PathBuf> {
        let version = Candidate { mode: shown.mode, bytes: shown.bytes.as_deref().unwrap_or_default() };
        self.recorder.unapproved_among(&self.recorder.newly_run_by(&change.path, version))
    }

    /// Before and after each of the guest's edits, without what was hidden from it.
    pub fn contents(&self, change: &Change) -> Vec<[Option<Shown>; 2]> {
        self.contents_within(change, MAX_SMALL)
    }

    pub(super) fn contents_within(&self, change: &Change, limit: u64) -> Vec<[Option<Shown>; 2]> {
        let recorder = &self.recorder;
        let path = &*change.path;
        let kind = FileKind::of(path);
        let visibility = recorder.visibility(path);
        let origin = change.overlaid.map(|overlaid| overlaid.origin).unwrap_or_default();
        let is_unseen = recorder.event_log.steps.get(path).is_some_and(|steps| steps.iter().any(|step| step.is_unseen));
        let is_gone = change.kind == ChangeKind::Deleted && !change.held;
        let how = match (origin.replacement, &visibility) {
            (Some(how), _) | (None, &Visibility::Replaced(how, _)) => {
                Some(how).filter(|how| *how != Replacement::Staged)
            }
            _ => None,
        };
        let show = |entry: &Entry| {
            let is_guests =
                change.overlaid.is_some_and(|overlaid| overlaid.object.map(Body::Stored).as_ref() == entry.body());
            let is_placeholder = origin.stamp.is_none() && matches!(entry.body(), Some(Body::Stored(_)));
            let is_file = matches!(entry.kind(), Some(FileType::RegularFile | FileType::Symlink));
            let bytes = recorder.read(path, entry, limit).ok().filter(|_| is_file).and_then(|bytes| match how {
                _ if is_guests || is_placeholder => Some(bytes),
                Some(how) => recorder.masks().redact(how, &bytes),
                None if visibility != Visibility::Shown => None,
                // It may have gone with its folder, unseen.
                None if (is_unseen || is_gone) && kind.holds_credential(&bytes) => None,
                None => Some(bytes),
            });
            Some(Shown { mode: entry.mode()?, bytes })
        };
        let show_both = |[before, after]: &[Entry; 2]| match after.kept() {
            // The guest only moved it, so there is no copy without the user's lines.
            Some(content) if self.recorder.has_later_edits(content.blob) => {
                [show(before), after.mode().map(|mode| Shown { mode, bytes: None })]
            }
            _ => [show(before), show(after)],
        };
        change.edits.iter().map(show_both).collect()
    }
}

/// By path, without the folders that only came or went with what is in them.
fn in_order(all: impl Iterator<Item = Change>) -> Vec<Change> {
    let by_path = BTreeMap::from_iter(all.map(|change| (change.path.clone(), change)));
    let mut changes = Vec::<Change>::new();
    for change in by_path.into_values().rev() {
        let holds_others = changes.last().is_some_and(|next| next.path.starts_with(&change.path));
        let is_folder = change.edits.iter().flatten().any(Entry::is_folder);
        if !(holds_others && is_folder && change.kind != ChangeKind::Modified) {
            changes.push(change);
        }
    }
    changes.reverse();
    changes
}

pub fn is_chosen(path: &Path, paths: &[PathBuf]) -> bool {
    paths.is_empty() || paths.iter().any(|chosen| path.starts_with(chosen))
}
