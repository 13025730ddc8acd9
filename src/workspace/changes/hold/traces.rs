//! What git notes about a commit is held with it: its lines in the reflogs, `ORIG_HEAD`, and the state of a rebase.
//!
//! From those, the user's `git reset HEAD@{1}` or `git rebase --abort` would check the commit out.

use super::super::{Intent, Journal, Shadow, ShadowKind, Stamp, beneath, write_file};
use super::pointers::Pointer;
use crate::workspace::git::refs::ids_in;
use crate::workspace::git::{MAX_FILE, Repository, common_folder};
use crate::workspace::guard::git_file::{GitFile, classify};
use crate::workspace::mask::GuestWork;
use gix::ObjectId;
use gix::bstr::ByteSlice;
use rustix::fs::FileType;
use rustix::io::Result;
use std::collections::HashSet;
use std::path::{Path, PathBuf};

impl Journal {
    /// Its git folder, and which kind it is.
    pub(super) fn trace<'a>(&self, path: &'a Path) -> Option<(&'a Path, GitFile)> {
        let (git, file) = classify(&self.rules, path)?;
        let is_judged = || self.pointer(path).is_some() || self.guards(path, FileType::RegularFile).is_some();
        (matches!(file, GitFile::Reflog | GitFile::Operation) && !is_judged()).then_some((git, file))
    }

    /// Whether the guest's next change to `path` is for its own eyes, for now.
    pub fn holds_trace(&self, path: &Path) -> bool {
        self.trace(path).is_some_and(|(git, _)| self.has_held_pointers(git))
    }

    /// Git writes the reflogs before it moves a ref, so the host has had those lines of a commit that is then held.
    pub(super) fn hold_reflogs(&mut self, path: &Path, commit: ObjectId) -> Result<()> {
        let Some((git, Pointer::Head | Pointer::Branch)) = self.pointer(path) else { return Ok(()) };
        let own = path.strip_prefix(git).map(|name| git.join("logs").join(name));
        let logs = own.into_iter().chain(self.checkout_of(path).map(|worktree| worktree.git.join("logs/HEAD")));
        for log in Vec::from_iter(logs) {
            let hosts = self.folders.read(&log, MAX_FILE).unwrap_or_default();
            let last = hosts.lines_with_terminator().next_back().filter(|last| ids_in(last).last() == Some(commit));
            let (Some(last), None) = (last, self.held_at(&log)) else { continue };
            let (shown, rest) = (self.shown_content(&log), &hosts[..hosts.len() - last.len()]);
            self.around(&[(&log, Intent::Destroy)], |folders| write_file(folders, &log, rest, 0o100644))?;
            self.hold_anew(&log, shown.as_deref(), 0o644)?;
        }
        Ok(())
    }

    /// The guest's reflog only falls behind. Any other note is the user's once their git has written it.
    pub(super) fn follow_trace(&mut self, path: &Path, file: GitFile, held: &Shadow) -> Result<()> {
        let has_changed = self.folders.status(path)?.as_ref().map(Stamp::of) != held.base;
        if file == GitFile::Operation && has_changed { self.end_hold(path) } else { Ok(()) }
    }

    fn names_only_admitted(&self, repository: &Repository, text: &[u8]) -> bool {
        let mut commits = ids_in(text).filter(|id| repository.store.commit(*id).is_some());
        commits.all(|commit| self.admits_aside(repository, commit))
    }

    /// Once no commit is held. What names one that the guest has dropped meanwhile never lands.
    pub(super) fn release_traces(&mut self, common: &Path) -> Result<()> {
        let held = beneath(&self.ledger.shadows, common).filter(|(_, shadow)| shadow.kind == ShadowKind::Held);
        let traces = held.filter_map(|(path, shadow)| {
            let (_, file) = self.trace(path).filter(|(git, _)| common_folder(git) == common)?;
            (!self.being_written.contains(path)).then(|| (path.0.clone(), file, *shadow))
        });
        let traces = Vec::<(PathBuf, _, _)>::from_iter(traces);
        if traces.is_empty() || self.has_held_pointers(common) {
            return Ok(());
        }
        let Some(repository) = self.repositories.open(&self.folders, common) else { return Ok(()) };
        for (path, file, held) in traces {
            self.follow_trace(&path, file, &held)?;
            let Some(mut bytes) = self.held_content(&path) else { continue };
            if file == GitFile::Reflog {
                let (hosts, shown) =
                    (self.folders.read(&path, MAX_FILE).unwrap_or_default(), self.shown_content(&path));
                let seen = held.origin.copy.and_then(|copy| self.object_content(copy));
                let known =
                    HashSet::<_>::from_iter(shown.iter().chain(&seen).flat_map(|text| text.lines_with_terminator()));
                let new = bytes.lines_with_terminator().filter(|line| !known.contains(line));
                let new = Vec::from_iter(new.filter(|line| self.names_only_admitted(&repository, line)));
                bytes = [hosts, new.concat()].concat();
            } else if !self.names_only_admitted(&repository, &bytes) {
                continue;
            }
            // Its folder may have gone with a branch or a rebase.
            if path.parent().is_some_and(|folder| !self.folders.is_absent(folder)) {
                self.around(&[(&path, Intent::Destroy)], |folders| write_file(folders, &path, &bytes, 0o100644))?;
            }
            self.end_hold(&path)?;
        }
        Ok(())
    }
}
