//! Finds a repository's worktrees, and how much of each the guest sees.

use super::WorktreeGuard;
use crate::git::config::entries;
use crate::guard::Rules;
use crate::guard::git_hazards::MAX_CHECKED;
use crate::guard::scan::worktree_pointer;
use crate::rooted_dirs::RootedDirs;
use sbx_base::path::normalise;
use std::path::{Path, PathBuf};

/// The main worktree's admin files, which lie among those that all worktrees have in common.
const MAIN_FILES: [&str; 15] = [
    "HEAD",
    "index",
    "ORIG_HEAD",
    "MERGE_HEAD",
    "MERGE_MSG",
    "MERGE_AUTOSTASH",
    "REBASE_HEAD",
    "REVERT_HEAD",
    "CHERRY_PICK_HEAD",
    "BISECT_START",
    "rebase-merge",
    "rebase-apply",
    "sequencer",
    "refs/bisect",
    "refs/worktree",
];
/// A worktree's own settings. A sparse checkout is set up in them, and has git delete the files that it leaves out.
const SETTINGS_FILES: [&str; 2] = ["config.worktree", "info/sparse-checkout"];

#[derive(PartialEq)]
pub enum Visibility {
    Whole,
    /// The guest works in subfolders. It can write these, which are relative to the top.
    Part(Vec<PathBuf>),
    Nothing,
}

/// A worktree: the main one, or a linked one.
pub struct Checkout {
    pub common: PathBuf,
    /// The folder of its HEAD and its index.
    pub admin: PathBuf,
    top: Option<PathBuf>,
    pub visibility: Visibility,
}

impl Checkout {
    /// Whether `path` is one of its admin files.
    pub fn owns(&self, path: &Path) -> bool {
        if self.admin != self.common {
            return path.starts_with(&self.admin);
        }
        MAIN_FILES.iter().chain(&SETTINGS_FILES).any(|name| path.starts_with(self.admin.join(name)))
    }

    pub fn settings_files(&self) -> [PathBuf; 2] {
        SETTINGS_FILES.map(|name| self.admin.join(name))
    }

    /// Whether `path` is one of the files that tie a linked worktree to its repository.
    pub fn is_linked_by(&self, path: &Path) -> bool {
        self.admin != self.common && ["gitdir", "commondir"].iter().any(|name| path == self.admin.join(name))
    }

    /// A key of the repository's own config.
    pub fn setting(&self, folders: &RootedDirs, key: &str) -> Option<String> {
        setting(folders, &self.common, key)
    }
}

fn setting(folders: &RootedDirs, common: &Path, key: &str) -> Option<String> {
    let config = folders.read(&common.join("config"), MAX_CHECKED).ok()?;
    entries(&config)?.into_iter().rfind(|(name, _)| name == key).map(|(_, value)| value)
}

impl Rules {
    pub(super) fn is_worktree_list(&self, folder: &Path) -> bool {
        folder.ends_with("worktrees") && folder.parent().is_some_and(|common| self.is_known_git_folder(common))
    }
}

impl WorktreeGuard<'_> {
    /// They are read afresh, since the user may add a worktree or switch its branch at any time.
    pub(super) fn checkouts(&self, common: &Path) -> Vec<Checkout> {
        let list = common.join("worktrees");
        let names = self.folders.list(&list).unwrap_or_default();
        let linked =
            names.iter().filter(|(_, kind)| kind.is_dir()).map(|(name, _)| self.linked(common, list.join(name)));
        let mut checkouts = Vec::from_iter(self.main(common).into_iter().chain(linked));

        // One worktree may lie inside another, and a shared folder is part of the innermost.
        for share in self.shares.iter().filter(|share| !Path::new(&share.host).starts_with(common)) {
            let around = checkouts.iter_mut().filter_map(|checkout| {
                let inside = Path::new(&share.host).strip_prefix(checkout.top.as_ref()?).ok()?;
                Some((inside, &mut checkout.visibility))
            });
            let Some((inside, visibility)) = around.min_by_key(|(inside, _)| inside.components().count()) else {
                continue;
            };
            if *visibility == Visibility::Nothing && !inside.as_os_str().is_empty() {
                *visibility = Visibility::Part(Vec::new());
            }
            if let Visibility::Part(shared) = visibility
                && !share.read_only
            {
                shared.push(inside.into());
            }
        }
        checkouts
    }

    /// A bare repository has none, and so no index.
    fn main(&self, common: &Path) -> Option<Checkout> {
        let top = if common.ends_with(".git") {
            common.parent().map(Path::to_owned)
        } else {
            setting(self.folders, common, "core.worktree").map(|top| normalise(&common.join(top)))
        };
        let is_seen = self.folders.root_of(top.as_deref().or(common.parent())?).is_some();
        if !is_seen && self.folders.metadata(&common.join("index")).is_ok_and(|index| index.is_none()) {
            return None;
        }
        let visibility = if is_seen { Visibility::Whole } else { Visibility::Nothing };
        Some(Checkout { common: common.into(), admin: common.into(), top, visibility })
    }

    fn linked(&self, common: &Path, admin: PathBuf) -> Checkout {
        let pointer = worktree_pointer(self.folders, &admin);
        let top = pointer.as_ref().and_then(|pointer| normalise(&admin.join(pointer)).parent().map(Path::to_owned));
        let known = self.rules.scan.own_worktrees.get(&*admin);
        let is_own = known.is_some_and(|known| Some(&known.0) == pointer.as_ref())
            || ((known.is_some() || (self.is_guests_own)(&admin)) && (self.is_as_left)(&admin.join("gitdir")));
        let is_seen = match pointer.as_ref().zip(top.as_ref()) {
            Some((pointer, top)) => self.is_shown(top, pointer.is_absolute()),
            // Git itself no longer takes it for a worktree.
            None => true,
        };
        let visibility = if is_own || is_seen { Visibility::Whole } else { Visibility::Nothing };
        Checkout { common: common.into(), admin, top, visibility }
    }

    /// Whether the guest finds the host's folder there. An absolute path only leads to a share that has not been
    /// given another place.
    fn is_shown(&self, folder: &Path, is_named_absolutely: bool) -> bool {
        let is_shared = self
            .shares
            .iter()
            .any(|share| folder.starts_with(&share.host) && (share.target == share.host || !is_named_absolutely));
        let is_hidden =
            |step: &Path| self.rules.masks(self.folders, step) || self.rules.is_guest_only(self.folders, step, true);
        is_shared && !folder.ancestors().take_while(|step| self.folders.root_of(step).is_some()).any(is_hidden)
    }
}
