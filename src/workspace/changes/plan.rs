//! Works out what a path is to become: the guest's changes, applied backwards to what is there now.

use super::Recorder;
use super::entry::{Body, Entry};
use super::opened::MAX_SMALL;
use super::outcome::Conflict;
use super::state::{BlobId, Checkout, Step};
use crate::git::text_merge::{self, Syntax};
use crate::guard::git_file::{GitFile, classify};
use crate::path_key::PathKey;
use rustix::fs::FileType;
use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};
use std::path::Path;

/// Steps that follow one another with nobody else's change between them, taken as one.
#[derive(Clone, Debug)]
pub struct Segment {
    pub before: Entry,
    pub after: Entry,
    /// Its places among the path's steps.
    pub steps: Range<usize>,
    pub checkout: Option<Checkout>,
    pub moved_from: Vec<PathKey>,
}

pub type Plans = BTreeMap<PathKey, Plan>;

pub struct Plan {
    pub now: Entry,
    pub wanted: Entry,
    /// Oldest first.
    pub segments: Vec<Segment>,
    /// How many of the newest segments `wanted` takes back.
    pub undone: usize,
    /// What keeps the others.
    pub conflict: Option<Conflict>,
    /// Whether the user would call it a change.
    pub is_counted: bool,
    /// It is a ref that returns with its `packed-refs`, and needs no file.
    pub comes_packed: bool,
    /// The moved files with later edits of the user's that `wanted` takes away from here.
    pub moves_away: Vec<BlobId>,
}

impl Plan {
    pub fn new(now: Entry, segments: Vec<Segment>) -> Self {
        Self {
            wanted: now.clone(),
            now,
            segments,
            undone: 0,
            conflict: None,
            is_counted: true,
            comes_packed: false,
            moves_away: Vec::new(),
        }
    }

    /// For a path that has no steps, and may have to change with others that do.
    pub fn of_present(recorder: &Recorder, path: &Path) -> Self {
        Self { is_counted: false, ..Self::new(recorder.present(path).unwrap_or(Entry::Absent), Vec::new()) }
    }

    pub fn changes(&self) -> bool {
        self.wanted != self.now
    }

    pub fn was_absent(&self) -> bool {
        self.segments.first().is_some_and(|first| first.before.is_absent())
    }

    pub fn is_about_a_folder(&self) -> bool {
        let states = self.segments.iter().flat_map(|segment| [&segment.before, &segment.after]);
        !self.segments.is_empty()
            && states.chain([&self.now, &self.wanted]).all(|state| state.is_folder() || state.is_absent())
    }

    /// The path stays as it is, and so do its steps.
    pub fn leave(&mut self, conflict: Option<Conflict>) {
        self.wanted = self.now.clone();
        self.undone = 0;
        self.conflict = conflict;
        self.moves_away.clear();
    }

    /// The path stays as it is, and there is nothing more to undo.
    pub fn dismiss(&mut self) {
        self.wanted = self.now.clone();
        self.undone = self.segments.len();
        self.conflict = None;
    }

    pub fn undone_segments(&self) -> &[Segment] {
        &self.segments[self.segments.len() - self.undone..]
    }

    /// The places of the steps that are taken back.
    pub fn undone_steps(&self) -> Range<usize> {
        let undone = self.undone_segments();
        undone.first().zip(undone.last()).map_or(0..0, |(first, last)| first.steps.start..last.steps.end)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    /// A file that the guest only moved goes back with the user's later edits.
    Usual,
    /// It has nowhere to go, so it stays.
    KeepMoved,
    Force,
}

/// `now`, with each permission that differs between `from` and `to` set as in `to`.
pub fn merge_mode(from: u16, now: u16, to: u16) -> u16 {
    let changed = (from ^ to) & 0o7777;
    (now & !changed) | (to & changed)
}

impl Recorder {
    /// What the guest did to `path` in these runs.
    pub(super) fn segments(&self, path: &Path, steps: &[Step], runs: &RangeInclusive<u64>) -> Vec<Segment> {
        let mut segments: Vec<Segment> = Vec::new();
        for (at, step) in steps.iter().enumerate().filter(|(_, step)| step.is_covered_by(runs)) {
            let before = self.with_backup(&step.before);
            let after = if step.is_open { self.present_as_spelled(path).ok() } else { None }
                .unwrap_or_else(|| (&step.after).into());
            match segments.last_mut() {
                Some(last) if self.is_same(path, &last.after, &before) => {
                    last.after = after;
                    last.steps.end = at + 1;
                    last.moved_from.extend(step.moved_from.clone());
                    if let Some((whole, latest)) = last.checkout.as_mut().zip(step.checkout.as_ref()) {
                        whole.commit_after.clone_from(&latest.commit_after);
                    }
                }
                _ => segments.push(Segment {
                    before,
                    after,
                    steps: at..at + 1,
                    checkout: step.checkout.as_deref().cloned(),
                    moved_from: Vec::from_iter(step.moved_from.clone()),
                }),
            }
        }
        segments
    }

    pub(super) fn syntax(&self, path: &Path) -> Option<Syntax> {
        match classify(&self.rules, path) {
            None => Some(Syntax::Text),
            Some(_) if path.ends_with("config") || path.ends_with("config.worktree") => Some(Syntax::GitConfig),
            Some((_, GitFile::Other)) => Some(Syntax::Text),
            Some(_) => None,
        }
    }

    /// Takes back as many of the newest segments as it can.
    pub(super) fn plan(&self, path: &Path, segments: Vec<Segment>, mode: Mode) -> Plan {
        let now = match self.present_as_spelled(path) {
            Ok(now) => now,
            Err(error) => return Plan { conflict: Some(error.into()), ..Plan::new(Entry::Absent, segments) },
        };
        let mut plan = Plan::new(now, segments);
        for segment in plan.segments.iter().rev() {
            let moved_in = segment.after.kept().map(|content| content.blob).filter(|blob| {
                segment.before.kept().is_none_or(|before| before.blob != *blob) && self.has_later_edits(*blob)
            });
            let reversed = match self.reverse(path, segment, &plan.wanted) {
                Ok(entry)
                    if mode == Mode::KeepMoved
                        && entry != plan.wanted
                        && (moved_in.is_some() || !segment.moved_from.is_empty()) =>
                {
                    Err(Conflict::CannotMoveBack)
                }
                // That would take the user's commits off their branch.
                Err(Conflict::Moved) => Err(Conflict::Moved),
                Err(_) if mode == Mode::Force => Ok(segment.before.clone()),
                other => other,
            };
            match reversed.and_then(|entry| if self.is_available(&entry) { Ok(entry) } else { Err(Conflict::NoCopy) }) {
                Ok(entry) => {
                    plan.moves_away.extend(moved_in.filter(|_| entry != plan.wanted));
                    plan.wanted = entry;
                    plan.conflict = None;
                }
                // An older version may have a copy.
                Err(Conflict::NoCopy) if mode == Mode::Force => plan.conflict = Some(Conflict::NoCopy),
                Err(conflict) => {
                    plan.conflict = Some(conflict);
                    break;
                }
            }
            plan.undone += 1;
        }
        if plan.changes() && self.is_same(path, &plan.wanted, &plan.now) {
            plan.wanted = plan.now.clone();
        }
        plan
    }

    fn reverse(&self, path: &Path, Segment { before, after, .. }: &Segment, now: &Entry) -> Result<Entry, Conflict> {
        let same = |a, b| self.is_same_content(path, a, b);
        match (before, after, now) {
            (Entry::Folder { mode: old }, Entry::Folder { mode: new }, Entry::Folder { mode }) => {
                Ok(Entry::Folder { mode: merge_mode(*new, *mode, *old) })
            }
            (Entry::Folder { .. }, Entry::Folder { .. }, _) => Ok(now.clone()),
            (Entry::File { mode: old, body: old_body }, Entry::File { mode: new, .. }, Entry::File { mode, body })
                if before.kind() == after.kind() && after.kind() == now.kind() =>
            {
                let body = match () {
                    () if same(before, after) => body.clone(),
                    () if same(now, after) => old_body.clone(),
                    () if same(now, before) => body.clone(),
                    () => Body::Bytes(self.merge(path, after, now, before).ok_or(Conflict::Edited)?),
                };
                Ok(Entry::File { mode: merge_mode(*new, *mode, *old), body })
            }
            _ if same(now, before) || same(before, after) => Ok(now.clone()),
            _ if same(now, after) => Ok(before.clone()),
            // An undo that was killed may have removed the one and not yet made the other.
            (_, _, Entry::Absent) if before.kind() != after.kind() => Ok(before.clone()),
            (_, _, Entry::Absent) => Err(Conflict::Deleted),
            (_, _, Entry::Ref(_)) => Err(Conflict::Moved),
            _ => Err(Conflict::Edited),
        }
    }

    /// `ours`, with the change from `base` to `theirs`.
    fn merge(&self, path: &Path, base: &Entry, ours: &Entry, theirs: &Entry) -> Option<Vec<u8>> {
        let syntax = self.syntax(path).filter(|_| ours.kind() == Some(FileType::RegularFile))?;
        let read = |entry| self.read(path, entry, MAX_SMALL).ok();
        text_merge::lines(&read(base)?, &read(ours)?, &read(theirs)?, syntax)
    }
}
