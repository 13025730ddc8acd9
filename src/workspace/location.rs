//! Tells a folder from another that has taken its path, and finds one that was moved.

use rustix::fs;
use rustix::io::{Errno, Result};
use sbx_host::fs::{Metadata, birth_time, current_path, fix_birth_time, has_stable_inodes, open_root};
use serde::{Deserialize, Serialize};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

/// Of each folder that is searched.
const MAX_ENTRIES: usize = 2000;

/// What stays the same of a folder through a rename and a reboot, as far as its file system tells. The device does not.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct FolderId {
    inode: Option<u64>,
    born: Option<SystemTime>,
}

/// Whatever is at `path` itself. A link there, or on the way, counts as nothing.
pub fn open(path: &Path) -> Result<Option<OwnedFd>> {
    match open_root(path) {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
        other => other.map(Some),
    }
}

impl FolderId {
    pub fn of(folder: &OwnedFd) -> Result<Self> {
        let found = Metadata::of(folder)?;
        let age =
            birth_time(folder)?.and_then(|born| Some(Duration::new(born.seconds.try_into().ok()?, born.nanoseconds)));
        Ok(Self {
            inode: has_stable_inodes(folder)?.then_some(found.inode),
            born: age.and_then(|age| SystemTime::UNIX_EPOCH.checked_add(age)),
        })
    }

    /// The same, to be stored. It has no birth time if that could still change.
    pub fn lasting(folder: &OwnedFd) -> Result<Self> {
        let is_fixed = fix_birth_time(folder)?;
        let id = Self::of(folder)?;
        Ok(Self { born: id.born.filter(|_| is_fixed), ..id })
    }

    /// Whether they could be one folder: nothing that is known of both differs.
    pub fn may_be(self, other: Self) -> bool {
        self.inode.zip(other.inode).is_none_or(|(ours, theirs)| ours == theirs)
            && self.born.zip(other.born).is_none_or(|(ours, theirs)| ours == theirs)
    }

    /// Whether they are one folder for certain. An inode number alone is no proof, since it is reused, and is not
    /// unique across devices.
    pub fn is_surely(self, other: Self) -> bool {
        self.inode.is_some() && self.born.is_some() && self == other
    }

    pub fn is_born_after(self, time: SystemTime) -> bool {
        self.born.is_some_and(|born| born > time)
    }

    /// Looks for the folder that was at `old`: behind a link that was left there, around `here`, and under another name
    /// for `old` or for a folder above it.
    pub fn search(self, old: &Path, here: Option<&Path>) -> Option<(PathBuf, OwnedFd)> {
        let tails = || old.ancestors().filter_map(|above| Some((above, old.strip_prefix(above).ok()?)));
        let around_here = here.into_iter().flat_map(Path::ancestors);
        let around_here = around_here.flat_map(|folder| tails().map(move |(_, tail)| folder.join(tail)));
        let renamed = tails().flat_map(|(above, tail)| {
            let siblings = above.parent().and_then(|parent| parent.read_dir().ok()).into_iter().flatten().flatten();
            // Looking into `/` or `/home` would wake every automatic mount.
            let count = if above.components().count() > 3 || above == old { MAX_ENTRIES } else { 0 };
            siblings.take(count).map(move |sibling| sibling.path().join(tail))
        });
        old.canonicalize().into_iter().chain(around_here).chain(renamed).find_map(|path| {
            let path = PathBuf::from_iter(path.components());
            let folder = open(&path).ok()??;
            self.is_surely(Self::of(&folder).ok()?).then_some((path, folder))
        })
    }
}

/// A folder that is held open, so that it can be followed wherever it goes, on any file system.
pub struct HeldFolder {
    pub path: PathBuf,
    folder: OwnedFd,
}

impl HeldFolder {
    pub fn open(path: &Path) -> Result<Self> {
        Ok(Self { path: path.into(), folder: open(path)?.ok_or(Errno::NOENT)? })
    }

    /// A path that cannot be looked at, as when a file server is down, is not taken for a move.
    pub fn has_left(&self) -> bool {
        let place = |folder: &OwnedFd| fs::fstat(folder).map(|found| (found.st_dev, found.st_ino));
        match open(&self.path).and_then(|found| found.as_ref().map(place).transpose()) {
            Ok(None) => true,
            Ok(Some(there)) => place(&self.folder).map_or_else(|error| error == Errno::STALE, |ours| ours != there),
            Err(_) => false,
        }
    }

    /// `None` if it was deleted.
    pub fn current_path(&self) -> Option<PathBuf> {
        current_path(&self.folder)
    }
}
