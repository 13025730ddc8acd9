//! Decides what a path in a share is: held, flagged, masked, guest-only, or none of those.

pub mod git_config;
mod ignore;
pub mod judge;
pub mod logins;
mod patterns;
mod survey;
pub mod unseen;

pub use survey::{Outside, Survey};

use super::folders::{Folders, kind};
use super::key::Key;
use crate::size::Size;
use patterns::{Patterns, folded};
use rustix::fs::FileType;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeSet, HashSet};
use std::path::Path;
use std::sync::LazyLock;

/// sbx's own files on their way into a share. No guest sees them.
pub const TEMPORARY: &str = ".sbx-landing-";

/// What the user has said about one sandbox.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    pub guard: bool,
    pub hold: Vec<String>,
    pub flag: Vec<String>,
    pub mask: Vec<String>,
    pub unmask: Vec<String>,
    pub guest_only: Vec<String>,
    pub share: Vec<String>,
    pub undo_limit: Size,
    /// Files with a masked name that git tracked at creation. Later, the index is the guest's to write.
    pub tracked: BTreeSet<Key>,
}

impl Default for Settings {
    fn default() -> Self {
        let (none, undo_limit) = (Vec::new, Size::mib(8 << 10));
        Self {
            guard: true,
            hold: none(),
            flag: none(),
            mask: none(),
            unmask: none(),
            guest_only: none(),
            share: none(),
            undo_limit,
            tracked: BTreeSet::new(),
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Lists {
    held: Vec<String>,
    git: Vec<String>,
    git_keys: Vec<String>,
    flagged: Vec<String>,
    masked: Vec<String>,
    guest_only: Vec<String>,
}

static LISTS: LazyLock<Lists> =
    LazyLock::new(|| toml::from_str(include_str!("../../../policies/guard.toml")).expect("it is tested"));

/// Whether its name alone would hide it in a workspace.
pub fn is_usually_masked(path: &Path) -> bool {
    static MASKED: LazyLock<Patterns> = LazyLock::new(|| Patterns::new(&LISTS.masked));
    MASKED.matches(&folded(path))
}

/// Why a path is held.
#[derive(Clone, Debug, PartialEq)]
pub enum Guarded<'a> {
    Listed,
    /// A `.git` that is a file.
    Pointer,
    /// A git folder, and the folded names from there.
    InGitFolder(&'a Path, Vec<String>),
    /// It would make a git folder of one that has a config or hooks.
    Head(&'a Path),
}

pub struct Rules {
    pub survey: Survey,
    held: Patterns,
    own_held: Patterns,
    git: Patterns,
    flagged: Patterns,
    masked: Patterns,
    own_masked: Patterns,
    unmasked: Patterns,
    usual_guest_only: Patterns,
    own_guest_only: Patterns,
    shared: Patterns,
    /// The survey's held paths, folded, and the folders above them.
    found: HashSet<Vec<String>>,
    above_found: HashSet<Vec<String>>,
}

/// A path's folded names, from its share's root.
fn relative(folders: &Folders, path: &Path) -> Vec<String> {
    folders.root_of(path).and_then(|(root, _)| path.strip_prefix(root).ok()).map(folded).unwrap_or_default()
}

impl Rules {
    /// With nothing known of any folder.
    pub fn of(settings: Settings) -> Self {
        Self::new(Survey { settings, ..Survey::default() })
    }

    pub fn new(survey: Survey) -> Self {
        let own = &survey.settings;
        let found: HashSet<_> = survey.held.iter().map(|path| folded(path)).collect();
        Self {
            held: Patterns::new(&LISTS.held),
            own_held: Patterns::new(&own.hold),
            git: Patterns::new(&LISTS.git),
            flagged: Patterns::new(LISTS.flagged.iter().chain(&LISTS.guest_only).chain(&own.flag)),
            masked: Patterns::new(&LISTS.masked),
            own_masked: Patterns::new(&own.mask),
            unmasked: Patterns::new(&own.unmask),
            usual_guest_only: Patterns::new(&LISTS.guest_only),
            own_guest_only: Patterns::new(&own.guest_only),
            shared: Patterns::new(&own.share),
            above_found: found.iter().flat_map(|names| (1..names.len()).map(|depth| names[..depth].to_vec())).collect(),
            found,
            survey,
        }
    }

    /// One that stays a git folder even if its `HEAD` goes.
    fn is_known_git_folder(&self, path: &Path) -> bool {
        path.file_name().is_some_and(|name| patterns::fold(name.as_encoded_bytes()) == ".git")
            || self.survey.git_folders.contains(path)
    }

    fn is_git_folder(&self, folders: &Folders, path: &Path) -> bool {
        // If that cannot be told, it is taken for one.
        let has_head =
            || folders.status(&path.join("HEAD")).map_or(true, |head| head.is_some_and(|head| !kind(&head).is_dir()));
        self.is_known_git_folder(path) || (folders.root_of(path).is_some() && has_head())
    }

    /// The outermost git folder that `path` is in, or is.
    pub fn git_folder_of<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        path.ancestors().filter(|folder| self.is_known_git_folder(folder)).last()
    }

    /// For anything but a folder, which does nothing by being there.
    pub fn guards<'a>(&self, folders: &Folders, path: &'a Path, kind: FileType) -> Option<Guarded<'a>> {
        let (names, is_link) = (folded(path), kind.is_symlink());
        let own = relative(folders, path);
        let is_listed = [(&self.held, &names), (&self.own_held, &own)]
            .iter()
            .any(|(list, names)| list.covers(names) || (is_link && list.pass_through(names)));
        if is_listed
            || (1..=names.len()).any(|depth| self.found.contains(&names[..depth]))
            || (is_link && self.above_found.contains(&names))
        {
            return Some(Guarded::Listed);
        }
        for (depth, folder) in path.ancestors().enumerate().take(names.len() + 1).skip(1) {
            let inside = &names[names.len() - depth..];
            let redirects =
                is_link && (self.git.pass_through(inside) || inside == ["modules"] || inside == ["worktrees"]);
            if (redirects || self.git.covers(&inside[..depth.min(4)])) && self.is_git_folder(folders, folder) {
                return Some(Guarded::InGitFolder(folder, inside.into()));
            }
        }
        match (names.last()?.as_str(), path.parent()?) {
            (".git", _) => Some(Guarded::Pointer),
            ("head", folder) if !self.is_git_folder(folders, folder) && !self.git_files(folders, folder).is_empty() => {
                Some(Guarded::Head(folder))
            }
            _ => None,
        }
    }

    /// Whether moving this folder would move a path that the survey found.
    pub fn is_pinned(&self, path: &Path) -> bool {
        self.above_found.contains(&folded(path))
            || self.survey.git_folders.iter().any(|folder| folder.starts_with(path))
    }

    fn is_in_git_folder(&self, folders: &Folders, path: &Path, names: &[&str]) -> bool {
        let name = path.file_name().map(|name| patterns::fold(name.as_encoded_bytes())).unwrap_or_default();
        names.contains(&name.as_str()) && path.parent().is_some_and(|folder| self.is_git_folder(folders, folder))
    }

    /// The guest sees such a file without its logins.
    pub fn has_logins(&self, folders: &Folders, path: &Path) -> bool {
        let is_npm = path.file_name().is_some_and(|name| patterns::fold(name.as_encoded_bytes()) == ".npmrc");
        (is_npm || self.is_in_git_folder(folders, path, &["config", "config.worktree"]))
            && !self.unmasked.covers(&relative(folders, path))
    }

    pub fn masks(&self, folders: &Folders, path: &Path, is_folder: bool) -> bool {
        let names = relative(folders, path);
        // A Python environment may be called `.env`, and a branch anything.
        let is_usual = !is_folder
            && self.masked.matches(&names)
            && !self.survey.settings.tracked.contains(path)
            && self.git_folder_of(path).is_none();
        (is_usual || self.own_masked.matches(&names) || self.survey.masked.contains(path))
            && !self.unmasked.covers(&names)
    }

    /// Host and guest each have their own, and neither sees the other's.
    pub fn is_guest_only(&self, folders: &Folders, path: &Path, is_folder: bool) -> bool {
        let names = relative(folders, path);
        // The host's git writes its logins to this lock before it renames it.
        if names.last().is_some_and(|name| name.starts_with(TEMPORARY))
            || self.is_in_git_folder(folders, path, &["config.lock", "config.worktree.lock"])
        {
            return true;
        }
        let is_usual = || {
            is_folder
                && self.usual_guest_only.matches(&names)
                && !self.survey.shared.contains(path)
                && !self.survey.read_only.iter().any(|share| path.starts_with(&**share))
                && self.git_folder_of(path).is_none()
                && ignore::is_ignored(folders, &self.survey.outside, path)
        };
        !self.shared.covers(&names)
            && (self.own_guest_only.matches(&names) || self.survey.guest_only.contains(path) || is_usual())
    }

    /// Every name that a guest-only folder can have, as globs in lower case.
    pub fn guest_only_names(&self) -> Vec<String> {
        [&self.usual_guest_only, &self.own_guest_only, &self.own_masked, &self.masked]
            .into_iter()
            .flat_map(Patterns::last_parts)
            .collect()
    }

    pub fn flags(&self, folders: &Folders, path: &Path) -> bool {
        self.flagged.covers(&relative(folders, path))
    }

    /// For a file in a commit, where nothing can be held.
    pub fn flags_name(&self, path: &str) -> bool {
        [&self.flagged, &self.held, &self.own_held].iter().any(|list| list.covers(&folded(Path::new(path))))
    }

    pub fn has_masked_name(path: &Path) -> bool {
        is_usually_masked(Path::new(path.file_name().unwrap_or_default()))
    }
}
