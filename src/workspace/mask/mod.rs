//! Decides what the guest sees of each file: the file, nothing, or something in its place.
//!
//! The rule is that a guest learns nothing from a file that it could not read from git's history anyway.

mod git_files;
mod logins;
mod objects;
mod reftables;
mod tracked;

use crate::git::{Repositories, Worktree};
use crate::guard::Rules;
use crate::guard::git_file::{GitFile, classify};
use crate::identity::Fingerprint;
use crate::rooted_dirs::RootedDirs;
use rustix::fs::FileType;
use rustix::io::Errno;
use sbx_base::sync::lock;
use sbx_host::fs::Metadata;
use sbx_secret_scan::{FileKind, MAX_SCANNED, redaction};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeSet, HashMap};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

/// Past this, the files that were found harmless are forgotten, and read again.
const MAX_REMEMBERED: usize = 200_000;

#[derive(Clone, Debug, PartialEq)]
pub enum Visibility {
    Shown,
    Hidden,
    Replaced(Replacement, Arc<[u8]>),
}

/// What a guest is shown in place of a file.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Replacement {
    /// A git config or an `.npmrc`, without its logins.
    Logins,
    /// With placeholders for its secrets.
    Settings,
    /// A tracked file as git has it, without the secrets that the user has put in since.
    Staged,
    /// A reflog or the like, without its logins, and with substitutes for the commits that have a secret.
    GitText,
    /// The same for a table of a reftable.
    Table,
    /// An index without the secrets that are staged in it.
    Index,
}

/// What the guest has done, as far as masks depend on it.
pub trait GuestWork {
    /// Whether it left the file at `path` with this metadata, having seen all that is in it.
    fn has_written(&self, path: &Path, metadata: &Metadata) -> bool;
    /// Its own version of a file that is held.
    fn held_content(&self, path: &Path) -> Option<Vec<u8>>;
    /// The imported dotenv files, for which it has a copy with placeholders.
    fn placeholder_files(&self) -> Vec<PathBuf>;
}

/// What one process has learned. It lasts as long as the rules do.
#[derive(Default)]
pub struct Cache {
    harmless: Mutex<HashMap<OsString, Fingerprint>>,
    hidden: Mutex<BTreeSet<PathBuf>>,
    tracked: Mutex<tracked::Listings>,
    indexes: Mutex<git_files::Indexes>,
    objects: Mutex<HashMap<PathBuf, objects::LooseObjects>>,
}

#[derive(Clone, Copy)]
pub struct Masks<'a> {
    pub folders: &'a RootedDirs,
    pub rules: &'a Rules,
    pub repositories: &'a Repositories,
    pub cache: &'a Cache,
    pub guest: &'a dyn GuestWork,
}

impl Cache {
    pub fn forget_verdicts(&self) {
        lock(&self.harmless).clear();
        for objects in lock(&self.objects).values_mut() {
            objects.mark_stale();
        }
    }
}

fn replaced(how: Replacement, original: &[u8], shown: Vec<u8>) -> Visibility {
    if shown == original { Visibility::Shown } else { Visibility::Replaced(how, shown.into()) }
}

/// Git may have given a file other line endings than its blob has.
pub fn is_checkout_of(file: &[u8], blob: &[u8]) -> bool {
    file == blob || gix::bstr::ByteSlice::replace(file, "\r\n", "\n") == blob
}

impl Masks<'_> {
    /// Of the host's entry at `path`, which has this metadata.
    pub fn visibility(&self, path: &Path, metadata: &Metadata) -> Visibility {
        let fingerprint = Fingerprint::of(metadata);
        if lock(&self.cache.harmless).get(path.as_os_str()) == Some(&fingerprint) {
            return Visibility::Shown;
        }
        if self.rules.masks(self.folders, path) {
            return Visibility::Hidden;
        }
        if metadata.kind().is_dir() || self.guest.has_written(path, metadata) {
            return Visibility::Shown;
        }
        let file_kind = self.kind_of(path);
        let is_in_git_folder = self.rules.git_folder_of(path).is_some();
        let is_plain = !is_in_git_folder && !file_kind.is_some_and(FileKind::is_suspect);
        if is_plain && metadata.size == 0 {
            return Visibility::Shown;
        }
        let is_stable = fingerprint.is_stable();
        let is_source = is_plain && self.is_tracked(path, false);
        let visibility =
            if is_source { Visibility::Shown } else { self.file_visibility(path, path, file_kind, metadata) };
        if visibility != Visibility::Shown && !is_in_git_folder {
            lock(&self.cache.hidden).insert(path.into());
        }
        // The verdict on one of git's own files also depends on the others.
        if visibility == Visibility::Shown && is_stable && !is_in_git_folder {
            let mut harmless = lock(&self.cache.harmless);
            if harmless.len() >= MAX_REMEMBERED {
                harmless.clear();
            }
            harmless.insert(path.into(), fingerprint);
        }
        visibility
    }

    /// Whether the file at `source` would still be kept from the guest if it were at `path`.
    pub fn would_conceal(&self, source: &Path, path: &Path, metadata: &Metadata) -> bool {
        self.rules.masks(self.folders, path)
            || self.file_visibility(source, path, self.kind_of(path), metadata) != Visibility::Shown
    }

    /// The work files beneath `folder` that are known to be kept from the guest, in whole or in part.
    pub fn concealed_beneath(&self, folder: &Path) -> BTreeSet<PathBuf> {
        let scanned = self.rules.scan.masked.iter().map(|path| path.0.clone());
        let known = Vec::from_iter(lock(&self.cache.hidden).iter().cloned());
        scanned.chain(known).filter(|path| path.starts_with(folder) && !self.folders.is_absent(path)).collect()
    }

    pub fn worktree_of(&self, path: &Path) -> Option<Worktree> {
        self.repositories.worktree_of(self.folders, &self.rules.scan.worktrees, path)
    }

    /// `None` if the user has asked for it to be seen.
    fn kind_of(&self, path: &Path) -> Option<FileKind> {
        let names = self.rules.relative(self.folders, path);
        let scan = &self.rules.scan;
        let is_named_as_share = scan.read_only.contains(path) && !scan.settings.hides_committed;
        if self.rules.unmasks(&names) || is_named_as_share {
            None
        } else if scan.linked.contains(path) {
            Some(FileKind::Dotenv)
        } else if names.len() > 1 {
            Some(FileKind::of_names(&names))
        } else {
            // The share's own name counts in `.aws/credentials`, and not as that of a folder of fixtures.
            let from_share = path.ancestors().nth(2).and_then(|above| path.strip_prefix(above).ok()).unwrap_or(path);
            Some(FileKind::of(from_share)).filter(|kind| *kind != FileKind::Exempt).or(Some(FileKind::of_names(&names)))
        }
    }

    fn file_visibility(
        &self,
        source: &Path,
        path: &Path,
        file_kind: Option<FileKind>,
        metadata: &Metadata,
    ) -> Visibility {
        let Some(file_kind) = file_kind else { return Visibility::Shown };
        match metadata.kind() {
            FileType::RegularFile => {}
            // Without it, its target would be a file like any other.
            FileType::Symlink if matches!(file_kind, FileKind::Dotenv | FileKind::Credential) => {
                return if self.is_in_index(path) { Visibility::Shown } else { Visibility::Hidden };
            }
            _ => return Visibility::Shown,
        }
        let name = sbx_base::path_patterns::fold(path.file_name().unwrap_or_default().as_encoded_bytes());
        let is_git_config =
            ["config", "config.worktree"].contains(&&*name) && self.rules.is_in_git_folder(self.folders, path);
        match classify(self.rules, path) {
            Some((git, file)) if file != GitFile::Other => self.git_file_visibility(git, file, path),
            _ if is_git_config => match self.folders.read(source, MAX_SCANNED) {
                Ok(content) => replaced(Replacement::Logins, &content, logins::scrub(&content)),
                Err(_) => Visibility::Hidden,
            },
            _ => self.work_file_visibility(source, path, file_kind, metadata),
        }
    }

    fn work_file_visibility(&self, source: &Path, path: &Path, kind: FileKind, metadata: &Metadata) -> Visibility {
        let is_plain = !kind.is_suspect();
        if kind == FileKind::Exempt || (is_plain && (metadata.size > MAX_SCANNED || self.is_tracked(path, false))) {
            return Visibility::Shown;
        }
        let limit = if is_plain { MAX_SCANNED } else { tracked::MAX_COMPARED };
        let content = match self.folders.read(source, limit) {
            Ok(content) => content,
            // The guest cannot read it either, until it changes the mode, after which it is checked again.
            Err(Errno::ACCESS | Errno::FBIG) if is_plain => return Visibility::Shown,
            Err(_) => return Visibility::Hidden,
        };
        let is_npm = path.ends_with(".npmrc") && logins::scrub(&content) != content;
        if !is_npm && !kind.holds_credential(&content) {
            return Visibility::Shown;
        }
        let ignores_git = self.rules.scan.settings.hides_committed && !is_plain && kind != FileKind::Settings;
        if let Some(known) = (!ignores_git).then(|| self.visibility_by_git(path, kind, &content)).flatten() {
            return known;
        }
        let (how, shown) = match kind {
            FileKind::Settings if is_npm => (Replacement::Logins, logins::scrub(&content)),
            FileKind::Settings => (Replacement::Settings, redaction::redact(&content)),
            _ => return Visibility::Hidden,
        };
        let is_clean = !sbx_secret_scan::detectors::has_token(&shown) && !shown.contains(&0) && shown != content;
        if is_clean { Visibility::Replaced(how, shown.into()) } else { Visibility::Hidden }
    }

    /// What the guest was shown of `original`.
    pub fn redact(&self, how: Replacement, original: &[u8]) -> Option<Vec<u8>> {
        match how {
            Replacement::Logins => Some(logins::scrub(original)),
            Replacement::Settings => Some(redaction::redact(original)),
            Replacement::Staged | Replacement::GitText | Replacement::Table | Replacement::Index => None,
        }
    }

    /// The guest's edit of what it was shown, with all that `original` had besides. `None` if that cannot be done.
    pub fn restore(&self, how: Replacement, path: &Path, original: &[u8], edited: &[u8]) -> Option<Vec<u8>> {
        match how {
            Replacement::Logins => Some(logins::restore(original, edited)),
            Replacement::Settings => redaction::restore(original, edited),
            Replacement::Staged | Replacement::Table => None,
            Replacement::GitText => self.restore_text(path, original, edited),
            Replacement::Index => self.restore_index(path, edited),
        }
    }
}
