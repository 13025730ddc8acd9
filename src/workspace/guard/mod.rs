//! Decides what a path in a share is: held, flagged, masked, guest-only, or none of those.

pub(crate) mod git_config;
pub(crate) mod git_file;
pub(crate) mod git_hazards;
pub(crate) mod ignore;
pub(crate) mod rebase_todo;
pub(crate) mod references;
mod scan;
mod shell;
pub(crate) mod worktrees;

pub use scan::{Candidates, Scan, ScanContext};

use crate::copy::TEMPORARY;
use crate::git::RECORD;
use crate::rooted_dirs::RootedDirs;
use rustix::fs::FileType;
use sbx_base::path_patterns::{self, Patterns, folded};
use sbx_base::size::Size;
use serde::{Deserialize, Serialize};
use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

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
    /// A file with a credential's name is hidden even if it is committed, as it is from a program's sandbox.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub hides_committed: bool,
}

impl Default for Settings {
    fn default() -> Self {
        let none = Vec::new;
        let undo_limit = Size::mib(8 << 10);
        Self {
            guard: true,
            hold: none(),
            flag: none(),
            mask: none(),
            unmask: none(),
            guest_only: none(),
            share: none(),
            undo_limit,
            hides_committed: false,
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
    guest_only: Vec<String>,
    never_source: Vec<String>,
    follow: references::Lists,
}

static LISTS: LazyLock<Lists> = LazyLock::new(|| toml::from_str(include_str!("../guard.toml")).expect("it is tested"));

static HELD: LazyLock<Patterns> = LazyLock::new(|| Patterns::new(&LISTS.held));
static GIT: LazyLock<Patterns> = LazyLock::new(|| Patterns::new(&LISTS.git));
static GUEST_ONLY: LazyLock<Patterns> = LazyLock::new(|| Patterns::new(&LISTS.guest_only));

/// What the guest's git ignores besides what the user's does, as lines of a `.gitignore`.
pub fn built_in_ignore_rules() -> String {
    LISTS.never_source.iter().map(|name| format!("{name}/\n")).collect()
}

/// Why a path is held.
#[derive(Clone, Debug, PartialEq)]
pub enum Guarded<'a> {
    Listed,
    /// A `package.json`, of which only the settings of hook managers are.
    Manifest,
    /// It decides whether git ignores a hidden file.
    IgnoreRules,
    /// A `.git` that is a file.
    Pointer,
    /// A git folder, and the folded names from there.
    InGitFolder(&'a Path, Vec<String>),
    /// It would make a git folder of one that has a config or hooks.
    Head(&'a Path),
}

pub struct Rules {
    pub scan: Scan,
    own_held: Patterns,
    flagged: Patterns,
    own_masked: Patterns,
    unmasked: Patterns,
    own_guest_only: Patterns,
    shared: Patterns,
    /// The scan's held paths, folded, and the folders above them.
    found: HashSet<Vec<String>>,
    above_found: HashSet<Vec<String>>,
    /// The files that triggers run, folded: by their whole paths, and by those from the top of any worktree.
    referenced: HashSet<Vec<String>>,
    run_from_top: Vec<Vec<String>>,
}

impl Rules {
    /// With nothing known of any folder.
    pub fn of(settings: Settings) -> Self {
        Self::new(Scan { settings, ..Scan::default() })
    }

    pub fn new(scan: Scan) -> Self {
        let own = &scan.settings;
        let found: HashSet<_> = scan.held.iter().map(|path| folded(path)).collect();
        let referenced = Vec::from_iter(scan.referenced.iter().map(|path| path.0.clone()));
        let mut rules = Self {
            own_held: Patterns::new(&own.hold),
            flagged: Patterns::new(LISTS.flagged.iter().chain(&LISTS.guest_only).chain(&own.flag)),
            own_masked: Patterns::new(&own.mask),
            unmasked: Patterns::new(&own.unmask),
            own_guest_only: Patterns::new(&own.guest_only),
            shared: Patterns::new(&own.share),
            above_found: found.iter().flat_map(|names| (1..names.len()).map(|depth| names[..depth].to_vec())).collect(),
            found,
            referenced: HashSet::new(),
            run_from_top: scan.run_from_top.iter().map(|path| folded(path)).collect(),
            scan,
        };
        rules.add_references(&referenced);
        rules
    }

    /// A path's folded names, from its share's root.
    pub fn relative(&self, folders: &RootedDirs, path: &Path) -> Vec<String> {
        let share = self.scan.roots.iter().map(|root| &root.0).find(|root| path.starts_with(root));
        let root = share.or_else(|| folders.root_of(path).map(|(root, _)| root));
        root.and_then(|root| path.strip_prefix(root).ok()).map(folded).unwrap_or_default()
    }

    /// Whether the host runs the commands in this file, as opposed to only reading it.
    pub fn is_run(&self, folders: &RootedDirs, path: &Path) -> bool {
        let names = folded(path);
        let is_hook = || {
            let folder = path.parent().unwrap_or(path);
            let is_named = self.found.contains(&folded(folder))
                || (folder.ends_with("hooks") && self.is_in_git_folder(folders, folder));
            is_named && references::is_hook(path)
        };
        references::is_followed(&names)
            || self.is_referenced(folders, path, &names)
            || self.found.contains(&names)
            || is_hook()
    }

    /// Guards files that a trigger runs.
    pub fn add_references(&mut self, paths: &[PathBuf]) {
        for names in paths.iter().map(|path| folded(path)) {
            self.above_found.extend((1..names.len()).map(|depth| names[..depth].to_vec()));
            self.referenced.insert(names);
        }
    }

    /// A repository's hooks run in each of its worktrees, even in one that the scan has not seen yet.
    fn is_referenced(&self, folders: &RootedDirs, path: &Path, names: &[String]) -> bool {
        let is_in_worktree = |script: &Vec<String>| {
            let top = path.ancestors().nth(script.len()).filter(|_| names.ends_with(script));
            top.is_some_and(|top| matches!(folders.metadata(&top.join(".git")), Ok(Some(it)) if !it.kind().is_dir()))
        };
        self.referenced.contains(names) || self.run_from_top.iter().any(is_in_worktree)
    }

    /// Whether `path` is a git folder by its name or by the scan, and so stays one even if its `HEAD` goes.
    fn is_known_git_folder(&self, path: &Path) -> bool {
        // Every lookup asks this of every folder above it, and nearly all are ruled out by their first byte.
        let is_git =
            |name: &[u8]| matches!(name, [b'.' | b'g' | b'G' | 0x80.., ..]) && path_patterns::fold(name) == ".git";
        path.file_name().is_some_and(|name| is_git(name.as_encoded_bytes())) || self.scan.git_folders.contains(path)
    }

    fn is_git_folder(&self, folders: &RootedDirs, path: &Path) -> bool {
        // If that cannot be told, it is taken for one.
        let has_head =
            || folders.metadata(&path.join("HEAD")).map_or(true, |head| head.is_some_and(|head| !head.kind().is_dir()));
        self.is_known_git_folder(path) || (folders.root_of(path).is_some() && has_head())
    }

    /// The outermost git folder that `path` is in, or is.
    pub fn git_folder_of<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        path.ancestors().filter(|folder| self.is_known_git_folder(folder)).last()
    }

    /// Why a change to `path` needs checking, if it does. It is not for folders, which do nothing by being there.
    pub fn guards<'a>(&self, folders: &RootedDirs, path: &'a Path, kind: FileType) -> Option<Guarded<'a>> {
        let names = folded(path);
        let is_link = kind.is_symlink();
        let own = self.relative(folders, path);
        let is_listed = [(&*HELD, &names), (&self.own_held, &own)]
            .iter()
            .any(|(list, names)| list.covers(names) || (is_link && list.pass_through(names)));
        if is_listed
            || self.is_referenced(folders, path, &names)
            || (1..=names.len()).any(|depth| self.found.contains(&names[..depth]))
            || (is_link && self.above_found.contains(&names))
        {
            return Some(Guarded::Listed);
        }
        for (depth, folder) in path.ancestors().enumerate().take(names.len() + 1).skip(1) {
            let inside = &names[names.len() - depth..];
            let redirects = is_link && (GIT.pass_through(inside) || inside == ["modules"] || inside == ["worktrees"]);
            if (redirects || GIT.covers(&inside[..depth.min(4)])) && self.is_git_folder(folders, folder) {
                return Some(Guarded::InGitFolder(folder, inside.into()));
            }
        }
        match (names.last()?.as_str(), path.parent()?) {
            (".git", _) => Some(Guarded::Pointer),
            ("package.json", _) if self.scan.has_hooks_in_manifests => Some(Guarded::Manifest),
            ("head", folder) if !self.is_git_folder(folders, folder) && !self.git_files(folders, folder).is_empty() => {
                Some(Guarded::Head(folder))
            }
            _ => None,
        }
    }

    /// Whether moving this folder would move a path that the scan found.
    pub fn is_pinned(&self, path: &Path) -> bool {
        self.above_found.contains(&folded(path)) || self.scan.git_folders.iter().any(|folder| folder.starts_with(path))
    }

    /// Whether `path` is directly inside a git folder.
    pub fn is_in_git_folder(&self, folders: &RootedDirs, path: &Path) -> bool {
        path.parent().is_some_and(|folder| self.is_git_folder(folders, folder))
    }

    /// Whether the user has said to hide it, or a folder above it.
    pub fn masks(&self, folders: &RootedDirs, path: &Path) -> bool {
        self.has_masks() && self.masks_names(&self.relative(folders, path))
    }

    pub fn has_masks(&self) -> bool {
        !self.own_masked.is_empty()
    }

    fn masks_names(&self, names: &[String]) -> bool {
        self.own_masked.covers(names) && !self.unmasked.covers(names)
    }

    /// Whether the user has said to show it, whatever is in it.
    pub fn unmasks(&self, names: &[String]) -> bool {
        self.unmasked.covers(names) || self.own_masked.excepts(names)
    }

    /// Whether host and guest each have their own file or folder at `path`, and neither sees the other's.
    pub fn is_guest_only(&self, folders: &RootedDirs, path: &Path, is_folder: bool) -> bool {
        let is_ignored = || ignore::is_ignored(folders, &self.scan.outside, path, true);
        self.is_guest_only_if(folders, path, is_folder, is_ignored)
    }

    /// The same, for a caller who knows whether git ignores it.
    pub fn is_guest_only_if(
        &self,
        folders: &RootedDirs,
        path: &Path,
        is_folder: bool,
        is_ignored: impl Fn() -> bool,
    ) -> bool {
        let name = path_patterns::fold(path.file_name().unwrap_or_default().as_encoded_bytes());
        // The host's git writes its logins to this lock before it renames it.
        let is_config_lock = ["config.lock", "config.worktree.lock"].contains(&&*name);
        if name.starts_with(TEMPORARY) || name == RECORD || (is_config_lock && self.is_in_git_folder(folders, path)) {
            return true;
        }
        if !is_folder && self.own_guest_only.is_empty() {
            return false;
        }
        let names = self.relative(folders, path);
        let is_usual = || {
            is_folder
                && GUEST_ONLY.matches(&names)
                && !self.scan.shared.contains(path)
                && !self.scan.read_only.iter().any(|share| path.starts_with(&**share))
                && self.git_folder_of(path).is_none()
                && is_ignored()
        };
        !self.shared.covers(&names)
            && (self.own_guest_only.matches(&names) || self.scan.guest_only.contains(path) || is_usual())
    }

    /// Whether the guest may have a folder of its own at `path` if it asks, as when it renames a guest-only one.
    pub fn may_be_guest_only(&self, folders: &RootedDirs, path: &Path) -> bool {
        !self.shared.covers(&self.relative(folders, path)) && self.git_folder_of(path).is_none()
    }

    /// Every name that a guest-only folder can have, as globs in lower case. A Python environment may be called `.env`.
    pub fn guest_only_names(&self) -> Vec<String> {
        let dotenv = Patterns::new(&sbx_secret_scan::LISTS.dotenv);
        [&*GUEST_ONLY, &self.own_guest_only, &self.own_masked, &dotenv]
            .into_iter()
            .flat_map(Patterns::last_parts)
            .collect()
    }

    pub fn flags(&self, folders: &RootedDirs, path: &Path) -> bool {
        self.flagged.covers(&self.relative(folders, path))
    }

    /// For a file in a commit, where nothing can be held.
    pub fn flags_name(&self, path: &str) -> bool {
        [&self.flagged, &*HELD, &self.own_held].iter().any(|list| list.covers(&folded(Path::new(path))))
    }
}
