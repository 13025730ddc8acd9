//! What each file in a git folder is.

use super::Rules;
use crate::git::RECORD;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GitFile {
    /// `HEAD` too.
    Ref,
    PackedRefs,
    /// A part of the ref store of that name, which is only undone whole.
    Reftable,
    Index,
    Reflog,
    /// It is named by its content, so one that was added does no harm, and a later commit may need it.
    Object,
    /// Git makes it again when it wants it. Locks and temporary files count too.
    Cache,
    /// The state of a merge or a rebase, or a note on the last command.
    Operation,
    /// Settings, hooks and whatever else.
    Other,
}

/// The folders that have the state of a rebase or the like.
pub const OPERATIONS: [&str; 3] = ["rebase-merge", "rebase-apply", "sequencer"];

/// Where a submodule's name, which may have slashes, must have ended.
const TOP_NAMES: [&str; 11] =
    ["HEAD", "index", "packed-refs", "config", "refs", "logs", "objects", "hooks", "info", "modules", "worktrees"];

/// The git folder of the repository, submodule or worktree that `path` is in.
fn folder_of<'a>(rules: &Rules, path: &'a Path) -> Option<&'a Path> {
    let outermost = rules.git_folder_of(path.parent()?)?;
    let is_known = |folder: &&Path| *folder == outermost || rules.scan.git_folders.contains(*folder);
    let mut folder = path.ancestors().skip(1).find(is_known)?;
    // The scan may not have seen a new worktree or submodule yet.
    loop {
        let names =
            Vec::from_iter(path.strip_prefix(folder).ok()?.iter().map(|name| name.to_str().unwrap_or_default()));
        let depth = match names[..] {
            ["worktrees", _, _, ..] => Some(2),
            ["modules", _, ref rest @ ..] => rest.iter().position(|name| TOP_NAMES.contains(name)).map(|at| at + 2),
            _ => None,
        };
        match depth {
            Some(depth) => folder = path.ancestors().nth(names.len() - depth)?,
            None => return Some(folder),
        }
    }
}

/// The git folder that `path` is in, and what it is there.
pub fn classify<'a>(rules: &Rules, path: &'a Path) -> Option<(&'a Path, GitFile)> {
    let folder = folder_of(rules, path)?;
    let names = Vec::from_iter(path.strip_prefix(folder).ok()?.iter().map(|name| name.to_str().unwrap_or("?")));
    let is_capitals = |name: &str| name.bytes().all(|byte| byte.is_ascii_uppercase() || byte == b'_');
    let file = match names[..] {
        _ if path.as_os_str().as_bytes().ends_with(b".lock") => GitFile::Cache,
        ["HEAD"] | ["refs", _, ..] => GitFile::Ref,
        ["packed-refs"] => GitFile::PackedRefs,
        ["reftable", _] => GitFile::Reftable,
        ["index"] => GitFile::Index,
        ["logs", "HEAD"] | ["logs", "refs", _, ..] => GitFile::Reflog,
        ["objects", "info", "alternates"] => GitFile::Other,
        ["objects", "info", _, ..] | ["info", "refs"] | ["gc.pid" | "gc.log" | "packed-refs.new" | RECORD] => {
            GitFile::Cache
        }
        ["objects", "pack", name] if name.starts_with("multi-pack-index") => GitFile::Cache,
        ["objects", ref rest @ ..] if rest.iter().any(|name| name.starts_with("tmp_") || name.starts_with(".tmp-")) => {
            GitFile::Cache
        }
        ["objects", ..] | ["lfs", "objects", ..] => GitFile::Object,
        [name] if name.starts_with("sharedindex.") => GitFile::Object,
        [folder, ..] if OPERATIONS.contains(&folder) => GitFile::Operation,
        [name] if is_capitals(name) => GitFile::Operation,
        _ => GitFile::Other,
    };
    Some((folder, file))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_belongs_to_the_nearest_worktree_or_submodule() {
        let rules = Rules::of(Default::default());
        for (path, folder, file) in [
            ("/p/.git/HEAD", "/p/.git", GitFile::Ref),
            ("/p/.git/refs/heads/index", "/p/.git", GitFile::Ref),
            ("/p/.git/refs/heads/a.lock", "/p/.git", GitFile::Cache),
            ("/p/.git/worktrees/w/index", "/p/.git/worktrees/w", GitFile::Index),
            ("/p/.git/worktrees/w", "/p/.git", GitFile::Other),
            ("/p/.git/modules/lib/a/logs/HEAD", "/p/.git/modules/lib/a", GitFile::Reflog),
            ("/p/.git/modules/a/modules/b/objects/ab/cd", "/p/.git/modules/a/modules/b", GitFile::Object),
            ("/p/.git/MERGE_HEAD", "/p/.git", GitFile::Operation),
        ] {
            assert_eq!(classify(&rules, Path::new(path)), Some((Path::new(folder), file)), "{path}");
        }
        assert_eq!(["/p/.git", "/p/index"].map(|path| classify(&rules, Path::new(path))), [None, None]);
    }
}
