//! Gives the host the lines that the guest adds to a reflog, less those that name what it may not be told of.
//!
//! Git writes a line before it moves the ref, so the line waits until the host's ref has moved too.

use super::super::Journal;
use super::traces::Trace;
use crate::workspace::git::refs::{self, LogEntry, branch_of, id_of, ids_in};
use crate::workspace::git::{MAX_FILE, Repository, common_folder, reftable};
use crate::workspace::mask::{GuestWork, Visibility};
use gix::bstr::ByteSlice;
use rustix::io::Result;
use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

pub(super) fn reflog_of(git: &Path, path: &Path) -> Option<PathBuf> {
    Some(git.join("logs").join(path.strip_prefix(git).ok()?))
}

/// The lines of `text` that are not in `old`. Two checkouts within a second give the same line, so each counts.
fn added_lines<'a>(text: &'a [u8], old: [&[u8]; 2]) -> Vec<&'a [u8]> {
    let mut counts = HashMap::<&[u8], [usize; 2]>::new();
    for (side, old) in old.into_iter().enumerate() {
        old.lines_with_terminator().for_each(|line| counts.entry(line).or_default()[side] += 1);
    }
    let is_added = |line: &&[u8]| {
        let Some(left) = counts.get_mut(*line).filter(|left| **left != [0, 0]) else { return true };
        *left = left.map(|count| count.saturating_sub(1));
        false
    };
    text.lines_with_terminator().filter(is_added).collect()
}

impl Journal {
    fn reflog_folder<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        self.trace(path).filter(|(_, trace)| *trace == Trace::Reflog).map(|(git, _)| git)
    }

    /// Whether the guest's last line is of a move that the host's ref has not made.
    pub(super) fn is_ahead_of_its_ref(&self, git: &Path, log: &Path) -> bool {
        let Ok(name) = log.strip_prefix(git.join("logs")) else { return false };
        let mut value = self.ref_value(&git.join(name));
        if let Some(target) = value.as_deref().and_then(branch_of) {
            value = self.ref_value(&common_folder(git).join(target));
        }
        let guests = self.held_content(log).unwrap_or_default();
        let last = guests.lines_with_terminator().next_back().and_then(LogEntry::parse);
        last.is_some_and(|last| !last.ids[1].is_null() && value.and_then(|value| id_of(&value)) != Some(last.ids[1]))
    }

    fn admitted_lines<'a>(&self, repository: &Repository, hosts: &[u8], mut lines: Vec<&'a [u8]>) -> Vec<&'a [u8]> {
        let mut known = HashSet::from_iter(ids_in(hosts));
        let is_branch = |name: &Path| self.was_ref(&repository.common.join(name));
        lines.retain(|line| {
            LogEntry::parse(line).is_some_and(|entry| self.admits_entry(repository, &entry, &mut known, is_branch))
        });
        lines
    }

    /// The host's reflog, and after it those of the guest's new lines that it may have.
    pub(super) fn merged_reflog(&self, repository: &Repository, path: &Path, guests: &[u8]) -> Vec<u8> {
        let (hosts, shown) = (self.folders.read(path, MAX_FILE).unwrap_or_default(), self.shown_content(path));
        let seen = self.held_at(path).and_then(|held| self.object_content(held.origin.copy?));
        let mut added = added_lines(guests, [&shown, &seen].map(|text| text.as_deref().unwrap_or_default()));
        if self.judges_names_in(&repository.common) {
            added = self.admitted_lines(repository, &hosts, added);
        }
        [hosts, added.concat()].concat()
    }

    /// Whether the guest may simply rename `source` to the reflog at `path`, as `git branch -m` and `reflog expire` do.
    pub fn admits_reflog(&self, source: &Path, path: &Path) -> bool {
        let is_free = |git: &&Path| {
            self.judges_names_in(git)
                && !self.has_held_pointers(git)
                && !self.ledger.shadows.contains_key(path)
                && [source, path].iter().all(|path| self.visibility(path) == Visibility::Shown)
        };
        let Some(git) = self.reflog_folder(path).filter(is_free) else { return false };
        let has_admitted_lines = || {
            let (repository, new) =
                (self.repositories.open(&self.folders, git)?, self.folders.read(source, MAX_FILE).ok()?);
            let hosts = self.folders.read(path, MAX_FILE).unwrap_or_default();
            let added = added_lines(&new, [&hosts, b""]);
            Some(self.admitted_lines(&repository, &hosts, added.clone()) == added)
        };
        self.reflog_folder(source) == Some(git)
            || (source == path.with_added_extension("lock") && has_admitted_lines() == Some(true))
    }

    /// Whether the reflogs in the tables that a reftable gains with this list may be the host's.
    pub(super) fn admits_tables(&self, git: &Path, list: &[u8]) -> Option<bool> {
        let old = self.folders.read(&git.join("reftable/tables.list"), MAX_FILE).unwrap_or_default();
        let logs_only_in = |list: &[u8], other: &[u8]| {
            let other = HashSet::<_>::from_iter(other.lines());
            reftable::read_logs(&self.folders, git, list.lines().filter(|table| !other.contains(table)))
        };
        // Git merges tables into one, and renames a reflog by writing it again.
        let (mut added, merged) = (logs_only_in(list, &old)?, logs_only_in(&old, list).unwrap_or_default());
        let merged = HashSet::<_>::from_iter(&merged);
        added.retain(|entry| !merged.contains(entry));
        if added.is_empty() || !self.judges_names_in(git) {
            return Some(true);
        }
        let (repository, hosts) = (self.repositories.open(&self.folders, git)?, reftable::logs(&self.folders, git));
        let mut refs = refs::list(&self.folders, &repository.common, "refs");
        refs.extend(
            reftable::read_stack(&self.folders, git, &old)
                .into_iter()
                .chain(reftable::read_stack(&self.folders, git, list))
                .flatten(),
        );
        // The refs' new values are judged as such.
        let named = refs.iter().filter(|(name, _)| !name.starts_with("refs/sbx")).filter_map(|(_, value)| id_of(value));
        let mut known = HashSet::from_iter(hosts.iter().flat_map(|(_, entry)| entry.ids).chain(named));
        let hosts = HashSet::<_>::from_iter(hosts.iter().map(|(_, entry)| entry));
        let mut added = added.iter().map(|(_, entry)| entry).filter(|entry| !hosts.contains(entry));
        Some(added.all(|entry| self.admits_entry(&repository, entry, &mut known, |name| refs.contains_key(name))))
    }

    /// To be called once a branch or a `HEAD` has moved on the host.
    pub fn release_reflogs(&mut self, git: &Path) -> Result<()> {
        self.release_traces(common_folder(git), &[Trace::Reflog])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_is_added_as_often_as_the_guest_has_it_more() {
        assert_eq!(added_lines(b"a\nb\na\nb\nc\n", [b"a\nb\n", b"a\nc\n"]), [b"a\n", b"b\n"]);
    }
}
