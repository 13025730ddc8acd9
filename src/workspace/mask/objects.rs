//! Hides the loose objects that have a secret which was never committed: those of a stash, an undone `add` or commit.
//!
//! The trees and commits that lead to one are hidden too, so a guest never learns an id to point a ref at. Where a
//! stash or a reflog names such a commit, the guest gets a substitute without the secret. That keeps its `git fsck`
//! content, and has its `git gc` keep all else that the real one needs.

use super::Masks;
use crate::git::refs::ids_in;
use crate::git::{Difference, Entry, MAX_FILE, Repository, Walk, Worktree, git_folders, ref_store, reftable};
use crate::identity::Fingerprint;
use gix::ObjectId;
use gix::bstr::{BStr, ByteSlice};
use gix::objs::Kind;
use sbx_base::sync::lock;
use sbx_base::text::dotenv;
use sbx_secret_scan::{FileKind, MAX_SCANNED, detectors, variable};
use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};

/// A shorter value is too likely to stand in other files by chance.
const MIN_VALUE: usize = 8;
const MAX_VALUES: usize = 2000;
/// A blob that looks secret may be loose while its commit is packed. So many of the newest commits are searched for it.
const MAX_SEARCHED: usize = 2000;
/// These name commits that no branch may have.
const NOTES: [&str; 6] = [
    "ORIG_HEAD",
    "MERGE_AUTOSTASH",
    "rebase-merge/autostash",
    "rebase-apply/autostash",
    "refs/stash",
    "logs/refs/stash",
];

#[derive(Default)]
pub struct LooseObjects {
    is_fresh: bool,
    /// The files that the user's git changes when it makes or drops an object that no ref has.
    watched: HashMap<PathBuf, Option<Fingerprint>>,
    tips: BTreeSet<ObjectId>,
    loose: HashSet<ObjectId>,
    /// What the refs lead to through loose objects.
    reachable: HashSet<ObjectId>,
    /// What they lead to through any.
    searched: HashSet<ObjectId>,
    /// Whether each of the others is hidden.
    verdicts: HashMap<ObjectId, bool>,
    /// The secrets in the work files that are hidden.
    values: Option<Vec<Vec<u8>>>,
    /// By the real commit. `None` if it cannot be written.
    substitutes: HashMap<ObjectId, Option<ObjectId>>,
}

impl LooseObjects {
    pub fn mark_stale(&mut self) {
        self.is_fresh = false;
    }

    fn is_private(&self, id: ObjectId) -> bool {
        self.loose.contains(&id) && !self.reachable.contains(&id)
    }
}

fn looks_like_dotenv(content: &[u8]) -> bool {
    let assignments =
        sbx_base::text::decode(content.into(), "it").and_then(|text| dotenv::parse(&text)).unwrap_or_default();
    let mut values = assignments.iter().filter_map(|one| Some((&one.name, &one.value.as_ref()?.0)));
    values.any(|(name, value)| variable::names_secret(name) && !variable::is_harmless(name, value))
}

struct LooseScan<'a> {
    masks: Masks<'a>,
    repository: &'a Repository,
    known: &'a mut LooseObjects,
}

impl LooseScan<'_> {
    fn tips(&self) -> BTreeSet<ObjectId> {
        let Self { masks, repository, .. } = self;
        repository.tips(masks.folders, "refs").into_iter().chain(repository.left(masks.folders)).collect()
    }

    /// What the guest itself does to these files neither makes a secret nor takes one off a ref.
    fn has_user_been_there(&mut self) -> bool {
        let mut has_changed = false;
        for git in git_folders(self.masks.folders, &self.repository.common) {
            for path in ["index", "logs/HEAD", "logs/refs/stash", "ORIG_HEAD", "reftable/tables.list"]
                .map(|name| git.join(name))
            {
                let now = self.masks.folders.metadata(&path).ok().flatten();
                let fingerprint = now.as_ref().map(Fingerprint::of);
                let is_guests = now.is_some_and(|now| self.masks.guest.has_written(&path, &now));
                has_changed |= self.known.watched.insert(path, fingerprint) != Some(fingerprint) && !is_guests;
            }
        }
        has_changed
    }

    fn find_reachable(&mut self) {
        let tips = self.tips();
        let store = &self.repository.store;
        let is_kept = |old: &ObjectId| {
            tips.contains(old) || tips.difference(&self.known.tips).any(|new| store.is_ancestor(*old, *new))
        };
        if !self.known.tips.iter().all(is_kept) {
            self.known.reachable.clear();
            self.known.searched.clear();
        }
        let mut pending = Vec::from_iter(tips.iter().copied());
        while let Some(id) = pending.pop() {
            if !self.known.loose.contains(&id) || !self.known.reachable.insert(id) {
                continue;
            }
            // A blob is not opened only to learn that it is one.
            match store.header(id).map(|(kind, _)| kind) {
                Some(Kind::Tree) => {
                    for entry in
                        store.tree(id).unwrap_or_default().values().filter(|it| self.known.loose.contains(&it.id))
                    {
                        if entry.is_tree() {
                            pending.push(entry.id);
                        } else {
                            self.known.reachable.insert(entry.id);
                        }
                    }
                }
                _ => pending.extend(store.children(id)),
            }
        }
        self.known.tips = tips;
    }

    fn is_in_history(&mut self, blob: ObjectId) -> bool {
        let store = &self.repository.store;
        let searched = &mut self.known.searched;
        if !searched.contains(&blob) {
            let mut walk =
                Walk::new(store, self.known.tips.iter().copied().filter(|tip| !searched.contains(tip)), HashSet::new());
            for (id, commit) in std::iter::from_fn(|| walk.next(store)).take(MAX_SEARCHED) {
                let mut pending = Vec::from_iter(searched.insert(id).then_some(commit.tree));
                while let Some(tree) = pending.pop() {
                    let entries = store.tree(tree).unwrap_or_default();
                    pending
                        .extend(entries.values().filter(|it| searched.insert(it.id) && it.is_tree()).map(|it| it.id));
                }
            }
            searched.extend(&self.known.tips);
        }
        searched.contains(&blob)
    }

    fn is_guests(&self, id: ObjectId) -> bool {
        let path = self.repository.store.loose_path(id);
        self.masks
            .folders
            .metadata(&path)
            .ok()
            .flatten()
            .is_some_and(|found| self.masks.guest.has_written(&path, &found))
    }

    /// Checks a blob as the work file that it was made from would be.
    fn check_named(&mut self, worktree: &Worktree, name: &BStr, entry: Entry) {
        if !self.known.is_private(entry.id) || self.known.verdicts.get(&entry.id) == Some(&true) {
            return;
        }
        let is_secret = !self.is_guests(entry.id) && self.masks.is_secret_blob(worktree, name, entry.id);
        let is_hidden = is_secret && !self.is_in_history(entry.id);
        self.known.verdicts.insert(entry.id, is_hidden);
    }

    fn refresh(&mut self, worktrees: &[Worktree]) {
        let folders = self.masks.folders;
        let store = &self.repository.store;
        self.known.loose = store.loose(folders);
        self.known.verdicts.clear();
        self.known.substitutes.retain(|_, substitute| substitute.is_some_and(|id| store.has(id)));
        self.known.values = None;
        self.known.is_fresh = true;
        self.find_reachable();
        let mut pending = Vec::new();
        let mut seen = HashSet::new();
        for worktree in worktrees {
            for (name, staged) in self.masks.hosts_index(worktree).iter().flat_map(|index| &index.files) {
                for entry in staged.iter().filter_map(|it| it.entry()) {
                    self.check_named(worktree, name.as_ref(), entry);
                }
            }
            let notes = NOTES
                .map(|name| worktree.git.join(name))
                .into_iter()
                .chain(folders.files_beneath(&worktree.git.join("logs")));
            for text in notes.filter_map(|path| folders.read(&path, MAX_FILE).ok()) {
                pending.extend(ids_in(&text).map(|id| (id, worktree)));
            }
            let logged = reftable::logs(folders, &worktree.git).into_iter().flat_map(|(_, entry)| entry.ids);
            pending.extend(logged.map(|id| (id, worktree)));
        }
        while let Some((id, worktree)) = pending.pop() {
            if !self.known.is_private(id) || !seen.insert(id) {
                continue;
            }
            for change in self.changes_of(id).unwrap_or_default() {
                if let Some(entry) = change.new {
                    self.check_named(worktree, change.path.as_ref(), entry);
                }
            }
            pending.extend(
                store.commit(id).into_iter().flat_map(|commit| commit.parents).map(|parent| (parent, worktree)),
            );
        }
    }

    fn changes_of(&self, id: ObjectId) -> Option<Vec<Difference>> {
        let store = &self.repository.store;
        let commit = store.commit(id)?;
        store.diff(store.tree_of(commit.parents.first().copied())?, commit.tree)
    }

    /// For a blob that nothing gives a name.
    fn looks_secret(&mut self, id: ObjectId) -> bool {
        let store = &self.repository.store;
        let small = store.header(id).filter(|(_, size)| *size <= super::tracked::MAX_COMPARED);
        let Some(content) = small.and_then(|_| store.blob(id)) else { return false };
        let values = self.known.values.get_or_insert_with(|| self.masks.hidden_values());
        values.iter().any(|value| content.contains_str(value))
            || (content.len() as u64 <= MAX_SCANNED
                && (FileKind::Other.holds_credential(&content) || looks_like_dotenv(&content)))
    }

    /// Whether it is a secret blob, or leads to one.
    fn leads_to_secret(&mut self, start: ObjectId) -> bool {
        let store = &self.repository.store;
        let mut pending = vec![(start, false)];
        while let Some((id, are_children_checked)) = pending.pop() {
            if !self.known.is_private(id) || self.known.verdicts.contains_key(&id) {
                continue;
            }
            let children = store.children(id);
            if !are_children_checked && !children.is_empty() {
                pending.push((id, true));
                pending.extend(children.into_iter().map(|child| (child, false)));
                continue;
            }
            let is_hidden = match children.is_empty() {
                true => !self.is_guests(id) && self.looks_secret(id) && !self.is_in_history(id),
                false => children.iter().any(|child| self.known.verdicts.get(child) == Some(&true)),
            };
            self.known.verdicts.insert(id, is_hidden);
        }
        self.known.is_private(start) && self.known.verdicts.get(&start) == Some(&true)
    }

    /// Its parents have their substitutes already.
    fn write_substitute(&mut self, id: ObjectId) -> Option<ObjectId> {
        let store = &self.repository.store;
        let folders = self.masks.folders;
        let commit = store.commit(id)?;
        let shown = |parent: &ObjectId| self.known.substitutes.get(parent).copied().unwrap_or(Some(*parent));
        let parents: Vec<ObjectId> = commit.parents.iter().map(shown).collect::<Option<_>>()?;
        let mut changes = self.changes_of(id)?;
        changes.retain(|change| change.new.is_none_or(|entry| !self.leads_to_secret(entry.id)));
        let tree = store.edit(folders, store.tree_of(parents.first().copied())?, &changes)?;
        let mut text = format!("tree {tree}\n").into_bytes();
        text.extend(parents.iter().flat_map(|parent| format!("parent {parent}\n").into_bytes()));
        text.extend(store.read(id, Kind::Commit)?.lines_with_terminator().skip(1 + parents.len()).flatten());
        store.write(folders, Kind::Commit, &text)
    }

    fn substitute(&mut self, start: ObjectId) -> Option<ObjectId> {
        let mut pending = vec![(start, false)];
        while let Some((id, are_parents_done)) = pending.pop() {
            if !self.leads_to_secret(id) {
                self.known.substitutes.remove(&id);
            } else if self.known.substitutes.contains_key(&id) {
                continue;
            } else if are_parents_done {
                let substitute = self.write_substitute(id);
                self.known.substitutes.insert(id, substitute);
            } else {
                pending.push((id, true));
                let parents = self.repository.store.commit(id).into_iter().flat_map(|commit| commit.parents);
                pending.extend(parents.map(|parent| (parent, false)));
            }
        }
        self.known.substitutes.get(&start).copied().unwrap_or(Some(start))
    }
}

impl Masks<'_> {
    /// `question` is put with what is known of the repository's loose objects brought up to date.
    fn with_loose_scan<T>(&self, repository: &Repository, query: impl FnOnce(&mut LooseScan<'_>) -> T) -> T {
        let mut known = lock(&self.cache.objects).remove(&repository.common).unwrap_or_default();
        let mut loose_scan = LooseScan { masks: *self, repository, known: &mut known };
        if loose_scan.has_user_been_there() || !loose_scan.known.is_fresh {
            loose_scan.refresh(&self.worktrees_of(repository));
        }
        let result = query(&mut loose_scan);
        lock(&self.cache.objects).insert(repository.common.clone(), known);
        result
    }

    fn worktrees_of(&self, repository: &Repository) -> Vec<Worktree> {
        git_folders(self.folders, &repository.common).iter().filter_map(|git| self.worktree_at(git)).collect()
    }

    pub(super) fn hides_object(&self, repository: &Repository, id: ObjectId) -> bool {
        if lock(&self.cache.objects)
            .get(&repository.common)
            .is_some_and(|known| known.is_fresh && known.reachable.contains(&id))
        {
            return false;
        }
        self.with_loose_scan(repository, |loose_scan| {
            let is_new =
                !loose_scan.known.loose.contains(&id) && !self.folders.is_absent(&repository.store.loose_path(id));
            if is_new {
                loose_scan.known.loose.extend(repository.store.loose(self.folders));
            }
            // A fetch, or another sandbox, may have put it on a ref since.
            if loose_scan.leads_to_secret(id) && loose_scan.tips() != loose_scan.known.tips {
                loose_scan.refresh(&self.worktrees_of(repository));
            }
            loose_scan.leads_to_secret(id)
        })
    }

    /// Those of `ids` that are hidden.
    pub(super) fn hidden_among(
        &self,
        repository: &Repository,
        ids: impl Iterator<Item = ObjectId>,
    ) -> HashSet<ObjectId> {
        let suspects = self.with_loose_scan(repository, |loose_scan| {
            HashSet::<_>::from_iter(ids.filter(|id| loose_scan.leads_to_secret(*id)))
        });
        suspects.into_iter().filter(|id| self.hides_object(repository, *id)).collect()
    }

    /// The commit that the guest gets for a hidden one.
    pub(super) fn substitute(&self, repository: &Repository, id: ObjectId) -> Option<ObjectId> {
        self.with_loose_scan(repository, |loose_scan| loose_scan.substitute(id))
    }

    /// Each real commit by its substitute.
    pub(super) fn originals(&self, repository: &Repository) -> HashMap<ObjectId, ObjectId> {
        let all = lock(&self.cache.objects);
        let substitutes = all.get(&repository.common).into_iter().flat_map(|known| &known.substitutes);
        substitutes.filter_map(|(real, substitute)| Some(((*substitute)?, *real))).collect()
    }

    fn is_secret_blob(&self, worktree: &Worktree, name: &BStr, id: ObjectId) -> bool {
        let path = worktree.path_of(name);
        let kind = if self.folders.root_of(&path).is_some() { self.kind_of(&path) } else { Some(FileKind::of(&path)) };
        let Some(kind) = kind.filter(|kind| *kind != FileKind::Exempt) else {
            return self.rules.masks(self.folders, &path);
        };
        let limit = if kind.is_suspect() { super::tracked::MAX_COMPARED } else { MAX_SCANNED };
        let small = worktree.store().header(id).filter(|(_, size)| *size <= limit);
        let is_secret = match small.and_then(|_| worktree.store().blob(id)) {
            Some(content) => {
                kind.holds_credential(&content) && self.adds_secret(worktree, &path, kind, &content) != Some(false)
            }
            None => kind.is_suspect(),
        };
        is_secret || self.rules.masks(self.folders, &path)
    }

    /// What would give a hidden work file away, if it stood in another.
    pub(super) fn hidden_values(&self) -> Vec<Vec<u8>> {
        let mut values = BTreeSet::new();
        for path in self.concealed_beneath(Path::new("/")) {
            let content = self.folders.read(&path, super::tracked::MAX_COMPARED).unwrap_or_default();
            let kind = if self.rules.masks(self.folders, &path) { None } else { self.kind_of(&path) };
            let parts = kind.iter().flat_map(|kind| kind.secrets(&content)).take(MAX_VALUES / 10);
            let is_telling =
                |part: &Vec<u8>| part.len() >= MIN_VALUE && (detectors::has_token(part) || !part.starts_with(b"-----"));
            values.extend(parts.filter(is_telling).chain((!content.is_empty()).then(|| content.clone())));
        }
        values.into_iter().take(MAX_VALUES).collect()
    }

    /// The hidden files, and those in stashes, that git has in a pack.
    pub fn packed_secrets(&self, hidden: &[PathBuf]) -> BTreeSet<PathBuf> {
        let mut packed = BTreeSet::new();
        let is_packed = |worktree: &Worktree, id| {
            worktree.store().has(id) && self.folders.is_absent(&worktree.store().loose_path(id))
        };
        for path in hidden {
            let found = self.worktree_of(path).zip(self.folders.read(path, super::tracked::MAX_COMPARED).ok());
            let Some((worktree, content)) = found.filter(|(_, content)| !content.is_empty()) else { continue };
            let is_known = worktree.store().id_of(Kind::Blob, &content).is_some_and(|id| is_packed(&worktree, id));
            if is_known && !self.is_committed(&worktree, path, &content) {
                packed.insert(path.clone());
            }
        }
        for (git, top) in &self.rules.scan.worktrees {
            let stashes = ref_store::stashes(self.folders, git);
            let repository = (!stashes.is_empty()).then(|| self.repositories.open(self.folders, git));
            let Some(repository) = repository.flatten() else { continue };
            let worktree = Worktree { top: top.0.clone(), git: git.0.clone(), repository };
            for change in stashes.into_iter().flat_map(|id| worktree.store().stashed(id)).flatten() {
                let is_secret = |entry: Entry| {
                    is_packed(&worktree, entry.id) && self.is_secret_blob(&worktree, change.path.as_ref(), entry.id)
                };
                if change.new.is_some_and(is_secret) {
                    packed.insert(worktree.path_of(change.path.as_ref()));
                }
            }
        }
        packed
    }
}
