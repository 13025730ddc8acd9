//! Undoes the guest's changes to an index entry by entry, and never so that it would stage the reverse of a commit.

use super::objects::Objects;
use crate::changes::Recorder;
use crate::changes::entry::{Body, Entry};
use crate::changes::plan::Plan;
use crate::git::refs::id_of;
use crate::git::{Files, Index, MAX_FILE, Staged};
use gix::bstr::BString;
use std::collections::{BTreeSet, HashSet};
use std::path::Path;

/// The commit that a worktree is on.
pub struct Heads {
    pub now: Option<String>,
    pub wanted: Option<String>,
    /// Those that the guest has moved it from.
    pub earlier: Vec<String>,
}

fn differing<'a>(a: &'a Files, b: &'a Files) -> BTreeSet<&'a BString> {
    a.keys().chain(b.keys()).filter(|path| a.get(*path) != b.get(*path)).collect()
}

/// A commit has no flags to compare.
fn is_same(a: Option<&Vec<Staged>>, b: Option<&Vec<Staged>>) -> bool {
    let content = |entries: &Vec<Staged>| {
        Vec::from_iter(entries.iter().map(|entry| (entry.id, entry.mode, entry.flags.stage_raw())))
    };
    a.map(content) == b.map(content)
}

fn set(files: &mut Files, path: &BString, entries: Option<&Vec<Staged>>) {
    match entries {
        Some(entries) => files.insert(path.clone(), entries.clone()),
        None => files.remove(path),
    };
}

pub struct Staging {
    pub wanted: Entry,
    /// The paths that the user has staged anew, on top of the guest's change.
    pub conflicts: Vec<String>,
    /// Whether one of them also differs between the two commits. If `HEAD` moved, the next commit would revert that.
    pub pins_head: bool,
    /// What the guest put in the index that was not committed then, and is going to stay committed.
    pub checked_out: Vec<(BString, gix::ObjectId)>,
}

/// The commit on which the guest made its own, as far as `head`. That is `head` itself if it made none.
fn base_of(objects: &mut Objects, head: Option<&str>, made_objects: &HashSet<gix::ObjectId>) -> Option<String> {
    let mut commit = head?.to_owned();
    // A guest can forge a commit that is its own parent.
    for _ in 0..made_objects.len() {
        if !made_objects.contains(&id_of(&commit)?) {
            break;
        }
        commit = objects.first_parent(&commit)?;
    }
    Some(commit)
}

/// `None` if an index or a commit cannot be read.
pub fn undo_entries(
    recorder: &Recorder,
    objects: &mut Objects,
    path: &Path,
    plan: &Plan,
    heads: &Heads,
    made_objects: &HashSet<gix::ObjectId>,
    force: bool,
) -> Option<Staging> {
    let hash = objects.hash;
    let parse = |entry: &Entry| match entry {
        Entry::Absent => Some(Index::empty(hash)),
        _ => recorder.parse_index(path, &recorder.read(path, entry, MAX_FILE).ok()?),
    };
    // One that the guest deleted comes back whole.
    let deletion = plan.segments.last().filter(|last| last.after.is_absent() && plan.now.is_absent());
    let start = deletion.map_or(&plan.now, |deletion| &deletion.before).clone();
    let mut index = parse(&start)?;
    let unchanged = index.files.clone();
    let head_now = objects.files(heads.now.as_deref())?;
    let head_wanted = objects.files(heads.wanted.as_deref())?;
    let earlier = Vec::from_iter(heads.earlier.iter().filter_map(|commit| objects.files(Some(commit))));
    let mut conflicts = BTreeSet::new();
    let mut resolved = BTreeSet::new();
    let mut checked_out = Vec::new();

    for segment in plan.segments.iter().rev().skip(usize::from(deletion.is_some())) {
        let before = parse(&segment.before)?.files;
        // If there is no copy of what the guest left, what it committed is the most that is known.
        let after = parse(&segment.after).map_or_else(|| Files::clone(&head_now), |after| after.files);
        let head_then = segment.checkout.as_ref().and_then(|checkout| objects.files(checkout.commit_before.as_deref()));
        for file in differing(&before, &after) {
            let staged = index.files.get(file);
            let committed = head_wanted.get(file);
            let has_moved = head_then.as_ref().is_none_or(|then| then.get(file) != committed);
            let was_committed = earlier.iter().any(|commit| commit.get(file) == before.get(file));
            let wanted = if has_moved || was_committed { committed } else { before.get(file) };
            if has_moved && after.get(file) == committed {
                checked_out.extend(committed.into_iter().flatten().map(|entry| (file.clone(), entry.id)));
            }
            let is_agents =
                staged == after.get(file) || (is_same(staged, head_now.get(file)) && head_now.get(file) != committed);
            let can_return =
                wanted.into_iter().flatten().all(|entry| entry.mode.is_submodule() || objects.has_blob(entry.id));
            if staged == wanted {
                resolved.insert(file.clone());
            } else if !is_agents && (is_same(staged, committed) || staged == before.get(file)) {
                continue;
            } else if is_agents || force {
                set(&mut index.files, file, if can_return { wanted } else { committed });
                resolved.insert(file.clone());
            } else {
                conflicts.insert(file.clone());
            }
        }
    }

    // What the user had staged and the guest only committed is staged again. But where the guest had dropped commits,
    // any other entry that matches its `HEAD` would revert them.
    let drops_commits = match (heads.wanted.as_deref().and_then(id_of), heads.now.as_deref().and_then(id_of)) {
        (Some(wanted), Some(now)) => objects.is_ancestor(wanted, now),
        (wanted, _) => wanted.is_none(),
    };
    if !drops_commits && heads.now.is_some() {
        let base = base_of(objects, heads.now.as_deref(), made_objects);
        let base = objects.files(base.as_deref()).unwrap_or_else(|| head_now.clone());
        let is_inherited = |file: &&BString| !resolved.contains(*file) && base.get(*file) == head_now.get(*file);
        for file in differing(&head_now, &head_wanted).into_iter().filter(is_inherited) {
            if is_same(index.files.get(file), head_now.get(file)) || force {
                set(&mut index.files, file, head_wanted.get(file));
            } else if !is_same(index.files.get(file), head_wanted.get(file)) {
                conflicts.insert(file.clone());
            }
        }
    }

    if index.has_clash() {
        conflicts.extend(differing(&index.files, &unchanged).into_iter().cloned());
        index.files = unchanged.clone();
    }
    let pins_head = conflicts.iter().any(|file| head_now.get(file) != head_wanted.get(file));
    let was_absent = plan.segments.first().is_some_and(|first| first.before.is_absent());
    let wanted = match start.body() {
        _ if was_absent && index.files.is_empty() && heads.wanted.is_none() => Entry::Absent,
        _ if index.files == unchanged && heads.now.is_none() => start,
        Some(Body::Host(_)) | None if index.files == unchanged => start,
        Some(Body::Host(stamp)) => start.with_bytes(index.to_bytes(stamp.modified_seconds())?),
        _ => start.with_bytes(index.to_bytes(0)?),
    };
    Some(Staging { wanted, conflicts: conflicts.iter().map(ToString::to_string).collect(), pins_head, checked_out })
}
