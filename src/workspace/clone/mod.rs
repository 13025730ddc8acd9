//! Git on the host, with gix, which runs no program that a repository names. Only a merge runs the host's own git.

mod export;
mod grafts;
mod head;
mod host_git;
mod import;
mod merge;
mod merge_review;
#[cfg(test)]
mod merge_tests;
mod merged;
mod quarantine;
mod remote;
mod repository_url;
#[cfg(test)]
mod tests;
mod uncommitted;

pub use head::CheckedOut;
pub use import::Tip;
pub use merge::{MergeOutcome, MergePlan, MergeStyle};
pub use merge_review::Trigger;
pub use merged::Proof;
pub use repository_url::RepositoryUrl;

use anyhow::{Context, Result};
use gix::ObjectId;
use sbx_base::error::hinted;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// The shell functions that run in the guest.
pub const SCRIPT: &str = include_str!("guest.sh");
const MAX_SUBMODULES: usize = 500;

pub struct Repository {
    git: gix::Repository,
    /// Of its work tree, or of itself if it is bare.
    pub top: PathBuf,
    /// The `PATH` on which the host's git and the programs that it runs are found. Without one, it is this process's.
    pub search_path: Option<String>,
}

fn options() -> gix::open::Options {
    gix::open::Options::isolated()
        .config_overrides(["gitoxide.objects.noReplace=true"])
        .with_enforced_trust(gix::sec::Trust::Full)
}

fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// What git tracks at or beneath `folder`, if that is in a repository.
pub fn tracked_files(folder: &Path) -> impl Iterator<Item = PathBuf> {
    let files = || {
        let repository = Repository::around(folder).ok()??;
        let index = repository.git.try_index().ok()??;
        Some(Vec::from_iter(
            index
                .entries()
                .iter()
                .map(|entry| repository.top.join(as_path(entry.path(&index))))
                .filter(|path| path.starts_with(folder)),
        ))
    };
    files().into_iter().flatten()
}

/// The index's entries for the files of the worktree at `top` that are in none of its `subfolders`.
pub fn staged_outside(top: &Path, subfolders: &[PathBuf]) -> Option<Vec<(PathBuf, u32, ObjectId)>> {
    let index = Repository::open(top).ok()?.git.try_index().ok()??;
    let entries =
        index.entries().iter().map(|entry| (as_path(entry.path(&index)).to_owned(), entry.mode.bits(), entry.id));
    Some(entries.filter(|(path, ..)| !subfolders.iter().any(|folder| path.starts_with(folder))).collect())
}

impl Repository {
    /// The one that `folder` is in. A broken one is an error, not a reason to look further up.
    pub fn around(folder: &Path) -> Result<Option<Self>> {
        let is_bare =
            |top: &Path| top.join("HEAD").is_file() && top.join("objects").is_dir() && top.join("refs").is_dir();
        folder
            .ancestors()
            .find(|top| top.join(".git").symlink_metadata().is_ok() || is_bare(top))
            .map(Self::open)
            .transpose()
    }

    pub fn open(top: &Path) -> Result<Self> {
        let entry = Some(top.join(".git")).filter(|entry| entry.symlink_metadata().is_ok());
        let opened = options().open(entry.unwrap_or(top.into()));
        let mut git = opened.map_err(|error| corrupt(top, error.into()))?;
        git.object_cache_size_if_unset(8 << 20);
        Ok(Self { git, top: top.into(), search_path: None })
    }

    fn corrupt(&self, error: anyhow::Error) -> anyhow::Error {
        corrupt(&self.top, error)
    }

    /// This work tree's own git folder, and the one that holds the history.
    pub fn git_folders(&self) -> Result<[PathBuf; 2]> {
        Ok([self.git.git_dir().canonicalize()?, self.git.common_dir().canonicalize()?])
    }

    /// Whether the git folder agrees that this is its work tree. A `.git` file alone could name any of the user's
    /// repositories.
    pub fn is_rightful(&self) -> bool {
        let Ok([own, common]) = self.git_folders() else { return false };
        let leads_to = |path: &Path, wanted: &Path| own.join(path).canonicalize().is_ok_and(|found| found == wanted);
        let back = std::fs::read_to_string(own.join("gitdir"))
            .is_ok_and(|path| leads_to(Path::new(path.trim_end()), &self.top.join(".git")));
        let is_linked = back && own.parent() == Some(&common.join("worktrees"));
        let is_submodule = own == common
            && !own.starts_with(&self.top)
            && self
                .git
                .config_snapshot()
                .string("core.worktree")
                .is_some_and(|path| leads_to(as_path(&path), &self.top));
        common.starts_with(&self.top) || is_linked || is_submodule
    }

    /// The one that is checked out, if any.
    pub fn branch(&self) -> Option<gix::refs::FullName> {
        self.git.head_name().ok()?
    }

    fn head(&self) -> Result<Option<ObjectId>> {
        Ok(self.git.head().map_err(|error| self.corrupt(error.into()))?.id().map(|id| id.detach()))
    }

    /// The branch, unless it is detached, and the commit, unless there is none yet.
    pub fn starting_point(&self, wanted: Option<&str>) -> Result<(Option<String>, Option<String>)> {
        let Some(wanted) = wanted else {
            let branch = self
                .git
                .head_name()
                .map_err(|error| self.corrupt(error.into()))?
                .map(|name| name.shorten().to_string());
            return Ok((branch, self.head()?.map(|id| id.to_string())));
        };
        let commit = self.git.rev_parse_single(format!("{wanted}^{{commit}}").as_str());
        let commit = commit.map_err(|_| {
            hinted(format!("{} has no commit `{wanted}`", self.top.display()), "a branch, a tag or a commit")
        })?;
        let branch = self
            .git
            .try_find_reference(format!("refs/heads/{wanted}").as_str())
            .ok()
            .flatten()
            .map(|_| wanted.to_owned());
        Ok((branch, Some(commit.to_string())))
    }

    /// Every file, link and submodule of a commit.
    fn files(&self, commit: ObjectId) -> Result<Vec<(PathBuf, gix::objs::tree::EntryKind, ObjectId)>> {
        let list = || anyhow::Ok(self.git.find_commit(commit)?.tree()?.traverse().breadthfirst.files()?);
        let entries = list().map_err(|error| self.corrupt(error))?.into_iter().filter(|entry| !entry.mode.is_tree());
        let is_plain = |path: &Path| path.components().all(|part| matches!(part, std::path::Component::Normal(_)));
        Ok(entries
            .map(|entry| (as_path(&entry.filepath).to_owned(), entry.mode.kind(), entry.oid))
            .filter(|(path, ..)| is_plain(path))
            .collect())
    }

    /// The submodules that are checked out, at any depth and outer ones first, each with the commit that `commit`
    /// wants.
    pub fn submodules(&self, commit: &str) -> Result<Vec<(PathBuf, String)>> {
        let mut found = vec![(PathBuf::new(), commit.to_owned())];
        let mut next = 0;
        while let Some((outer, commit)) = found.get(next).cloned().filter(|_| next < MAX_SUBMODULES) {
            for (path, _, id) in Self::open(&self.top.join(&outer))?
                .files(commit.parse()?)?
                .into_iter()
                .filter(|(_, kind, _)| *kind == gix::objs::tree::EntryKind::Commit)
            {
                let top = self.top.join(&outer).join(&path);
                let is_usable = top.join(".git").exists()
                    && top.canonicalize()? == top
                    && Self::open(&top).is_ok_and(|inner| inner.is_rightful() && inner.git.has_object(id));
                if is_usable {
                    found.push((outer.join(path), id.to_string()));
                }
            }
            next += 1;
        }
        Ok(found.split_off(1))
    }

    /// The refs beneath `prefix` that name an object directly.
    fn refs(&self, prefix: &str) -> Result<Vec<(String, ObjectId)>> {
        let mut refs = Vec::new();
        for reference in self.git.references()?.prefixed(prefix)? {
            let reference = reference.map_err(|error| self.corrupt(anyhow::anyhow!("{error}")))?;
            refs.extend(
                std::str::from_utf8(reference.name().as_bstr())
                    .ok()
                    .zip(reference.try_id())
                    .map(|(name, id)| (name.to_owned(), id.detach())),
            );
        }
        Ok(refs)
    }

    /// Each remote on the network, without the login that its URL may hold.
    pub fn remotes(&self) -> Vec<(String, String)> {
        let config = self.git.config_snapshot();
        let address = |name: String| {
            let url = config.string(format!("remote.{name}.url").as_str())?.to_string();
            Some((name, RepositoryUrl::without_login(&url)?))
        };
        self.git.remote_names().iter().map(ToString::to_string).filter_map(address).collect()
    }

    fn lfs_object(store: &Path, hash: &str) -> Option<PathBuf> {
        let is_hash = hash.len() == 64 && hash.bytes().all(|byte| byte.is_ascii_hexdigit());
        is_hash.then(|| store.join("lfs/objects").join(&hash[..2]).join(&hash[2..4]).join(hash))
    }
}

fn corrupt(top: &Path, error: anyhow::Error) -> anyhow::Error {
    hinted(
        format!("the git repository at {} is corrupt or incomplete: {error:#}", top.display()),
        "`git fsck` there; a partial clone needs `git fetch --refetch --no-filter`",
    )
}

/// Reads a pack, checks each object against its name, and writes it with its index into `folder`.
fn index_pack(pack: &mut dyn std::io::BufRead, folder: &Path, bases: &gix::Repository) -> Result<Option<PathBuf>> {
    let options = gix_pack::bundle::write::Options { alloc_limit_bytes: Some(2 << 30), ..Default::default() };
    let stop = Default::default();
    let outcome = gix_pack::Bundle::write_to_directory(
        pack,
        Some(folder),
        &mut gix::progress::Discard,
        &stop,
        Some(&bases.objects),
        bases.object_hash(),
        options,
    )?;
    if let Some(keep) = outcome.keep_path {
        std::fs::remove_file(keep).context("cannot finish the pack")?;
    }
    Ok(outcome.index_path)
}
