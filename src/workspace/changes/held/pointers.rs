//! Checks the guest's version of a pointer: `HEAD`, an index, a branch, the stash, or a file of many refs.

use super::approval::Placement;
use crate::changes::Recorder;
use crate::git::refs::{Packed, branch_of, head_commit, id_of, ids_in, packed_line, parse_ref};
use crate::git::{
    Difference, Index, MAX_FILE, Repository, Worktree, common_folder, git_folders, pointer_target, ref_store, reftable,
};
use crate::guard::git_file::{GitFile, classify};
use crate::mask::GuestWork;
use gix::ObjectId;
use gix::bstr::{BString, ByteSlice};
use gix::objs::Kind;
use rustix::fs::FileType;
use sbx_base::path_patterns::folded;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// A branch that gains more at once is held, unchecked.
const MAX_CHECKED_COMMITS: usize = 5000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pointer {
    Head,
    Index,
    Branch,
    /// Its ref or its reflog.
    Stash,
    /// `packed-refs`, or a reftable's list. It has many refs, so it cannot be held, and is refused instead.
    RefStore,
}

/// A version that the guest is about to give a pointer.
pub type Proposed<'a> = Option<(&'a Path, &'a [u8])>;

fn pointer_named(names: &[&str]) -> Option<Pointer> {
    match names {
        [.., last] if last.ends_with(".lock") => None,
        ["HEAD"] => Some(Pointer::Head),
        ["index"] => Some(Pointer::Index),
        ["refs", "heads", _, ..] => Some(Pointer::Branch),
        ["refs", "stash"] | ["logs", "refs", "stash"] => Some(Pointer::Stash),
        ["packed-refs"] | ["reftable", "tables.list"] => Some(Pointer::RefStore),
        _ => None,
    }
}

/// What the new side stages differently. A path in conflict is listed once for each of its versions.
fn staged_changes(worktree: &Worktree, old: &Index, new: &Index) -> Option<Vec<Difference>> {
    let store = worktree.store();
    let mut changes = Vec::new();
    for name in old.differing(new) {
        let known = Vec::from_iter(old.files.get(name).into_iter().flatten().filter_map(|staged| staged.entry()));
        let change = |new| Difference { path: name.clone(), old: known.first().copied(), new };
        for staged in new.files.get(name).into_iter().flatten() {
            let entry = staged.entry()?;
            if entry.is_tree() && !known.contains(&entry) {
                let inside = store.diff(store.hash.empty_tree(), entry.id)?.into_iter();
                let inside = inside.map(|it| Difference { path: BString::from([&name[..], &it.path].concat()), ..it });
                changes.extend(inside.filter(|it| old.entry(it.path.as_ref()) != it.new));
            } else if !known.contains(&entry) {
                changes.push(change(Some(entry)));
            }
        }
        if !new.files.contains_key(name) && !name.ends_with(b"/") {
            changes.push(change(None));
        }
    }
    Some(changes)
}

impl Recorder {
    /// What `path` is, and its git folder.
    pub fn pointer<'a>(&self, path: &'a Path) -> Option<(&'a Path, Pointer)> {
        let (git, _) = classify(&self.rules, path)?;
        let names = Vec::from_iter(path.strip_prefix(git).ok()?.iter().map(|name| name.to_str().unwrap_or("?")));
        let pointer = pointer_named(&names)?;
        let is_shared = !matches!(pointer, Pointer::Head | Pointer::Index) && names[0] != "reftable";
        (!is_shared || common_folder(git) == git).then_some((git, pointer))
    }

    /// Whether git would read it as a ref, a reflog, an index or an object, while sbx could not: it is a link or a
    /// pipe, or has a name that only some file systems take for git's. No link or pipe in a git folder is regular, since
    /// git would write through it: to `COMMIT_EDITMSG`, for one.
    pub fn is_irregular(&self, path: &Path, kind: FileType) -> bool {
        let Some((git, file)) = classify(&self.rules, path) else { return false };
        let names = path.strip_prefix(git).map(folded).unwrap_or_default();
        let is_read = ["head", "index", "refs", "packed-refs", "reftable", "logs", "objects", "lfs", "rr-cache"]
            .contains(&&*names[0]);
        let spelt = Vec::from_iter(names.iter().map(|name| if name == "head" { "HEAD" } else { name }));
        let is_alias = self.pointer(path).is_none() && common_folder(git) == git && pointer_named(&spelt).is_some();
        kind.is_symlink() || kind.is_fifo() || (is_read && !kind.is_file()) || (is_alias && file != GitFile::Cache)
    }

    /// Whether it is a table that a reftable has in use. Git never changes one.
    pub fn is_live_table(&self, path: &Path) -> bool {
        let list =
            path.parent().filter(|folder| folder.ends_with("reftable") && self.rules.git_folder_of(folder).is_some());
        let list =
            list.and_then(|folder| self.folders.read(&folder.join("tables.list"), MAX_FILE).ok()).unwrap_or_default();
        list.lines().any(|name| path.file_name().is_some_and(|own| own.as_encoded_bytes() == name))
    }

    /// The worktrees of a repository that are on the host, the main one first.
    pub(super) fn checkouts(&self, common: &Path) -> Vec<Worktree> {
        let is_on_host =
            |top: &Path| self.folders.0.iter().any(|(root, _)| top.starts_with(root) || root.starts_with(top));
        let all = git_folders(&self.folders, common).into_iter().rev().filter_map(|git| self.masks().worktree_at(&git));
        all.filter(|worktree| is_on_host(&worktree.top)).collect()
    }

    /// The value of the ref at `path`, as the guest sees it.
    pub(super) fn guests_ref(&self, path: &Path, proposed: Proposed<'_>) -> Option<String> {
        match (proposed.filter(|(own, _)| *own == path), self.held_at(path)) {
            (Some((_, bytes)), _) => parse_ref(bytes),
            (None, Some(held)) => parse_ref(&self.object_content(held.object?)?),
            (None, None) => self.ref_value(path),
        }
    }

    /// The file of the branch that a worktree is on.
    pub(super) fn branch_of(worktree: &Worktree, head: Option<String>) -> Option<PathBuf> {
        Some(worktree.repository.common.join(branch_of(&head?)?))
    }

    pub(super) fn guests_commit(&self, worktree: &Worktree, proposed: Proposed<'_>) -> Option<ObjectId> {
        let commit = head_commit(&worktree.git, |path| self.guests_ref(path, proposed));
        id_of(&commit?).filter(|id| !id.is_null())
    }

    pub(super) fn hosts_commit(&self, worktree: &Worktree) -> Option<ObjectId> {
        worktree.repository.head(&self.folders, &worktree.git).filter(|id| !id.is_null())
    }

    pub(super) fn changes_between(worktree: &Worktree, commits: [Option<ObjectId>; 2]) -> Option<Vec<Difference>> {
        let store = worktree.store();
        // The host's may have been pruned, and then all of the guest's is checked.
        store.diff(store.tree_of(commits[0]).unwrap_or(store.hash.empty_tree()), store.tree_of(commits[1])?)
    }

    /// What moving a worktree of the host's to `commit` would change. `None` if that must not happen.
    fn admitted_move(&self, worktree: &Worktree, commit: Option<ObjectId>) -> Option<Vec<Difference>> {
        let from = self.hosts_commit(worktree);
        if from == commit || commit.is_none() {
            return Some(Vec::new());
        }
        let changes = Self::changes_between(worktree, [from, commit])?;
        let is_staged = |change: &Difference| {
            let index = self.masks().shown_index(worktree);
            index.is_some_and(|index| index.entry(change.path.as_ref()) == change.new && !index.is_sparse)
        };
        let is_admitted =
            |change: &Difference| self.admits(worktree, change, Placement::CheckedOut) || is_staged(change);
        (changes.iter().all(is_admitted) && self.unapproved_on_the_way(worktree, commit?)?.is_empty())
            .then_some(changes)
    }

    /// The versions of triggers, in the commits before `commit` that no branch has yet, which may not reach the host
    /// unasked. A later commit may have taken one back, but a reset, a rebase or a bisection would put it in place.
    pub(super) fn unapproved_on_the_way(&self, worktree: &Worktree, commit: ObjectId) -> Option<Vec<Difference>> {
        let repository = &worktree.repository;
        let store = worktree.store();
        let branches = ref_store::list(&self.folders, &repository.common, "refs/heads").into_values();
        let known = branches.filter_map(|value| id_of(&value)).chain(self.hosts_commit(worktree));
        let new = store.commits_beyond(commit, known.collect(), MAX_CHECKED_COMMITS + 1);
        let mut found = Vec::new();
        for id in new.iter().filter(|id| **id != commit) {
            let parent = store.commit(*id)?.parents.first().copied();
            found.extend(Self::changes_between(worktree, [parent, Some(*id)])?.into_iter().filter(|change| {
                let path = worktree.path_of(change.path.as_ref());
                change.new.is_some_and(|new| self.guards(&path, sbx_host::fs::file_type(new.mode())).is_some())
                    && !self.admits(worktree, change, Placement::Aside)
            }));
        }
        (new.len() <= MAX_CHECKED_COMMITS).then_some(found)
    }

    fn admitted_index(&self, worktree: &Worktree, bytes: &[u8]) -> Option<Vec<Difference>> {
        // If the user's is damaged, all of the guest's is checked.
        let old = self.masks().shown_index(worktree).unwrap_or_else(|| Index::empty(worktree.store().hash).into());
        let changes = staged_changes(worktree, &old, &worktree.parse_index(&self.folders, bytes)?)?;
        changes.iter().all(|change| self.admits(worktree, change, Placement::CheckedOut)).then_some(changes)
    }

    /// What the guest's `HEAD`, branch and index would change in a worktree. `None` if they have to be held.
    pub(super) fn admitted_checkout(&self, worktree: &Worktree, proposed: Proposed<'_>) -> Option<Vec<Difference>> {
        let head = worktree.git.join("HEAD");
        let index = worktree.git.join("index");
        let branch = Self::branch_of(worktree, self.guests_ref(&head, proposed));
        let is_there = |path: &Path| {
            proposed.is_some_and(|(own, _)| own == path)
                || self.held_content(path).is_some()
                || !self.folders.is_absent(path)
        };
        let is_readable = |path: &Path| {
            !is_there(path)
                || self.guests_ref(path, proposed).is_some_and(|value| path == head || id_of(&value).is_some())
        };
        let is_local = |branch: &Path| self.pointer(branch).is_some_and(|(_, pointer)| pointer == Pointer::Branch);
        let has_reftable = reftable::read(&self.folders, &worktree.git).is_some();
        let has_plain_refs =
            is_readable(&head) && branch.as_deref().is_none_or(|branch| is_local(branch) && is_readable(branch));
        if !has_reftable && !has_plain_refs {
            return None;
        }
        let mut changes = if has_reftable {
            Vec::new()
        } else {
            self.admitted_move(worktree, self.guests_commit(worktree, proposed))?
        };
        let staged = proposed.filter(|(path, _)| *path == index).map(|(_, bytes)| bytes.to_vec());
        if let Some(bytes) = staged.or_else(|| self.held_content(&index)) {
            changes.extend(self.admitted_index(worktree, &bytes)?);
        }
        Some(changes)
    }

    /// What a commit has beyond the user's own, for a branch that no worktree is on.
    pub(super) fn changes_aside(&self, worktree: &Worktree, commit: ObjectId) -> Option<Vec<Difference>> {
        let base = worktree.repository.bases_of_new(&self.folders, commit).first().copied();
        Self::changes_between(worktree, [base, Some(commit)])
    }

    pub(super) fn admits_aside(&self, repository: &Repository, commit: ObjectId) -> bool {
        let admits = |worktree: &Worktree| {
            let changes = self.changes_aside(worktree, commit);
            changes.is_some_and(|all| all.iter().all(|change| self.admits(worktree, change, Placement::Aside)))
                && self.unapproved_on_the_way(worktree, commit).is_some_and(|found| found.is_empty())
        };
        repository.store.commit(commit).is_some() && self.checkouts(&repository.common).first().is_none_or(admits)
    }

    /// Whether the stashes that `text` names, and the host does not have yet, could be applied there.
    pub(super) fn admits_stashes(&self, repository: &Repository, text: &[u8]) -> bool {
        let Some(worktree) = self.checkouts(&repository.common).into_iter().next() else { return true };
        let known = ref_store::stashes(&self.folders, &repository.common);
        BTreeSet::from_iter(ids_in(text)).difference(&known).all(|stash| {
            let Some(changes) = repository.store.stashed(*stash) else { return false };
            // `git stash branch` checks out the commit that it was made on.
            let base = repository.store.commit(*stash).and_then(|commit| commit.parents.first().copied());
            let is_admitted = changes.iter().all(|change| self.admits(&worktree, change, Placement::Aside))
                && base.is_some_and(|base| self.admits_aside(repository, base));
            if is_admitted {
                self.approve(&worktree, &changes);
            }
            is_admitted
        })
    }

    /// Each ref of a `packed-refs` or a reftable. Git may read either of two lines for one name, so both are listed.
    fn stored_refs(&self, git: &Path, path: &Path, bytes: &[u8]) -> Option<Vec<(PathBuf, String)>> {
        if path.ends_with("tables.list") {
            return Some(reftable::read_stack(&self.folders, git, bytes)?.into_iter().collect());
        }
        let lines = bytes.lines().filter(|line| !line.starts_with(b"#") && !line.starts_with(b"^"));
        lines.map(|line| packed_line(line).map(|(name, id)| (name.into(), id))).collect()
    }

    /// The moves of branches and of `HEAD` that a new `packed-refs` or reftable would make. `None` if one must not be.
    pub(super) fn admitted_store(&self, git: &Path, path: &Path, bytes: &[u8]) -> Option<Vec<[Option<ObjectId>; 2]>> {
        let new = self.stored_refs(git, path, bytes)?;
        let common = common_folder(git);
        let mut current: Packed = ref_store::list(&self.folders, common, "refs");
        current.extend(ref_store::value(&self.folders, git, "HEAD".as_ref()).map(|head| ("HEAD".into(), head)));
        let stored = self.folders.read(path, MAX_FILE).ok().and_then(|old| self.stored_refs(git, path, &old));
        let stored = BTreeSet::from_iter(stored.into_iter().flatten());
        let changed =
            Vec::from_iter(new.iter().filter(|it| current.get(&it.0) != Some(&it.1) && !stored.contains(*it)));
        let kept = BTreeSet::from_iter(new.iter().map(|(name, _)| name));
        let mut deleted = stored.iter().filter(|(name, _)| !kept.contains(name)).map(|(name, _)| common.join(name));
        if self.has_held_pointers(git) && deleted.any(|path| self.is_hosts_own_branch(&path)) {
            return None;
        }
        let mut moves = Vec::new();
        for (name, value) in changed {
            let repository = self.repositories.open(&self.folders, git);
            let names = folded(name);
            let is_admitted = match Vec::from_iter(names.iter().map(String::as_str))[..] {
                ["refs", "replace", ..] => false,
                // The tree that a merge has just made, for `git diff`.
                ["auto_merge"] => matches!(repository?.store.header(id_of(value)?)?, (Kind::Tree, _)),
                ["refs", "stash"] => {
                    self.held_at(&common.join(name)).is_none() && self.admits_stashes(&*repository?, value.as_bytes())
                }
                ["head"] | ["refs", "heads", ..] => {
                    moves.push([current.get(name).and_then(|old| id_of(old)), id_of(value)]);
                    // `git init` writes `HEAD` before there are objects.
                    repository
                        .map_or(id_of(value).is_none(), |it| self.admits_stored_move(&it, git, (name, value), &new))
                }
                _ => !self.checks_names_in(git) || self.admits_value(&*repository?, value),
            };
            if !is_admitted {
                return None;
            }
        }
        (!path.ends_with("tables.list") || self.admits_tables(git, bytes)?).then_some(moves)
    }

    fn admits_stored_move(
        &self,
        repository: &Repository,
        git: &Path,
        (name, value): (&Path, &str),
        new: &[(PathBuf, String)],
    ) -> bool {
        let value_of = |branch: &Path| {
            let listed = new.iter().find(|(name, _)| name == branch).map(|(_, value)| value.clone());
            listed.or_else(|| ref_store::value(&self.folders, &repository.common, branch))
        };
        let commit = match branch_of(value) {
            Some(branch) if name == "HEAD" && branch.starts_with("refs/heads") => {
                value_of(branch).and_then(|it| id_of(&it))
            }
            Some(_) => return false,
            None => id_of(value),
        };
        let is_on_it = |worktree: &Worktree| {
            let head = ref_store::value(&self.folders, &worktree.git, "HEAD".as_ref());
            if name == "HEAD" { worktree.git == git } else { head.as_deref().and_then(branch_of) == Some(name) }
        };
        match self.checkouts(&repository.common).into_iter().find(is_on_it) {
            Some(worktree) => {
                self.admitted_move(&worktree, commit).is_some() && self.admitted_checkout(&worktree, None).is_some()
            }
            None => commit.is_none_or(|commit| self.admits_aside(repository, commit)),
        }
    }

    /// Whether the `.git` file at `path` may lead where `text` says: what is checked out there becomes that folder's.
    pub(super) fn admits_worktree(&self, path: &Path, text: &[u8]) -> bool {
        let top: PathBuf = path.with_file_name("").components().collect();
        let Some(git) = pointer_target(&top, text) else { return false };
        if self.rules.scan.worktrees.get(&*git).is_some_and(|known| known.0 == top) {
            return true;
        }
        let is_harmless = |repository: Arc<Repository>| {
            let worktree = Worktree { top: top.clone(), git: git.clone(), repository };
            let mut changes = Self::changes_between(&worktree, [None, self.hosts_commit(&worktree)])?;
            changes.extend(staged_changes(
                &worktree,
                &Index::empty(worktree.store().hash),
                &*self.masks().hosts_index(&worktree)?,
            )?);
            Some(changes.iter().all(|change| self.admits(&worktree, change, Placement::Aside)))
        };
        // A hidden file there could pass for one that is tracked.
        self.masks().concealed_beneath(&top).is_empty()
            && self.repositories.open(&self.folders, &git).is_none_or(|it| is_harmless(it) == Some(true))
    }
}
