//! What else names a commit is held with it: tags, remote branches, reflogs, `ORIG_HEAD`, and the state of a rebase.
//!
//! From those, the user's `git reset origin/main` or `git rebase --abort` would check the commit out.

use super::super::state::State;
use super::super::{Intent, Journal, ShadowKind, Stamp, beneath, write_file};
use super::pointers::Pointer;
use crate::patterns::folded;
use crate::workspace::git::refs::{branch_of, id_of, ids_in, parse_ref};
use crate::workspace::git::{MAX_FILE, Repository, common_folder};
use crate::workspace::guard::git_file::{GitFile, classify};
use crate::workspace::mask::{GuestWork, Visibility};
use gix::ObjectId;
use gix::bstr::ByteSlice;
use gix::objs::Kind;
use rustix::fs::FileType;
use rustix::io::Result;
use std::collections::HashSet;
use std::path::{Path, PathBuf};

/// What git goes back to when an operation is taken back, by folded name.
const STARTING_POINTS: [&str; 6] = ["orig_head", "orig-head", "head", "bisect_start", "autostash", "merge_autostash"];
const REF_FOLDERS: [&str; 3] = ["refs/heads", "refs/remotes", "refs/tags"];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Trace {
    /// Any but `HEAD`, a branch and the stash.
    Ref,
    Reflog,
    Operation,
}

fn reflog_of(git: &Path, path: &Path) -> Option<PathBuf> {
    Some(git.join("logs").join(path.strip_prefix(git).ok()?))
}

impl Journal {
    /// Its git folder, and which kind it is.
    pub(super) fn trace<'a>(&self, path: &'a Path) -> Option<(&'a Path, Trace)> {
        let (git, file) = classify(&self.rules, path)?;
        let trace = match file {
            GitFile::Ref => Trace::Ref,
            GitFile::Other | GitFile::Operation if self.passes_for_ref(git, path) => Trace::Ref,
            GitFile::Reflog => Trace::Reflog,
            GitFile::Operation => Trace::Operation,
            _ => return None,
        };
        (self.pointer(path).is_none() && self.guards(path, FileType::RegularFile).is_none()).then_some((git, trace))
    }

    /// Git looks for `main` right in its folder before it looks among the refs.
    fn passes_for_ref(&self, git: &Path, path: &Path) -> bool {
        let Ok(name) = path.strip_prefix(git) else { return false };
        let refs = REF_FOLDERS.map(|folder| common_folder(git).join(folder).join(name));
        let was_ref = |path: &PathBuf| self.ref_value(path).is_some() || self.ledger.steps.contains_key(&**path);
        let is_gits_own = ["shallow", "description", "gitdir", "locked"].iter().any(|own| name == Path::new(own));
        folded(name).first().is_some_and(|first| first == "refs") || (!is_gits_own && refs.iter().any(was_ref))
    }

    /// In a repository that it has made, the guest chooses the remotes too, and so all that a fetch brings.
    pub(super) fn judges_names_in(&self, git: &Path) -> bool {
        self.rules.survey.settings.guard && !self.is_guests_own(common_folder(git))
    }

    /// Whether the guest's next change to `path` is for its own eyes, until it has been judged.
    pub fn holds_trace(&self, path: &Path) -> bool {
        let is_starting_point = || folded(path).last().is_some_and(|name| STARTING_POINTS.contains(&&**name));
        self.trace(path).is_some_and(|(git, trace)| match trace {
            Trace::Ref => self.judges_names_in(git),
            Trace::Operation if is_starting_point() && self.judges_names_in(git) => true,
            Trace::Reflog | Trace::Operation => self.has_held_pointers(git),
        })
    }

    /// A reflog keeps the user's lines, which the guest may not have seen as they are.
    fn write_trace(&mut self, path: &Path, bytes: &[u8]) -> Result<()> {
        let is_unseen = self.visibility(path) != Visibility::Shown;
        self.around_unseen(&[(path, Intent::Destroy)], is_unseen, |folders| write_file(folders, path, bytes, 0o100644))
    }

    /// Git writes a reflog before it moves the ref, so the host has had the line of a commit that is then held.
    /// Returns the reflog as the guest saw it with that line.
    fn take_back_line(&mut self, log: &Path, commit: ObjectId) -> Result<Option<Vec<u8>>> {
        let hosts = self.folders.read(log, MAX_FILE).unwrap_or_default();
        let last = hosts.lines_with_terminator().next_back().filter(|last| ids_in(last).last() == Some(commit));
        let (Some(last), None) = (last, self.held_at(log)) else { return Ok(None) };
        let shown = self.shown_content(log);
        self.write_trace(log, &hosts[..hosts.len() - last.len()])?;
        Ok(shown)
    }

    pub(super) fn hold_reflogs(&mut self, path: &Path, commit: ObjectId) -> Result<()> {
        let Some((git, Pointer::Head | Pointer::Branch)) = self.pointer(path) else { return Ok(()) };
        let of_head = self.checkout_of(path).map(|worktree| worktree.git.join("logs/HEAD"));
        for log in reflog_of(git, path).into_iter().chain(of_head) {
            if let Some(shown) = self.take_back_line(&log, commit)? {
                self.hold_anew(&log, Some(&shown), 0o644)?;
            }
        }
        Ok(())
    }

    /// Leaves the host as it was before the guest moved the ref at `path` to `id`.
    fn keep_ref_from_host(&mut self, repository: &Repository, path: &Path, id: ObjectId) -> Result<()> {
        // The guest's `git gc` would prune what only the host's value leads to.
        let hosts = self.ref_value(path).and_then(|value| id_of(&value));
        if let Some(hosts) = hosts.filter(|hosts| !repository.store.is_ancestor(*hosts, id)) {
            self.add_keeping_ref(repository, hosts)?;
        }
        reflog_of(&repository.common, path).map_or(Ok(()), |log| self.take_back_line(&log, id).map(drop))
    }

    fn end_trace(&mut self, path: &Path) -> Result<()> {
        let kept = self.held_at(path).and_then(|held| id_of(&self.base_value(&held)?));
        let repository = self.trace(path).and_then(|(git, _)| self.repositories.open(&self.folders, git));
        if let Some((kept, (_, Trace::Ref))) = kept.zip(self.trace(path))
            && let Some(repository) = repository
            && self.kept_commits.values().all(|commit| *commit != kept)
        {
            // Mostly there is no such ref.
            let _ = self.remove_keeping_ref(&repository, kept);
        }
        self.end_hold(path)
    }

    /// The guest's reflog only falls behind. Any other is the user's once their git has written it.
    pub(super) fn follow_trace(&mut self, path: &Path) -> Result<()> {
        let Some(((git, trace), held)) = self.trace(path).zip(self.held_at(path)) else { return Ok(()) };
        // Nothing keeps what the guest has fetched from the user's `git gc`.
        let is_pruned = || {
            let id = self.guests_ref(path, None).and_then(|value| id_of(&value));
            id.zip(self.repositories.open(&self.folders, git)).is_some_and(|(id, it)| !it.store.has(id))
        };
        let is_outdated = match trace {
            Trace::Ref => self.base_value(&held) != self.ref_value(path) || is_pruned(),
            Trace::Reflog => false,
            Trace::Operation => self.folders.status(path)?.as_ref().map(Stamp::of) != held.base,
        };
        if is_outdated { self.while_locked(|journal| journal.end_trace(path)) } else { Ok(()) }
    }

    fn admits_object(&self, repository: &Repository, id: ObjectId) -> bool {
        match repository.store.peel(id) {
            Some((commit, Kind::Commit)) => self.admits_aside(repository, commit),
            Some((_, Kind::Blob)) => true,
            _ => false,
        }
    }

    /// Whether a ref that is no branch may have this value.
    pub(super) fn admits_value(&self, repository: &Repository, value: &str) -> bool {
        match branch_of(value) {
            Some(target) => REF_FOLDERS.iter().any(|folder| target.starts_with(folder)),
            None => id_of(value).is_some_and(|id| self.admits_object(repository, id)),
        }
    }

    /// Whether the host's ref has this value, or had it until the guest changed it.
    fn has_had(&self, path: &Path, value: &str) -> bool {
        let mut steps = self.ledger.steps.get(path).into_iter().flatten();
        self.ref_value(path).as_deref() == Some(value)
            || steps.any(|step| matches!(&step.before, State::Ref(before) if before == value))
    }

    fn names_only_admitted(&self, repository: &Repository, text: &[u8]) -> bool {
        let mut commits = ids_in(text).filter(|id| repository.store.commit(*id).is_some());
        commits.all(|commit| self.admits_aside(repository, commit))
    }

    /// The host's reflog, and after it those of the guest's new lines that it may have.
    fn merged_reflog(&self, repository: &Repository, path: &Path, guests: &[u8]) -> Vec<u8> {
        let (hosts, shown) = (self.folders.read(path, MAX_FILE).unwrap_or_default(), self.shown_content(path));
        let seen = self.held_at(path).and_then(|held| self.object_content(held.origin.copy?));
        let known = HashSet::<_>::from_iter(shown.iter().chain(&seen).flat_map(|text| text.lines_with_terminator()));
        let new = guests.lines_with_terminator().filter(|line| !known.contains(line));
        [hosts, Vec::from_iter(new.filter(|line| self.names_only_admitted(repository, line))).concat()].concat()
    }

    /// What names a commit that the user never lets through never lands.
    pub(super) fn release_trace(&mut self, path: &Path) -> Result<()> {
        self.follow_trace(path)?;
        let Some(((git, trace), mut bytes)) = self.trace(path).zip(self.held_content(path)) else { return Ok(()) };
        let Some(repository) = self.repositories.open(&self.folders, git) else { return Ok(()) };
        let is_admitted = match trace {
            Trace::Ref if !self.judges_names_in(git) => true,
            Trace::Ref => parse_ref(&bytes)
                .is_some_and(|value| self.has_had(path, &value) || self.admits_value(&repository, &value)),
            Trace::Reflog => {
                bytes = self.merged_reflog(&repository, path, &bytes);
                true
            }
            Trace::Operation => match parse_ref(&bytes).filter(|value| id_of(value).is_none_or(|id| !id.is_null())) {
                Some(value) => self.admits_value(&repository, &value),
                None => self.names_only_admitted(&repository, &bytes),
            },
        };
        if !is_admitted {
            let id = parse_ref(&bytes).and_then(|value| id_of(&value)).filter(|_| trace == Trace::Ref);
            return id.map_or(Ok(()), |id| self.keep_ref_from_host(&repository, path, id));
        }
        // Its folder may have gone with a branch or a rebase.
        if path.parent().is_some_and(|folder| !self.folders.is_absent(folder)) {
            self.write_trace(path, &bytes)?;
        }
        self.end_trace(path)
    }

    /// Once no commit is held. A fetch can leave many refs held, so those are judged again only `with_refs`.
    pub(super) fn release_traces(&mut self, common: &Path, with_refs: bool) -> Result<()> {
        let held = beneath(&self.ledger.shadows, common).filter(|(_, shadow)| shadow.kind == ShadowKind::Held);
        let is_due = |path: &PathBuf| {
            let trace = self.trace(path).filter(|(git, _)| common_folder(git) == common);
            trace.is_some_and(|(_, trace)| with_refs || trace != Trace::Ref) && !self.being_written.contains(&**path)
        };
        let due = Vec::from_iter(held.map(|(path, _)| path.0.clone()).filter(is_due));
        if due.is_empty() || self.has_held_pointers(common) {
            return Ok(());
        }
        due.iter().try_for_each(|path| self.release_trace(path))
    }
}
