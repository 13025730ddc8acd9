//! Finds the repository and the worktree that a path belongs to.

mod history;

use super::authorship::Authorship;
use super::config::{hash_kind, setting};
use super::index::Index;
use super::layout::{common_folder, git_folders, pointer_target};
use super::ref_store;
use super::refs::{MAX_REF, branch_of, id_of};
use super::store::Store;
use crate::identity::Identity;
use crate::path_key::PathKey;
use crate::rooted_dirs::RootedDirs;
use gix::ObjectId;
use gix::bstr::{BStr, ByteSlice};
use sbx_base::path::normalise;
use sbx_base::sync::lock;
use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

const MAX_OPEN: usize = 64;

pub struct Repository {
    /// The git folder that has its refs and objects.
    pub common: PathBuf,
    pub store: Store,
    authorship: Mutex<Authorship>,
}

#[derive(Clone)]
pub struct Worktree {
    pub top: PathBuf,
    /// The folder of its `HEAD` and its index.
    pub git: PathBuf,
    pub repository: Arc<Repository>,
}

/// Those that have been opened, each with the identity that its object store had.
#[derive(Default)]
pub struct Repositories(Mutex<HashMap<PathBuf, (Identity, Arc<Repository>)>>);

/// Where a git folder says that its worktree is.
pub fn top_of(folders: &RootedDirs, git: &Path) -> Option<PathBuf> {
    if git.ends_with(".git") {
        return git.parent().map(Into::into);
    }
    let named = match folders.read(&git.join("gitdir"), crate::git::MAX_PATH as u64) {
        Ok(pointer) => Path::new(OsStr::from_bytes(pointer.trim_ascii_end())).parent()?.to_owned(),
        Err(_) => OsStr::from_bytes(&setting(folders, git, "core.worktree")?).into(),
    };
    Some(normalise(&git.join(named)))
}

impl Repositories {
    /// That of the git folder `git`.
    pub fn open(&self, folders: &RootedDirs, git: &Path) -> Option<Arc<Repository>> {
        let common = common_folder(git);
        let objects = folders.metadata(&common.join("objects")).ok()?.filter(|found| found.kind().is_dir())?;
        let mut open = lock(&self.0);
        if let Some((_, known)) = open.get(common).filter(|(identity, _)| *identity == Identity::of(&objects)) {
            return Some(known.clone());
        }
        let store = Store::open(common.join("objects"), hash_kind(folders, common))?;
        let repository = Arc::new(Repository { common: common.into(), store, authorship: Mutex::default() });
        if open.len() >= MAX_OPEN {
            open.clear();
        }
        open.insert(common.into(), (Identity::of(&objects), repository.clone()));
        Some(repository)
    }

    /// The innermost that `path` is in. `known` has the top of each git folder, and is needed for tops above the
    /// shares.
    pub fn worktree_of(
        &self,
        folders: &RootedDirs,
        known: &BTreeMap<PathKey, PathKey>,
        path: &Path,
    ) -> Option<Worktree> {
        let git_folder = |top: &Path| match folders.metadata(&top.join(".git")) {
            Ok(Some(found)) if found.kind().is_dir() => Some(top.join(".git")),
            Ok(Some(_)) => pointer_target(top, &folders.read(&top.join(".git"), MAX_REF).ok()?),
            Ok(None) => None,
            Err(_) => known.iter().find(|(_, its_top)| its_top.0 == top).map(|(git, _)| git.0.clone()),
        };
        let (top, git) = path.ancestors().skip(1).find_map(|top| Some((top, git_folder(top)?)))?;
        Some(Worktree { top: top.into(), repository: self.open(folders, &git)?, git })
    }
}

impl Repository {
    /// The commit that the worktree of `git` is on.
    pub fn head(&self, folders: &RootedDirs, git: &Path) -> Option<ObjectId> {
        let head = ref_store::value(folders, git, Path::new("HEAD"))?;
        match branch_of(&head) {
            Some(branch) => id_of(&ref_store::value(folders, &self.common, branch)?),
            None => id_of(&head),
        }
    }

    /// What the refs beneath `prefix` name, but for the stash, and what the worktrees are on.
    pub fn tips(&self, folders: &RootedDirs, prefix: &str) -> Vec<ObjectId> {
        let mut named = ref_store::list(folders, &self.common, prefix);
        named.remove(Path::new("refs/stash"));
        let heads = git_folders(folders, &self.common)
            .into_iter()
            .filter_map(|git| ref_store::value(folders, &git, "HEAD".as_ref()));
        let mut tips = Vec::from_iter(named.into_values().chain(heads).filter_map(|value| id_of(&value)));
        tips.sort();
        tips.dedup();
        tips
    }
}

impl Worktree {
    /// What git calls the file at `path`.
    pub fn name_of<'a>(&self, path: &'a Path) -> Option<&'a BStr> {
        Some(path.strip_prefix(&self.top).ok()?.as_os_str().as_bytes().as_bstr())
    }

    pub fn path_of(&self, name: &BStr) -> PathBuf {
        self.top.join(OsStr::from_bytes(name))
    }

    pub fn parse_index(&self, folders: &RootedDirs, bytes: &[u8]) -> Option<Index> {
        Index::parse(bytes, self.store().hash, folders, &self.git)
    }

    pub fn store(&self) -> &Store {
        &self.repository.store
    }
}
