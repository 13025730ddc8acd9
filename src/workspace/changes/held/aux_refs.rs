//! Holds auxiliary refs with the commit that they name: tags, remote branches, reflogs, `ORIG_HEAD`, rebase state.
//!
//! From those, the user's `git reset origin/main` or `git rebase --abort` would check the commit out.

use super::object_names::{REF_FOLDERS, names_commits};
use crate::changes::{Intent, OverlayKind, Recorder, Stamp, beneath};
use crate::copy::write_file;
use crate::git::refs::{id_of, parse_ref};
use crate::git::{Repository, common_folder, reflog_of};
use crate::guard::git_file::{GitFile, OPERATIONS, classify};
use crate::mask::{GuestWork, Visibility};
use gix::ObjectId;
use rustix::fs::FileType;
use rustix::io::Result;
use sbx_base::path_patterns::folded;
use std::path::{Path, PathBuf};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum AuxRef {
    /// Any but `HEAD`, a branch and the stash.
    Ref,
    Reflog,
    Operation,
}

impl Recorder {
    /// If `path` is an auxiliary ref: its git folder, and which kind it is.
    pub(super) fn aux_ref<'a>(&self, path: &'a Path) -> Option<(&'a Path, AuxRef)> {
        let (git, file) = classify(&self.rules, path)?;
        let names = folded(path.strip_prefix(git).ok()?);
        let aux_ref = match file {
            GitFile::Ref => AuxRef::Ref,
            GitFile::Other | GitFile::Operation if self.passes_for_ref(git, path) => AuxRef::Ref,
            GitFile::Reflog => AuxRef::Reflog,
            GitFile::Operation => AuxRef::Operation,
            // Some file systems take these for git's own spelling.
            GitFile::Other if names[0] == "logs" => AuxRef::Reflog,
            GitFile::Other if (names.len() == 1 || OPERATIONS.contains(&&*names[0])) && names_commits(path) => {
                AuxRef::Operation
            }
            _ => return None,
        };
        let is_checked_otherwise = self.pointer(path).is_some()
            || self.guards(path, FileType::RegularFile).is_some()
            || self.is_irregular(path, FileType::RegularFile);
        (!is_checked_otherwise).then_some((git, aux_ref))
    }

    /// Git looks for `main` right in its folder before it looks among the refs.
    fn passes_for_ref(&self, git: &Path, path: &Path) -> bool {
        let Ok(name) = path.strip_prefix(git) else { return false };
        let refs = REF_FOLDERS.map(|folder| common_folder(git).join(folder).join(name));
        let is_gits_own = ["shallow", "description", "gitdir", "locked"].iter().any(|own| name == Path::new(own));
        folded(name).first().is_some_and(|first| first == "refs")
            || (!is_gits_own && refs.iter().any(|path| self.was_ref(path)))
    }

    /// In a repository that it has made, the guest chooses the remotes too, and so all that a fetch brings.
    pub(super) fn checks_names_in(&self, git: &Path) -> bool {
        self.rules.scan.settings.guard && !self.is_guests_own(common_folder(git))
    }

    /// Whether `path` is an auxiliary ref whose next change is held until it has been checked.
    pub fn holds_aux_ref(&self, path: &Path) -> bool {
        self.aux_ref(path).is_some_and(|(git, aux_ref)| match aux_ref {
            AuxRef::Ref => self.checks_names_in(git),
            AuxRef::Operation if !names_commits(path) => self.has_held_pointers(git),
            AuxRef::Reflog | AuxRef::Operation => self.checks_names_in(git) || self.has_held_pointers(git),
        })
    }

    /// A reflog keeps the user's lines, which the guest may not have seen as they are.
    pub(super) fn write_aux_ref(&mut self, path: &Path, bytes: &[u8]) -> Result<()> {
        let is_unseen = self.visibility(path) != Visibility::Shown;
        let mode = self.folders.metadata(path)?.map_or(0o100644, |host| host.mode);
        self.around_unseen(&[(path, Intent::Destroy)], is_unseen, |folders| write_file(folders, path, bytes, mode))
    }

    /// The guest's `git gc` would prune what only the host's value of the ref at `path` leads to.
    fn keep_hosts_value(&self, repository: &Repository, path: &Path, guests: ObjectId) -> Result<()> {
        let hosts = self.ref_value(path).and_then(|value| id_of(&value));
        let lost = hosts.filter(|hosts| !repository.store.is_ancestor(*hosts, guests));
        lost.map_or(Ok(()), |hosts| self.add_keeping_ref(repository, hosts))
    }

    fn end_aux_ref(&mut self, path: &Path) -> Result<()> {
        let kept = self.held_at(path).and_then(|held| id_of(&self.base_value(&held)?));
        let repository = self.aux_ref(path).and_then(|(git, _)| self.repositories.open(&self.folders, git));
        if let Some((kept, (_, AuxRef::Ref))) = kept.zip(self.aux_ref(path))
            && let Some(repository) = repository
            && self.kept_commits.values().all(|commit| *commit != kept)
        {
            self.remove_keeping_ref(&repository, kept);
        }
        self.end_hold(path)
    }

    /// A reflog gains the user's lines. Any other is the user's once their git has written it.
    pub(super) fn follow_aux_ref(&mut self, path: &Path) -> Result<()> {
        let Some(((git, aux_ref), held)) = self.aux_ref(path).zip(self.held_at(path)) else { return Ok(()) };
        // Nothing keeps what the guest has fetched from the user's `git gc`.
        let is_pruned = || {
            let id = self.guests_ref(path, None).and_then(|value| id_of(&value));
            id.zip(self.repositories.open(&self.folders, git)).is_some_and(|(id, it)| !it.store.has(id))
        };
        let is_outdated = match aux_ref {
            AuxRef::Ref => self.base_value(&held) != self.ref_value(path) || is_pruned(),
            AuxRef::Reflog | AuxRef::Operation => self.folders.metadata(path)?.as_ref().map(Stamp::of) != held.base,
        };
        match (is_outdated, aux_ref) {
            (false, _) => Ok(()),
            (true, AuxRef::Reflog) => self.while_locked(|it| it.release_due(common_folder(git), vec![path.into()])),
            (true, _) => self.while_locked(|recorder| recorder.end_aux_ref(path)),
        }
    }

    /// Lands one auxiliary ref if all that it names may reach the host. Otherwise it stays held.
    fn release_aux_ref(&mut self, path: &Path) -> Result<()> {
        let Some((git, aux_ref)) = self.aux_ref(path) else { return Ok(()) };
        let Some(repository) = self.repositories.open(&self.folders, git) else { return Ok(()) };
        if aux_ref == AuxRef::Reflog {
            return self.release_reflog(&repository, git, path);
        }
        self.follow_aux_ref(path)?;
        let Some(bytes) = self.held_content(path) else { return Ok(()) };
        let is_admitted = match aux_ref {
            _ if !self.checks_names_in(git) => true,
            AuxRef::Ref => parse_ref(&bytes)
                .is_some_and(|value| self.has_had(path, &value) || self.admits_value(&repository, &value)),
            _ => self.admits_operation(&repository, path, &bytes),
        };
        if !is_admitted {
            let id = parse_ref(&bytes).and_then(|value| id_of(&value)).filter(|_| aux_ref == AuxRef::Ref);
            return id.map_or(Ok(()), |id| self.keep_hosts_value(&repository, path, id));
        }
        // Its folder may have gone with a branch or a rebase.
        if path.parent().is_some_and(|folder| !self.folders.is_absent(folder)) {
            self.write_aux_ref(path, &bytes)?;
        }
        self.end_aux_ref(path)
    }

    /// The guest has finished writing the auxiliary ref at `path`.
    pub(super) fn auto_apply_aux_ref(&mut self, path: &Path) -> Result<()> {
        let Some((git, aux_ref)) = self.aux_ref(path) else { return Ok(()) };
        match aux_ref {
            AuxRef::Ref => {
                self.release_aux_ref(path)?;
                let log = reflog_of(git, path).filter(|log| self.held_at(log).is_some());
                self.release_due(common_folder(git), Vec::from_iter(log))
            }
            AuxRef::Reflog if self.is_ahead_of_its_ref(git, path) => Ok(()),
            AuxRef::Reflog | AuxRef::Operation => self.release_due(common_folder(git), vec![path.into()]),
        }
    }

    /// Whether `folder` had the state of a rebase or the like, which is over.
    pub(super) fn is_past_operation(&self, folder: &Path) -> bool {
        OPERATIONS.iter().any(|name| folder.ends_with(name))
            && self.rules.git_folder_of(folder).is_some()
            && self.folders.is_absent(folder)
    }

    /// The guest is about to make `folder`. What it left held in there went with the user's `--abort`.
    pub fn forget_operation(&mut self, folder: &Path) -> Result<()> {
        let held = self.is_past_operation(folder).then(|| self.held().filter(|(path, _)| path.starts_with(folder)));
        let held = Vec::from_iter(held.into_iter().flatten().map(|(path, _)| path.to_owned()));
        held.iter().try_for_each(|path| self.end_hold(path))
    }

    /// Checks again the held auxiliary refs of a repository that are of these kinds.
    pub(super) fn release_aux_refs(&mut self, common: &Path, kinds: &[AuxRef]) -> Result<()> {
        let held =
            beneath(&self.event_log.overlay_entries, common).filter(|(_, overlaid)| overlaid.kind == OverlayKind::Held);
        let is_due = |path: &PathBuf| {
            self.aux_ref(path).is_some_and(|(git, aux_ref)| common_folder(git) == common && kinds.contains(&aux_ref))
        };
        let mut due = Vec::from_iter(held.map(|(path, _)| path.0.clone()).filter(is_due));
        // By their paths, refs then come before their reflogs.
        due.reverse();
        self.release_due(common, due)
    }

    /// Releases the auxiliary refs in `due`, unless a commit is held.
    fn release_due(&mut self, common: &Path, mut due: Vec<PathBuf>) -> Result<()> {
        due.retain(|path| !self.being_written.contains(&**path));
        if due.is_empty() || self.has_held_pointers(common) {
            return Ok(());
        }
        due.iter().try_for_each(|path| self.release_aux_ref(path))
    }
}
