//! Where a repository keeps the folders of its worktrees.

use crate::rooted_dirs::RootedDirs;
use sbx_base::path::normalise;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// The folder that has the refs and objects of the worktree whose own is `git`.
pub fn common_folder(git: &Path) -> &Path {
    git.parent().filter(|list| list.ends_with("worktrees")).and_then(Path::parent).unwrap_or(git)
}

/// The git folders of all of a repository's worktrees, its own among them.
pub fn git_folders(folders: &RootedDirs, common: &Path) -> Vec<PathBuf> {
    let list = common.join("worktrees");
    let linked = folders.list(&list).unwrap_or_default().into_iter().map(|(name, _)| list.join(name));
    linked.chain([common.into()]).collect()
}

/// Where the `.git` file in `top` leads, if it has this text.
pub fn pointer_target(top: &Path, text: &[u8]) -> Option<PathBuf> {
    Some(normalise(&top.join(OsStr::from_bytes(text.strip_prefix(b"gitdir: ")?.trim_ascii_end()))))
}

/// The reflog of the ref at `path`.
pub fn reflog_of(git: &Path, path: &Path) -> Option<PathBuf> {
    Some(git.join("logs").join(path.strip_prefix(git).ok()?))
}
