//! Lets the guest's refs and indexes through to the host, or holds them.

use super::aux_refs::AuxRef;
use super::pointers::Pointer;
use crate::changes::execute::GitLock;
use crate::changes::{Intent, OverlayEntry, OverlayKind, Recorder, Stamp, beneath};
use crate::copy::{make_folders, write_file};
use crate::git::refs::{id_of, packed_line, packed_records, parse_ref, without_refs};
use crate::git::{Index, MAX_FILE, Repository, Worktree, common_folder};
use crate::mask::{GuestWork, Replacement, Visibility};
use gix::ObjectId;
use gix::bstr::ByteSlice;
use rustix::fs::AtFlags;
use rustix::io::{Errno, Result};
use sbx_host::fs::errno;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};

/// The ref that keeps a held commit from any `git gc`.
pub fn keeping_ref(commit: ObjectId) -> PathBuf {
    format!("refs/sbx/held/{commit}").into()
}

impl Recorder {
    /// The pointers of a repository that the guest has a held version of.
    pub(super) fn held_pointers(&self, common: &Path) -> Vec<(PathBuf, Pointer)> {
        let held =
            beneath(&self.event_log.overlay_entries, common).filter(|(_, overlaid)| overlaid.kind == OverlayKind::Held);
        let is_regular =
            |overlaid: &OverlayEntry| overlaid.object.is_none_or(|object| self.blob_store.is_regular(object));
        let pointers = held.filter_map(|(path, overlaid)| {
            let (_, pointer) = self.pointer(path).filter(|(git, _)| common_folder(git) == common)?;
            is_regular(overlaid).then(|| (path.0.clone(), pointer))
        });
        pointers.collect()
    }

    /// Whether the guest sees other branches or another index than the host, and so cannot tell which objects are in
    /// use.
    pub fn has_held_pointers(&self, git: &Path) -> bool {
        !self.held_pointers(common_folder(git)).is_empty()
    }

    /// The worktree of the host's whose `HEAD`, index or branch is at `path`.
    pub(super) fn checkout_of(&self, path: &Path) -> Option<Worktree> {
        let (git, pointer) = self.pointer(path)?;
        self.checkouts(common_folder(git)).into_iter().find(|worktree| match pointer {
            Pointer::Head | Pointer::Index => worktree.git == git,
            Pointer::Branch => {
                Self::branch_of(worktree, self.ref_value(&worktree.git.join("HEAD"))).as_deref() == Some(path)
            }
            Pointer::Stash | Pointer::RefStore => false,
        })
    }

    /// Holds a worktree's `HEAD` and index as they are, unless they are held already. The host's then stay behind, and
    /// it shows when the user switches branch.
    pub(in crate::changes) fn hold_checkout_of(&mut self, path: &Path) -> Result<()> {
        let Some(worktree) = self.checkout_of(path) else { return Ok(()) };
        for file in ["HEAD", "index"].map(|name| worktree.git.join(name)) {
            if self.held_at(&file).is_none() {
                self.hold_anew(&file, self.shown_content(&file).as_deref(), 0o644)?;
            }
        }
        Ok(())
    }

    pub(super) fn shown_content(&self, path: &Path) -> Option<Vec<u8>> {
        match self.visibility(path) {
            Visibility::Replaced(_, shown) => Some(shown.to_vec()),
            Visibility::Shown => self.folders.read(path, MAX_FILE).ok(),
            Visibility::Hidden => None,
        }
    }

    /// The guest's version of a pointer, with what it was not shown of the host's.
    fn restored(&self, path: &Path, pointer: Pointer, bytes: &[u8]) -> Option<Vec<u8>> {
        let original = || self.folders.read(path, MAX_FILE).unwrap_or_default();
        let repository = self.repositories.open(&self.folders, self.pointer(path)?.0);
        let has_text = repository.is_some() && !path.ends_with("tables.list");
        let is_plain_index = || repository.as_ref().is_none_or(|it| Index::is_plain(bytes, &it.store));
        match pointer {
            Pointer::Index if self.visibility(path) != Visibility::Shown || !is_plain_index() => {
                self.masks().restore(Replacement::Index, path, b"", bytes)
            }
            Pointer::Stash if has_text => self.masks().restore(Replacement::GitText, path, &original(), bytes),
            Pointer::RefStore if has_text => {
                let whole = self.masks().restore(Replacement::GitText, path, &original(), bytes)?;
                Some(self.without_held_refs(path, &whole))
            }
            _ => Some(bytes.into()),
        }
    }

    /// The held ref that a line of the `packed-refs` at `store` is about.
    fn held_ref_in(&self, store: &Path, line: &[u8]) -> Option<PathBuf> {
        Some(store.with_file_name(packed_line(line.lines().next()?)?.0)).filter(|path| self.held_at(path).is_some())
    }

    /// The guest's `git gc` packs every ref that it sees. One that is held stays loose, and the host's line stays.
    fn without_held_refs(&self, store: &Path, bytes: &[u8]) -> Vec<u8> {
        let hosts = self.folders.read(store, MAX_FILE).unwrap_or_default();
        let hosts = HashMap::<_, _>::from_iter(
            packed_records(&hosts).filter_map(|record| Some((self.held_ref_in(store, record)?, record))),
        );
        let records = packed_records(bytes).filter_map(|record| match self.held_ref_in(store, record) {
            Some(held) => hosts.get(&held).copied(),
            None => Some(record),
        });
        Vec::from_iter(records).concat()
    }

    /// Whether a pointer that is no part of a host's checkout may have these bytes.
    fn admits_alone(&self, path: &Path, bytes: &[u8]) -> bool {
        let Some((git, pointer)) = self.pointer(path) else { return false };
        let repository = self.repositories.open(&self.folders, git);
        let value = parse_ref(bytes);
        let commit = value.as_deref().and_then(id_of);
        match (pointer, repository) {
            (Pointer::Head, _) if commit.is_none_or(|commit| commit.is_null()) => value.is_some(),
            (Pointer::RefStore, _) => self.admitted_store(git, path, bytes).is_some(),
            (_, None) => false,
            (Pointer::Head, Some(repository)) => commit.is_some_and(|commit| repository.store.commit(commit).is_some()),
            (Pointer::Index, _) => true,
            (Pointer::Branch, Some(repository)) => commit.is_some_and(|commit| self.admits_aside(&repository, commit)),
            (Pointer::Stash, Some(repository)) => self.admits_stashes(&repository, bytes),
        }
    }

    /// Has the record of authorship say what these bytes at `path` would bring.
    fn record_authorship(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        let Some((git, pointer)) = self.pointer(path) else { return Ok(()) };
        let commit = |value: Option<String>| id_of(&value?).filter(|id| !id.is_null());
        let moves = match pointer {
            Pointer::Head | Pointer::Branch => vec![[commit(self.ref_value(path)), commit(parse_ref(bytes))]],
            Pointer::RefStore => self.admitted_store(git, path, bytes).ok_or(Errno::ROFS)?,
            Pointer::Index | Pointer::Stash => Vec::new(),
        };
        for [old, new] in moves.into_iter().filter(|[old, new]| old != new) {
            let repository = self.repositories.open(&self.folders, git);
            let is_recorded =
                repository.is_some_and(|repository| repository.record_move(&self.folders, old, new).is_some());
            if !is_recorded && new.is_some() {
                return Err(Errno::IO);
            }
        }
        Ok(())
    }

    /// Whether the guest may simply rename `source` over the pointer at `path`, as git mostly can. If not, the new
    /// version is held, and lands if [`Self::release_git`] finds that it may.
    pub fn admits_rename(&mut self, source: &Path, path: &Path) -> Result<bool> {
        let Some((git, pointer)) = self.pointer(path) else { return Ok(false) };
        let bytes = self.folders.read(source, MAX_FILE)?;
        let restored = self.restored(path, pointer, &bytes);
        if pointer == Pointer::RefStore && !restored.as_ref().is_some_and(|whole| self.admits_store(path, whole)) {
            return Err(Errno::ROFS);
        }
        if pointer == Pointer::RefStore {
            let is_packed =
                |line: &[u8], held: &PathBuf| packed_line(line).map(|(_, id)| id) == self.guests_ref(held, None);
            let packed =
                bytes.lines().filter_map(|line| self.held_ref_in(path, line).filter(|held| is_packed(line, held)));
            self.left_loose = packed.collect();
        }
        let is_plain = restored.as_ref() == Some(&bytes) && self.visibility(path) == Visibility::Shown;
        let worktree = self.checkout_of(path);
        let is_checkout_held =
            worktree.as_ref().is_some_and(|worktree| self.held_at(&worktree.git.join("HEAD")).is_some());
        let leads_to_held = pointer == Pointer::Head && self.has_held_pointers(git);
        if !is_plain || is_checkout_held || leads_to_held || self.event_log.overlay_entries.contains_key(path) {
            return Ok(false);
        }
        match worktree {
            Some(worktree) => match self.admitted_checkout(&worktree, Some((path, &bytes))) {
                Some(changes) => self.approve(&worktree, &changes),
                None => return Ok(false),
            },
            None if pointer == Pointer::RefStore || self.admits_alone(path, &bytes) => {}
            None => return Ok(false),
        }
        self.record_authorship(path, &bytes).map(|()| true)
    }

    fn admits_store(&mut self, path: &Path, bytes: &[u8]) -> bool {
        let Some((git, _)) = self.pointer(path) else { return false };
        (!path.ends_with("tables.list") || self.prepare_stack(git, bytes).is_ok())
            && self.admitted_store(git, path, bytes).is_some()
    }

    /// Whether the host is on the branch at `path`, and would stay there if the guest left it.
    pub(super) fn is_hosts_own_branch(&self, path: &Path) -> bool {
        self.checkout_of(path).is_some_and(|worktree| self.held_at(&worktree.git.join("HEAD")).is_some())
    }

    /// To be called before the guest deletes the pointer at `path`, which it must not if this fails.
    pub fn admit_removal(&self, path: &Path) -> Result<()> {
        let Some((git, Pointer::Branch)) = self.pointer(path) else { return Ok(()) };
        let packed = self.packed_refs_at(&git.join("packed-refs")).unwrap_or_default();
        let value = self.ref_value(path);
        if path.strip_prefix(git).ok().and_then(|name| packed.get(name)) == value.as_ref() {
            return Ok(());
        }
        if self.is_hosts_own_branch(path) {
            return Err(Errno::ROFS);
        }
        // Without the note, its commits no longer count as the user's, which errs on the safe side.
        if let Some(repository) = self.repositories.open(&self.folders, git) {
            repository.record_move(&self.folders, value.and_then(|it| id_of(&it)), None);
        }
        Ok(())
    }

    /// The guest is about to move a folder. If that is a git folder, its commits stay the user's wherever it goes.
    pub fn note_leaving(&self, folder: &Path) {
        let repository =
            self.rules.scan.git_folders.get(folder).and_then(|git| self.repositories.open(&self.folders, git));
        if let Some(repository) = repository {
            // Without the note they would count as the guest's, which errs on the safe side.
            for tip in repository.tips(&self.folders, "refs/heads") {
                repository.record_move(&self.folders, Some(tip), None);
            }
        }
    }

    /// Gives the host these bytes at a pointer, as the guest's change.
    pub(super) fn write_pointer(&mut self, path: &Path, bytes: &[u8], is_unseen: bool) -> Result<()> {
        let is_same = match parse_ref(bytes) {
            Some(value) => self.ref_value(path) == Some(value) && !self.folders.is_absent(path),
            None => self.folders.read(path, MAX_FILE).is_ok_and(|old| old == bytes),
        };
        if is_same {
            return Ok(());
        }
        self.record_authorship(path, bytes)?;
        // In the file server, the guest's git has this lock, or has just had it.
        let folders = self.folders.try_clone().map_err(errno)?;
        make_folders(&folders, path.parent().unwrap_or(path))?;
        let _lock =
            self.event_log.is_users.then(|| GitLock::take(&folders, path)).transpose().map_err(|_| Errno::BUSY)?;
        let mode = self.folders.metadata(path)?.map_or(0o100644, |host| host.mode);
        self.around_unseen(&[(path, Intent::Destroy)], is_unseen, |folders| write_file(folders, path, bytes, mode))
    }

    fn land_pointer(&mut self, path: &Path) -> Result<()> {
        let Some(((_, pointer), held)) = self.pointer(path).zip(self.held_at(path)) else { return Ok(()) };
        let bytes = self.held_content(path);
        // One that was only held along with the others is as the host has it.
        if let Some(bytes) = bytes.as_ref().filter(|bytes| self.shown_content(path).as_ref() != Some(bytes)) {
            let whole = self.restored(path, pointer, bytes).ok_or(Errno::INVAL)?;
            if !matches!(pointer, Pointer::Head | Pointer::Branch)
                && held.origin.stamp != self.folders.metadata(path)?.as_ref().map(Stamp::of)
                && !self.is_as_seen(path, held.origin)?
            {
                return Err(Errno::STALE);
            }
            self.write_pointer(path, &whole, whole != *bytes)?;
        }
        self.stop_keeping(path, bytes.as_deref().and_then(parse_ref).and_then(|value| id_of(&value)));
        self.end_hold(path)
    }

    fn release_checkout(&mut self, worktree: &Worktree) -> Result<()> {
        let head = worktree.git.join("HEAD");
        let branch = Self::branch_of(worktree, self.guests_ref(&head, None));
        let files = Vec::from_iter([Some(worktree.git.join("index")), branch, Some(head)].into_iter().flatten());
        let held = Vec::from_iter(files.iter().filter(|path| self.held_at(path).is_some()));
        if held.is_empty() || held.iter().any(|path| self.being_written.contains(path.as_path())) {
            return Ok(());
        }
        let commits = [self.hosts_commit(worktree), self.guests_commit(worktree, None)];
        self.auto_apply_worktree(worktree, commits[1])?;
        let Some(changes) = self.admitted_checkout(worktree, None) else { return Ok(()) };
        self.approve(worktree, &changes);
        held.into_iter().try_for_each(|path| self.land_pointer(path))?;
        if self.event_log.is_users {
            self.check_out(worktree, &Self::changes_between(worktree, commits).unwrap_or_default())?;
        }
        Ok(())
    }

    /// Lands whatever of a repository's refs and indexes need not be held any more, and keeps the commits of the rest.
    pub fn release_git(&mut self, git: &Path) -> Result<()> {
        let common = common_folder(git);
        let may_have_approved = self.event_log.is_users || !self.kept_commits.is_empty();
        self.follow_git(common)?;
        let checkouts = self.checkouts(common);
        checkouts.iter().try_for_each(|worktree| self.release_checkout(worktree))?;
        for (path, pointer) in self.held_pointers(common) {
            let bytes = self.held_content(&path).and_then(|bytes| self.restored(&path, pointer, &bytes));
            let is_alone = self.checkout_of(&path).is_none() && !self.being_written.contains(&*path);
            if is_alone && bytes.as_ref().is_some_and(|bytes| self.admits_alone(&path, bytes)) {
                self.land_pointer(&path)?;
            } else if let Some(commit) = bytes.as_deref().and_then(parse_ref).and_then(|value| id_of(&value)) {
                self.keep(&path, commit)?;
            }
        }
        // A fetch can leave many refs held.
        let kinds = [AuxRef::Reflog, AuxRef::Operation, AuxRef::Ref];
        self.release_aux_refs(common, if may_have_approved { &kinds } else { &kinds[..2] })
    }

    /// Every repository with a pointer that is held.
    pub fn release_all(&mut self) -> Result<()> {
        let held = self.event_log.overlay_entries.iter().filter(|(_, overlaid)| overlaid.kind == OverlayKind::Held);
        let repositories =
            BTreeSet::from_iter(held.filter_map(|(path, _)| Some(common_folder(self.pointer(path)?.0).to_owned())));
        repositories.iter().try_for_each(|common| self.release_git(common))
    }

    /// Gives the commit that is held at `path` a ref on the host, in place of the one that was held there before.
    pub(super) fn keep(&mut self, path: &Path, commit: ObjectId) -> Result<()> {
        let repository = self.pointer(path).and_then(|(git, _)| self.repositories.open(&self.folders, git));
        let Some(repository) = repository.filter(|it| it.store.commit(commit).is_some()) else { return Ok(()) };
        let is_hosts = self.ref_value(path).and_then(|value| id_of(&value)) == Some(commit);
        if !is_hosts {
            self.add_keeping_ref(&repository, commit)?;
        }
        if self.kept_commits.get(path) != Some(&commit) {
            self.stop_keeping(path, None);
        }
        if !is_hosts {
            self.kept_commits.insert(path.into(), commit);
        }
        Ok(())
    }

    /// Removes the ref of what was last kept for `path`, and that of `commit`, unless another hold needs it.
    pub(in crate::changes) fn stop_keeping(&mut self, path: &Path, commit: Option<ObjectId>) {
        let Some(repository) = self.pointer(path).and_then(|(git, _)| self.repositories.open(&self.folders, git))
        else {
            return;
        };
        for commit in BTreeSet::from_iter(self.kept_commits.remove(path).into_iter().chain(commit)) {
            if self.kept_commits.values().all(|other| *other != commit) {
                self.remove_keeping_ref(&repository, commit);
            }
        }
    }

    pub(super) fn add_keeping_ref(&self, repository: &Repository, id: ObjectId) -> Result<()> {
        let file = repository.common.join(keeping_ref(id));
        match self.ref_value(&file) {
            Some(_) => Ok(()),
            None => write_file(&self.folders, &file, format!("{id}\n").as_bytes(), 0o100644),
        }
    }

    /// Often there is no such ref. One that stays keeps a commit for too long, and does no other harm.
    pub(super) fn remove_keeping_ref(&self, repository: &Repository, commit: ObjectId) {
        match self.try_remove_keeping_ref(repository, commit) {
            Ok(()) | Err(Errno::NOENT) => {}
            Err(error) => tracing::warn!(%error, %commit, "cannot delete the ref that kept a held commit"),
        }
    }

    fn try_remove_keeping_ref(&self, repository: &Repository, commit: ObjectId) -> Result<()> {
        let name = keeping_ref(commit);
        let packed = repository.common.join("packed-refs");
        if self.packed_refs_at(&packed).ok_or(Errno::NOENT)?.contains_key(&name) {
            let _lock = GitLock::take(&self.folders, &packed).map_err(|_| Errno::BUSY)?;
            let rest = without_refs(&self.folders.read(&packed, MAX_FILE)?, &HashSet::from([&*name]));
            write_file(&self.folders, &packed, &rest, 0o100644)?;
        }
        let file = repository.common.join(name);
        self.folders.unlink(&file, AtFlags::empty())?;
        // Its folders stay while they have other refs.
        match file.ancestors().skip(1).take(2).try_for_each(|folder| self.folders.unlink(folder, AtFlags::REMOVEDIR)) {
            Err(Errno::NOTEMPTY) => Ok(()),
            other => other,
        }
    }
}
