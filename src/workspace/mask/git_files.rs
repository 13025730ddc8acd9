//! What the guest sees of git's own files: no hidden object, and no index, reflog or stash that names one.

use super::{Masks, Replacement, Visibility, logins, replaced};
use crate::git::refs::{id_of, ids_in, packed_line};
use crate::git::{Difference, Index, MAX_FILE, Repository, Worktree, top_of};
use crate::guard::git_file::{GitFile, classify};
use crate::identity::Fingerprint;
use gix::ObjectId;
use gix::bstr::ByteSlice;
use gix::index::entry::Flags;
use sbx_base::sync::lock;
use sbx_host::fs::Metadata;
use sbx_secret_scan::{FileKind, detectors};
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

const MAX_INDEXES: usize = 8;

/// Those that were last parsed, by their git folders.
pub type Indexes = HashMap<PathBuf, (Fingerprint, Option<Arc<Index>>)>;

fn swap_ids(line: &[u8], swaps: &HashMap<ObjectId, ObjectId>) -> Vec<u8> {
    let mut line = line.to_vec();
    let places = Vec::from_iter(line.split_inclusive(u8::is_ascii_whitespace).take(2).scan(0, |at, word| {
        let start = std::mem::replace(at, *at + word.len());
        Some(start..start + word.trim_ascii_end().len())
    }));
    for place in places {
        if let Some(other) = ObjectId::from_hex(&line[place.clone()]).ok().and_then(|id| swaps.get(&id)) {
            line[place].copy_from_slice(other.to_string().as_bytes());
        }
    }
    line
}

/// Without the logins and tokens that a command's arguments have left in it.
pub(super) fn redact_line(line: &[u8]) -> Vec<u8> {
    line.to_str().map_or(line.into(), |line| logins::out_of_urls(&detectors::redact(line.into())).into_bytes())
}

impl Masks<'_> {
    /// The host's index, with all that is in it.
    pub fn hosts_index(&self, worktree: &Worktree) -> Option<Arc<Index>> {
        let path = worktree.git.join("index");
        let hash = worktree.store().hash;
        let Some(metadata) = self.folders.metadata(&path).ok()? else { return Some(Arc::new(Index::empty(hash))) };
        let mut indexes = lock(&self.cache.indexes);
        if indexes.get(&worktree.git).is_none_or(|(known, _)| *known != Fingerprint::of(&metadata)) {
            if indexes.len() >= MAX_INDEXES {
                indexes.clear();
            }
            let index =
                self.folders.read(&path, MAX_FILE).ok().and_then(|bytes| worktree.parse_index(self.folders, &bytes));
            indexes.insert(worktree.git.clone(), (Fingerprint::of(&metadata), index.map(Arc::new)));
        }
        indexes.get(&worktree.git)?.1.clone()
    }

    /// The host's index as the guest sees it: no secret is staged, and no hidden file shows as deleted.
    pub fn shown_index(&self, worktree: &Worktree) -> Option<Arc<Index>> {
        let real = self.hosts_index(worktree)?;
        let mut shown = real.clone();
        let store = worktree.store();
        let hidden = self.hidden_among(&worktree.repository, real.files.values().flatten().map(|staged| staged.id));
        let hides_by_name = self.rules.scan.settings.hides_committed;
        if !hidden.is_empty() {
            let committed = store.tree_of(worktree.repository.head(self.folders, &worktree.git));
            for (name, _) in real.files.iter().filter(|(_, all)| all.iter().any(|staged| hidden.contains(&staged.id))) {
                let new = committed.and_then(|tree| store.entry(tree, name.as_ref()));
                Arc::make_mut(&mut shown).stage(&Difference { path: name.clone(), old: None, new });
            }
        }
        let mut flag = |name: &gix::bstr::BStr, flag: Flags| {
            if shown.files.contains_key(name) {
                Arc::make_mut(&mut shown).add_flag(name, flag);
            }
        };
        for name in real.files.keys().filter(|_| self.rules.has_masks() || hides_by_name) {
            let path = worktree.path_of(name.as_ref());
            let is_hidden_by_name = || {
                let suspect =
                    self.kind_of(&path).is_some_and(FileKind::is_suspect).then(|| self.folders.metadata(&path));
                matches!(suspect, Some(Ok(Some(metadata))) if self.hides_whatever_git_says(&path, &metadata))
            };
            if self.rules.masks(self.folders, &path) || (hides_by_name && is_hidden_by_name()) {
                flag(name.as_ref(), Flags::SKIP_WORKTREE);
            }
        }
        for name in self.guest.placeholder_files().iter().filter_map(|path| worktree.name_of(path)) {
            flag(name, Flags::ASSUME_VALID);
        }
        Some(shown)
    }

    fn hides_whatever_git_says(&self, path: &Path, metadata: &Metadata) -> bool {
        let is_file = metadata.kind().is_file();
        is_file
            && self.kind_of(path) != Some(FileKind::Settings)
            && self.visibility(path, metadata) == Visibility::Hidden
    }

    /// The index that the guest's git reads.
    pub fn guests_index(&self, worktree: &Worktree) -> Option<Arc<Index>> {
        match self.guest.held_content(&worktree.git.join("index")) {
            Some(held) => worktree.parse_index(self.folders, &held).map(Arc::new),
            None => self.shown_index(worktree),
        }
    }

    pub fn worktree_at(&self, git: &Path) -> Option<Worktree> {
        let known = self.rules.scan.worktrees.get(git).map(|top| top.0.clone());
        let top = known.or_else(|| top_of(self.folders, git))?;
        Some(Worktree { top, git: git.into(), repository: self.repositories.open(self.folders, git)? })
    }

    fn index_visibility(&self, git: &Path) -> Option<Visibility> {
        let worktree = self.worktree_at(git)?;
        let real = self.hosts_index(&worktree)?;
        let shown = self.shown_index(&worktree)?;
        let written = self.folders.metadata(&git.join("index")).ok()??.modified.seconds;
        let bytes = (!Arc::ptr_eq(&real, &shown)).then(|| shown.to_bytes(written))??;
        Some(Visibility::Replaced(Replacement::Index, bytes.into()))
    }

    pub(super) fn restore_index(&self, path: &Path, edited: &[u8]) -> Option<Vec<u8>> {
        let worktree = self.worktree_at(path.parent()?)?;
        let real = self.hosts_index(&worktree)?;
        let shown = self.shown_index(&worktree)?;
        let mut index = worktree.parse_index(self.folders, edited)?;
        for name in real.differing(&shown) {
            if index.entry(name.as_ref()) == shown.entry(name.as_ref()) {
                index.set(name.as_ref(), real.files.get(name));
            }
        }
        index.to_bytes(std::time::UNIX_EPOCH.elapsed().ok()?.as_secs() as i64 - 1)
    }

    /// Each line as the guest sees it. It does not see one that names a commit with no substitute.
    fn shown_lines<'a>(&self, repository: &Repository, text: &'a [u8]) -> Vec<(&'a [u8], Option<Vec<u8>>)> {
        let hidden = self.hidden_among(repository, ids_in(text));
        let swaps = HashMap::from_iter(hidden.iter().filter_map(|id| Some((*id, self.substitute(repository, *id)?))));
        let may_have_login = text.contains_str("://") || detectors::has_token(text);
        let show = |line: &[u8]| {
            let is_lost = ids_in(line).any(|id| hidden.contains(&id) && !swaps.contains_key(&id));
            let swapped = swap_ids(line, &swaps);
            (!is_lost).then(|| if may_have_login { redact_line(&swapped) } else { swapped })
        };
        text.lines_with_terminator().map(|line| (line, show(line))).collect()
    }

    fn text_visibility(&self, git: &Path, path: &Path) -> Option<Visibility> {
        let repository = self.repositories.open(self.folders, git)?;
        let text = self.folders.read(path, MAX_FILE).ok()?;
        let shown =
            Vec::from_iter(self.shown_lines(&repository, &text).into_iter().filter_map(|(_, shown)| shown).flatten());
        Some(if shown.is_empty() && !text.is_empty() {
            Visibility::Hidden
        } else {
            replaced(Replacement::GitText, &text, shown)
        })
    }

    /// A real commit goes back only where the user's git had it, and never on a branch, where it would be shown.
    pub(super) fn restore_text(&self, path: &Path, original: &[u8], edited: &[u8]) -> Option<Vec<u8>> {
        let (git, file) = classify(self.rules, path)?;
        let repository = self.repositories.open(self.folders, git)?;
        let mut real_lines = HashMap::new();
        let has_secrets = file != GitFile::PackedRefs || original.contains_str(" refs/stash");
        for (line, shown) in self.shown_lines(&repository, if has_secrets { original } else { b"" }) {
            real_lines.insert(shown?, line);
        }
        let originals = self.originals(&repository);
        let restore = |line: &[u8]| match real_lines.get(line) {
            Some(real) => real.to_vec(),
            None if file == GitFile::PackedRefs && packed_line(line).is_none_or(|(name, _)| name != "refs/stash") => {
                line.into()
            }
            None => swap_ids(line, &originals),
        };
        Some(edited.lines_with_terminator().flat_map(restore).collect())
    }

    pub(super) fn git_file_visibility(&self, git: &Path, file: GitFile, path: &Path) -> Visibility {
        let is_in = |name: &str| path.parent() == Some(&git.join(name));
        let visibility = match file {
            GitFile::Index => self.index_visibility(git),
            GitFile::Reflog => self.text_visibility(git, path),
            GitFile::Reftable => self.table_visibility(git, path),
            GitFile::PackedRefs
                if self.folders.read(path, MAX_FILE).is_ok_and(|text| text.contains_str(" refs/stash")) =>
            {
                self.text_visibility(git, path)
            }
            GitFile::Ref if is_in("refs") && path.ends_with("stash") => self.text_visibility(git, path),
            // The rest of a rebase's state is what it is going to commit.
            GitFile::Operation if is_in("") || path.ends_with("autostash") => self.text_visibility(git, path),
            GitFile::Object => self.object_visibility(git, path),
            // The host's git is still writing an object, so it cannot be checked yet.
            GitFile::Cache => path
                .file_name()
                .filter(|name| name.as_encoded_bytes().starts_with(b"tmp_obj_"))
                .map(|_| Visibility::Hidden),
            _ => None,
        };
        visibility.unwrap_or(Visibility::Shown)
    }

    fn object_visibility(&self, git: &Path, path: &Path) -> Option<Visibility> {
        let id = id_of(&[path.parent()?.file_name()?.to_str()?, path.file_name()?.to_str()?].concat())?;
        self.hides_object(&*self.repositories.open(self.folders, git)?, id).then_some(Visibility::Hidden)
    }
}
