//! Tells a folder from another that has taken its path, and finds one that was moved.

use crate::folders::{magic_path, status};
use rustix::fs::{self, AtFlags, CWD, Mode, OFlags, ResolveFlags, StatxFlags, Timespec, Timestamps};
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

const EXFAT_SUPER_MAGIC: libc::c_long = 0x2011_bab0;
/// These number a file anew whenever the kernel has forgotten it.
const UNSTABLE_INODES: [libc::c_long; 3] = [libc::MSDOS_SUPER_MAGIC, EXFAT_SUPER_MAGIC, libc::FUSE_SUPER_MAGIC];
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
    match fs::openat2(CWD, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS) {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
        other => other.map(Some),
    }
}

impl FolderId {
    pub fn of(folder: &OwnedFd) -> Result<Self> {
        let found = status(folder, "")?;
        let has_birth_time = StatxFlags::from_bits_retain(found.stx_mask).contains(StatxFlags::BTIME);
        let seconds = u64::try_from(found.stx_btime.tv_sec).ok().filter(|_| has_birth_time);
        let age = seconds.map(|seconds| Duration::new(seconds, found.stx_btime.tv_nsec));
        Ok(Self {
            inode: (!UNSTABLE_INODES.contains(&fs::fstatfs(folder)?.f_type)).then_some(found.stx_ino),
            born: age.and_then(|age| SystemTime::UNIX_EPOCH.checked_add(age)),
        })
    }

    /// The same, to be stored. On overlayfs a folder is born anew at its first change, so that is made now.
    pub fn lasting(folder: &OwnedFd) -> Result<Self> {
        if fs::fstatfs(folder)?.f_type != libc::OVERLAYFS_SUPER_MAGIC {
            return Self::of(folder);
        }
        let found = status(folder, "")?;
        let time = |at: fs::StatxTimestamp| Timespec { tv_sec: at.tv_sec, tv_nsec: at.tv_nsec.into() };
        let same = Timestamps { last_access: time(found.stx_atime), last_modification: time(found.stx_mtime) };
        let is_copied_up = fs::utimensat(CWD, magic_path(folder), &same, AtFlags::empty()).is_ok();
        let id = Self::of(folder)?;
        Ok(Self { born: id.born.filter(|_| is_copied_up), ..id })
    }

    /// Nothing that is known of both differs.
    pub fn may_be(self, other: Self) -> bool {
        self.inode.zip(other.inode).is_none_or(|(ours, theirs)| ours == theirs)
            && self.born.zip(other.born).is_none_or(|(ours, theirs)| ours == theirs)
    }

    /// An inode's number alone is no proof, since it is used again, and on other devices.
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
        let is_linked = fs::fstat(&self.folder).is_ok_and(|found| found.st_nlink > 0);
        std::fs::read_link(magic_path(&self.folder)).ok().filter(|_| is_linked)
    }
}
