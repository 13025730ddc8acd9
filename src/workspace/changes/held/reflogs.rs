//! Gives the host the lines that the guest adds to a reflog. The guest alone keeps those that name what may not land.
//!
//! Git writes a line before it moves the ref, so the line waits until the host's ref has moved too.

use super::aux_refs::AuxRef;
use crate::changes::Recorder;
use crate::changes::git::reflog::{self, Line, identity};
use crate::git::refs::{LogEntry, branch_of, id_of, ids_in};
use crate::git::{MAX_FILE, Repository, common_folder};
use crate::mask::{GuestWork, Visibility};
use gix::ObjectId;
use gix::bstr::ByteSlice;
use rustix::fs::OFlags;
use rustix::io::Result;
use sbx_host::fs::errno;
use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::path::{Path, PathBuf};

fn ref_of(git: &Path, log: &Path) -> Option<PathBuf> {
    Some(git.join(log.strip_prefix(git.join("logs")).ok()?))
}

fn last_id(log: &[u8]) -> Option<ObjectId> {
    Some(LogEntry::parse(log.lines_with_terminator().next_back()?)?.ids[1])
}

/// Whether each line is in neither of `old`. Two checkouts within a second give the same line, so each counts.
fn are_added(lines: &[Line], old: [&[u8]; 2]) -> Vec<bool> {
    let mut counts = HashMap::<&[u8], [usize; 2]>::new();
    for (side, old) in old.into_iter().enumerate() {
        for line in old.lines_with_terminator() {
            counts.entry(identity(line)).or_default()[side] += 1;
        }
    }
    let is_added = |line: &Line| {
        let Some(left) = counts.get_mut(identity(line)).filter(|left| **left != [0, 0]) else { return true };
        *left = left.map(|count| count.saturating_sub(1));
        false
    };
    lines.iter().map(is_added).collect()
}

impl Recorder {
    fn reflog_folder<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        self.aux_ref(path).filter(|(_, aux_ref)| *aux_ref == AuxRef::Reflog).map(|(git, _)| git)
    }

    /// Where the host has the ref that `log` is about.
    fn logged_value(&self, git: &Path, log: &Path) -> Option<ObjectId> {
        let value = self.ref_value(&ref_of(git, log)?)?;
        match branch_of(&value) {
            Some(target) => id_of(&self.ref_value(&common_folder(git).join(target))?),
            None => id_of(&value),
        }
    }

    /// Whether the guest's last line is of a move that the host's ref has not made.
    pub(super) fn is_ahead_of_its_ref(&self, git: &Path, log: &Path) -> bool {
        let last = self.held_content(log).and_then(|guests| last_id(&guests));
        last.is_some_and(|last| !last.is_null() && self.logged_value(git, log) != Some(last))
    }

    /// Those of `lines` that may follow the host's, which are `before`.
    fn admitted_lines(&self, repository: &Repository, before: &[u8], lines: &[Line]) -> Vec<u8> {
        if !self.checks_names_in(&repository.common) {
            return lines.concat();
        }
        let mut known = HashSet::from_iter(ids_in(before));
        let mut last = last_id(before);
        let is_branch = |name: &Path| self.was_ref(&repository.common.join(name));
        let admitted = lines.iter().filter_map(|line| {
            let mut entry = LogEntry::parse(line)?;
            // The host has not been where the guest was, so its move starts where it has.
            if !self.admits_id(repository, entry.ids[0], &mut known) {
                entry.ids[0] = last.unwrap_or(repository.store.hash.null());
            }
            self.admits_entry(repository, &entry, &mut known, is_branch).then(|| last = Some(entry.ids[1]))?;
            Some([format!("{} ", entry.ids[0]).as_bytes(), identity(line)].concat())
        });
        admitted.flatten().collect()
    }

    /// `seen` is the host's reflog as it was when the guest's began to differ.
    fn land_lines(&mut self, repository: &Repository, log: &Path, seen: &[u8], lines: &[Line]) -> Result<()> {
        let hosts = self.folders.read(log, MAX_FILE).unwrap_or_default();
        // What the user has done since comes last, so that `@{1}` is where they were.
        let (before, users) = hosts.strip_prefix(seen).map_or((&hosts[..], &[][..]), |users| (seen, users));
        let admitted = self.admitted_lines(repository, before, lines);
        if admitted.is_empty() {
            return Ok(());
        }
        let mut whole = [before, &admitted, users].concat();
        let value = self.reflog_folder(log).and_then(|git| self.logged_value(git, log));
        let unlogged = last_id(&whole).zip(value).filter(|(last, value)| last != value && !last.is_null());
        whole.extend(unlogged.into_iter().flat_map(|(last, value)| reflog::own_line(last, value, "apply")));
        self.write_aux_ref(log, &whole)
    }

    /// The guest sees the host's reflog from now on, with its own lines that have not landed in their places.
    pub(super) fn release_reflog(&mut self, repository: &Repository, git: &Path, log: &Path) -> Result<()> {
        let Some((held, guests)) = self.held_at(log).zip(self.held_content(log)) else { return Ok(()) };
        if ref_of(git, log).is_some_and(|path| self.held_at(&path).is_some()) {
            return Ok(());
        }
        let guests = reflog::lines(&guests);
        let seen = held.origin.copy.and_then(|copy| self.object_content(copy));
        let seen = seen.unwrap_or_default();
        let added = are_added(&guests, [&self.shown_content(log).unwrap_or_default(), &seen]);
        // It may have gone with its branch, or its folder with another.
        if self.folders.is_absent(if held.base.is_some() { log } else { log.parent().unwrap_or(log) }) {
            return self.end_hold(log);
        }
        // An earlier line has been checked already.
        let newest = added.iter().rposition(|is_added| !is_added).map_or(0, |last| last + 1);
        self.land_lines(repository, log, &seen, &guests[newest..])?;

        let own = guests.iter().zip(added).filter_map(|(line, is_added)| is_added.then_some(&line[..]));
        let own = HashSet::<_>::from_iter(own);
        let shown = reflog::lines(&self.shown_content(log).unwrap_or_default());
        let is_whole = |line: &[u8]| LogEntry::parse(line).is_some() && ids_in(line).all(|id| repository.store.has(id));
        let mut view = reflog::with_removed_lines(&guests, &[], &shown, |line| own.contains(line) && is_whole(line));
        if view.len() == shown.len() {
            return self.end_hold(log);
        }
        // The host's copy of a line may start from another commit.
        let hosts = HashSet::<_>::from_iter(&shown);
        let as_written =
            guests.iter().filter(|line| !hosts.contains(line) && is_whole(line)).map(|line| (identity(line), line));
        let as_written = HashMap::<_, _>::from_iter(as_written);
        for line in &mut view {
            if let Some(own) = as_written.get(identity(line)) {
                line.clone_from(own);
            }
        }
        if view == guests { self.note_host(log) } else { self.hold_anew(log, Some(&view.concat()), 0o644) }
    }

    /// Tells the guest's own reflog of a move that sbx has made for it.
    pub(super) fn log_merge(&mut self, log: &Path, [old, new]: [ObjectId; 2]) -> Result<()> {
        let Some(held) = self.held_at(log).filter(|_| !self.being_written.contains(log)) else { return Ok(()) };
        let Some(object) = held.object.filter(|object| self.blob_store.is_regular(*object)) else { return Ok(()) };
        let mut file = self.blob_store.open(object)?.reopen(OFlags::WRONLY | OFlags::APPEND)?;
        file.write_all(&reflog::own_line(old, new, "merge")).map_err(errno)
    }

    /// Whether the guest may simply rename `source` to the reflog at `path`, as `git branch -m` and `reflog expire` do.
    pub fn admits_reflog(&self, source: &Path, path: &Path) -> bool {
        let is_free = |git: &&Path| {
            self.checks_names_in(git)
                && !self.has_held_pointers(git)
                && !self.event_log.overlay_entries.contains_key(path)
                && [source, path].iter().all(|path| self.visibility(path) == Visibility::Shown)
        };
        let Some(git) = self.reflog_folder(path).filter(is_free) else { return false };
        let only_drops_lines = || {
            let new = self.folders.read(source, MAX_FILE).ok()?;
            let hosts = self.folders.read(path, MAX_FILE).ok()?;
            let lines = reflog::lines(&new);
            let known = HashSet::<_>::from_iter(ids_in(&hosts));
            let is_added = are_added(&lines, [&hosts, b""]).contains(&true) || lines.concat() != new;
            Some(!is_added && ids_in(&new).all(|id| known.contains(&id)))
        };
        self.reflog_folder(source) == Some(git)
            || (source == path.with_added_extension("lock") && only_drops_lines() == Some(true))
    }

    /// To be called once a branch or a `HEAD` has moved on the host.
    pub fn release_reflogs(&mut self, git: &Path) -> Result<()> {
        self.release_aux_refs(common_folder(git), &[AuxRef::Reflog])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_is_added_as_often_as_the_guest_has_it_more() {
        let lines = reflog::lines(b"a\nb\na\nb\nc\n");
        assert_eq!(are_added(&lines, [b"a\nb\n", b"a\nc\n"]), [false, false, true, true, false]);
    }
}
