//! Keeps the guest's git from damaging what it cannot see: the user's other worktrees, and the files outside a
//! shared subfolder.
//!
//! Git replaces a ref or an index by renaming a lock file over it. So such a change is checked for what it would mean,
//! and one that is made in any other way is refused.

mod checkout;
mod refs;
mod unshared;

use super::Rules;
use crate::rooted_dirs::RootedDirs;
use crate::share::Share;
use checkout::{Checkout, Visibility};
use refs::Refs;
use rustix::fs::FileType;
use std::ops::Bound;
use std::path::{Path, PathBuf};
use unshared::UnsharedFiles;

/// Folders of a git folder that say nothing of any worktree. A submodule's git folder is checked by itself.
const UNRELATED: [&str; 5] = ["objects", "lfs", "hooks", "rr-cache", "modules"];

/// What the guest wants to do to one path.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action<'a> {
    MakeFolder,
    /// Create it, write to it, link to it or move it away. What that leads to cannot be known beforehand.
    Alter,
    Remove,
    /// Rename this other path over it.
    ReplaceWith(&'a Path),
}

/// From the mildest to the strictest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Allow,
    /// Report success, and keep the old file. `git gc` rewrites every reflog, and gives up if it cannot.
    Discard,
    Refuse,
}

pub struct WorktreeGuard<'a> {
    pub shares: &'a [Share],
    pub folders: &'a RootedDirs,
    pub rules: &'a Rules,
    /// Whether the guest made a path, and whether it was the last to change one.
    pub is_guests_own: &'a dyn Fn(&Path) -> bool,
    pub is_as_left: &'a dyn Fn(&Path) -> bool,
}

impl Verdict {
    fn allow_if(is_harmless: bool) -> Self {
        if is_harmless { Self::Allow } else { Self::Refuse }
    }
}

impl WorktreeGuard<'_> {
    pub fn check(&self, path: &Path, action: Action<'_>) -> Verdict {
        if matches!(action, Action::Alter | Action::ReplaceWith(_)) && self.contains_invisible_checkout(path) {
            return Verdict::Refuse;
        }
        let mut verdict = Verdict::Allow;
        for common in path.ancestors().skip(1).filter(|folder| self.is_common_folder(folder)) {
            if UNRELATED.iter().any(|name| path.starts_with(common.join(name))) {
                continue;
            }
            for checkout in self.checkouts(common) {
                verdict = verdict.max(match &checkout.visibility {
                    Visibility::Whole => Verdict::Allow,
                    Visibility::Part(shared) => self.check_partly_visible(&checkout, shared, path, action),
                    Visibility::Nothing => self.check_invisible(&checkout, path, action),
                });
            }
        }
        verdict
    }

    /// A shared git folder that holds the history, as a linked worktree's admin folder does not.
    fn is_common_folder(&self, folder: &Path) -> bool {
        self.rules.is_known_git_folder(folder)
            && self.folders.root_of(folder).is_some()
            && !folder.parent().is_some_and(|list| self.rules.is_worktree_list(list))
    }

    /// Whether moving this folder would take a git folder away from a worktree that the guest cannot see.
    fn contains_invisible_checkout(&self, folder: &Path) -> bool {
        let from_here = self.rules.scan.git_folders.range::<Path, _>((Bound::Included(folder), Bound::Unbounded));
        from_here
            .take_while(|inner| inner.starts_with(folder))
            .filter(|inner| self.is_common_folder(inner))
            .flat_map(|common| self.checkouts(common))
            .any(|checkout| checkout.visibility != Visibility::Whole)
    }

    /// Nothing of such a worktree may change: its admin files, its branch, or their reflogs.
    fn check_invisible(&self, checkout: &Checkout, path: &Path, action: Action<'_>) -> Verdict {
        // `git gc` locks each HEAD, and its reflog.
        if path.ends_with("HEAD.lock") && !matches!(action, Action::MakeFolder) {
            return Verdict::Allow;
        }
        let refs = Refs::new(self.folders, &checkout.common);
        let starts = refs.in_use_by(&checkout.admin);
        let ref_files = Vec::from_iter(starts.iter().flat_map(|start| refs.chain(start)));
        let mut reflogs = Vec::from_iter(ref_files.iter().filter_map(|file| refs.reflog_of_branch(file)));
        reflogs.push(checkout.admin.join("logs/HEAD"));

        if reflogs.iter().any(|reflog| reflog == path) {
            let is_expiry = action == Action::ReplaceWith(&path.with_added_extension("lock"));
            return if is_expiry { Verdict::Discard } else { Verdict::Refuse };
        }
        if checkout.owns(path) || reflogs.iter().chain(&ref_files).any(|file| diverts(path, action, file)) {
            return Verdict::Refuse;
        }
        if path != refs.packed() && !ref_files.iter().any(|file| file == path) {
            return Verdict::Allow;
        }
        // Packing a branch moves it to another file, and keeps its value.
        let Some(after) = self.refs_after(checkout, path, action) else { return Verdict::Refuse };
        Verdict::allow_if(starts.iter().all(|start| refs.resolve(start) == after.resolve(start)))
    }

    /// The guest works in such a worktree, but its index and HEAD must stay true to the files outside `shared`.
    fn check_partly_visible(
        &self,
        checkout: &Checkout,
        shared: &[PathBuf],
        path: &Path,
        action: Action<'_>,
    ) -> Verdict {
        let head = checkout.admin.join("HEAD");
        let index = checkout.admin.join("index");
        let unshared = UnsharedFiles { folders: self.folders, checkout, shared };
        if path == index {
            return match action {
                Action::ReplaceWith(new) => {
                    Verdict::allow_if(self.is_plain_file(new) && unshared.is_kept_by_index(new).unwrap_or(false))
                }
                _ => Verdict::Refuse,
            };
        }
        let refs = Refs::new(self.folders, &checkout.common);
        let ref_files = refs.chain(&head);
        let is_setting = checkout.settings_files().iter().any(|file| file == path || diverts(path, action, file));
        if is_setting || checkout.is_linked_by(path) || ref_files.iter().any(|file| diverts(path, action, file)) {
            return Verdict::Refuse;
        }
        if path != refs.packed() && !ref_files.iter().any(|file| file == path) {
            return Verdict::Allow;
        }
        let Some(after) = self.refs_after(checkout, path, action) else { return Verdict::Refuse };
        match (refs.resolve(&head), after.resolve(&head)) {
            (Some(old), Some(new)) if old != new => {
                Verdict::allow_if(unshared.is_kept_by_commit(&old, &new).unwrap_or(false))
            }
            // A branch that is being renamed has no commit for a moment.
            _ => Verdict::Allow,
        }
    }

    /// `None` if that cannot be known.
    fn refs_after<'a>(&'a self, checkout: &'a Checkout, path: &'a Path, action: Action<'a>) -> Option<Refs<'a>> {
        let source = match action {
            Action::Remove => None,
            Action::ReplaceWith(source) if self.is_plain_file(source) => Some(source),
            _ => return None,
        };
        Some(Refs::new(self.folders, &checkout.common).replacing(path, source))
    }

    /// With a second name, it could be rewritten through that.
    fn is_plain_file(&self, path: &Path) -> bool {
        let found = self.folders.metadata(path).ok().flatten();
        found.is_some_and(|found| found.kind() == FileType::RegularFile && found.links == 1)
    }
}

/// Whether it moves a folder on the way to `file`, or puts something else in its place.
fn diverts(path: &Path, action: Action<'_>, file: &Path) -> bool {
    file != path && file.starts_with(path) && matches!(action, Action::Alter | Action::ReplaceWith(_))
}
