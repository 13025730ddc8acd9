//! The guest's changes as a patch, with one part for each file.

mod binary;
mod combine;
mod format;
mod hunks;

pub use format::{Omission, PatchFormat};
pub use hunks::{Hunk, LineDiff};

use super::entry::Entry;
use super::opened::MAX_SMALL;
use super::plan::merge_mode;
use super::{Change, ChangeKind, Changes, Shown};
use crate::mask::Visibility;
use rustix::fs::FileType;
use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

/// The unchanged lines around a hunk.
pub const CONTEXT: usize = 3;
/// A larger file is left out, unless it has only a new name or mode.
const MAX_PATCHED: u64 = 64 << 20;

/// A listed change, and if that is the end of a rename, its start.
#[derive(Clone, Copy)]
pub struct FileChange<'a> {
    pub change: &'a Change,
    pub source: Option<&'a Change>,
}

/// All that the guest did to one file, as one edit.
pub struct FilePatch {
    old_path: PathBuf,
    path: PathBuf,
    /// Before and after. They have no bytes if the content is the same.
    pub sides: [Option<Shown>; 2],
    has_same_content: bool,
    is_held: bool,
    is_masked: bool,
    context: usize,
}

impl FilePatch {
    fn has_content(&self) -> bool {
        self.has_same_content || self.sides.iter().flatten().all(|side| side.bytes.is_some() || !side.has_content())
    }

    /// Its lines, if it is an edit to a text file that stays where it is.
    pub fn line_diff(&self) -> Option<LineDiff<'_>> {
        let [old, new] = self.sides.each_ref().map(|side| side.as_ref().and_then(text));
        let is_plain = self.old_path == self.path && !self.is_masked && !self.is_held;
        is_plain.then_some(LineDiff::new(old?, new?, CONTEXT))
    }
}

fn text(side: &Shown) -> Option<&[u8]> {
    side.bytes.as_deref().filter(|bytes| side.kind() == FileType::RegularFile && !bytes.contains(&0))
}

/// Takes the two ends of each rename as one.
pub fn pair_renames(changes: &[Change]) -> Vec<FileChange<'_>> {
    let is_plain = |change: &Change, kind| change.kind == kind && !change.held && change.edits.len() == 1;
    let deleted = changes.iter().filter(|change| is_plain(change, ChangeKind::Deleted));
    let mut deleted = HashMap::<&Path, &Change>::from_iter(deleted.map(|change| (&*change.path, change)));
    let mut files = Vec::new();
    for change in changes {
        let is_same_file = |source: &&Change| {
            let [old, new] = [&source.edits[0][0], &change.edits[0][1]];
            old.body().is_some() && old.kind() == new.kind()
        };
        let sources = change.moved_from.iter().filter(|_| is_plain(change, ChangeKind::Added));
        let source = sources.filter_map(|path| deleted.get(&**path).copied()).find(is_same_file);
        if let Some(source) = source {
            deleted.remove(&*source.path);
        }
        files.push(FileChange { change, source });
    }
    let sources = HashSet::<&Path>::from_iter(files.iter().filter_map(|file| file.source).map(|source| &*source.path));
    files.retain(|file| !sources.contains(&*file.change.path));
    files
}

/// The guest's `edits`, which have the user's between them, as one. Where the user replaced the file by one that
/// cannot be compared with it, the edits before that no longer matter.
fn combine(mut edits: Vec<[Option<Shown>; 2]>) -> [Option<Shown>; 2] {
    fn texts(sides: &[Option<Shown>; 2]) -> Option<[&[u8]; 2]> {
        let [old, new] = sides.each_ref().map(|side| side.as_ref().map_or(Some(&[][..]), text));
        Some([old?, new?])
    }
    let follows = |pair: &[[Option<Shown>; 2]]| {
        pair[0][1].is_some() && pair[1][0].is_some() && pair.iter().all(|sides| texts(sides).is_some())
    };
    let start = edits.windows(2).rposition(|pair| !follows(pair)).map_or(0, |at| at + 1);
    let joined = &edits[start..];
    let old = (joined.len() > 1).then(|| {
        let bytes = combine::without_guests_edits(&Vec::from_iter(joined.iter().filter_map(texts)));
        let latest = joined.iter().rev().flat_map(|[old, new]| [new, old]).flatten().next()?;
        let modes = joined.iter().rev().filter_map(|[old, new]| old.as_ref().zip(new.as_ref()));
        let mode = modes.fold(latest.mode, |mode, (old, new)| merge_mode(new.mode, mode, old.mode));
        let is_guests_own = joined[0][0].is_none() && bytes.is_empty();
        (!is_guests_own).then_some(Shown { mode, bytes: Some(bytes) })
    });
    let [last_old, new] = edits.pop().unwrap_or_default();
    [old.unwrap_or(last_old), new]
}

impl Changes {
    pub fn file_patch(&self, FileChange { change, source }: FileChange<'_>) -> FilePatch {
        let recorder = &self.recorder;
        let path = &*change.path;
        let start = source.unwrap_or(change);
        let ends = start.edits.first().zip(change.edits.last()).map(|([before, _], [_, after])| [before, after]);
        let unchanged =
            ends.filter(|[before, after]| change.edits.len() == 1 && recorder.is_same_content(path, before, after));
        let contents = |change| combine(self.contents_within(change, MAX_PATCHED));
        let sides = match (unchanged, source) {
            (Some(ends), _) => ends.map(|end| Some(Shown { mode: end.mode()?, bytes: None })),
            (None, Some(source)) => {
                let ([old, _], [_, new]) = (contents(source), contents(change));
                [old, new]
            }
            (None, None) => contents(change),
        };
        FilePatch {
            old_path: start.path.clone(),
            path: path.into(),
            context: ends.map_or(CONTEXT, |[_, after]| self.fitting_context(path, after, &sides)),
            sides,
            has_same_content: unchanged.is_some(),
            is_held: change.held,
            is_masked: [start, change].iter().any(|end| recorder.visibility(&end.path) != Visibility::Shown),
        }
    }

    /// The most context that a later edit nearby has left as it was. The patch then fits the file with or without that.
    fn fitting_context(&self, path: &Path, after: &Entry, sides: &[Option<Shown>; 2]) -> usize {
        let recorder = &self.recorder;
        let fitting = || {
            let [old, new] = [text(sides[0].as_ref()?)?, text(sides[1].as_ref()?)?];
            let now = recorder.present(path).ok().filter(|now| !recorder.is_same_content(path, after, now))?;
            let now = recorder.read(path, &now, MAX_SMALL).ok()?;
            (1..=CONTEXT).rev().find(|context| LineDiff::new(old, new, *context).is_found_in(&now))
        };
        fitting().unwrap_or(CONTEXT)
    }
}
