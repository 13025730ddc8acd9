//! Reaches host files by path, but only beneath a share's root and through no link.

use crate::Share;
use rustix::fs::{self, AtFlags, CWD, Dir, FileType, Mode, OFlags, ResolveFlags, Statx, StatxFlags};
use rustix::io::{Errno, Result};
use sbx_base::sync::lock;
use std::collections::BTreeMap;
use std::ffi::{CStr, OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};
use std::sync::Mutex;

/// Below `PATH_MAX` even if every name is as long as it can be.
const NAMES_PER_CALL: usize = 15;

pub struct Folders(pub Vec<(PathBuf, OwnedFd)>);

/// The path that reopens a descriptor. It leads to that very file, even if that is a link.
pub fn magic_path(descriptor: impl AsFd) -> String {
    format!("/proc/self/fd/{}", descriptor.as_fd().as_raw_fd())
}

/// The status of `name` in a folder or, if that is empty, of the descriptor itself. It follows no link.
///
/// On overlayfs it has no birth time, since the first change to a file there gives that file a new one.
pub fn status(at: impl AsFd, name: impl rustix::path::Arg) -> Result<Statx> {
    name.into_with_c_str(|name| {
        let flags = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW;
        let mut found = fs::statx(&at, name, flags, StatxFlags::BASIC_STATS | StatxFlags::BTIME)?;
        if is_on_overlayfs(at.as_fd(), name, &found)? {
            (found.stx_btime.tv_sec, found.stx_btime.tv_nsec) = (0, 0);
        }
        Ok(found)
    })
}

/// The kernel is asked once for each device, and never for a block device.
fn is_on_overlayfs(at: BorrowedFd<'_>, name: &CStr, found: &Statx) -> Result<bool> {
    static BY_MINOR: Mutex<BTreeMap<u32, bool>> = Mutex::new(BTreeMap::new());
    if found.stx_dev_major != 0 {
        return Ok(false);
    }
    if let Some(known) = lock(&BY_MINOR).get(&found.stx_dev_minor) {
        return Ok(*known);
    }
    let file_system = if name.is_empty() {
        fs::fstatfs(at)
    } else {
        fs::fstatfs(fs::openat(at, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?)
    };
    // Overlayfs answers this call, which some FUSE file systems do not.
    let is_overlayfs = file_system.is_ok_and(|found| found.f_type == libc::OVERLAYFS_SUPER_MAGIC);
    lock(&BY_MINOR).insert(found.stx_dev_minor, is_overlayfs);
    Ok(is_overlayfs)
}

pub fn kind(status: &Statx) -> FileType {
    FileType::from_raw_mode(status.stx_mode.into())
}

/// Never a device, a pipe or a socket: those would be the host's own.
pub fn reopen(descriptor: impl AsFd, flags: OFlags) -> Result<File> {
    reopen_as(&descriptor, kind(&status(&descriptor, "")?), flags)
}

fn reopen_as(descriptor: impl AsFd, kind: FileType, flags: OFlags) -> Result<File> {
    match kind {
        FileType::RegularFile | FileType::Directory => {
            Ok(fs::openat(CWD, magic_path(&descriptor), flags | OFlags::CLOEXEC, Mode::empty())?.into())
        }
        _ => Err(Errno::NXIO),
    }
}

pub fn errno(error: std::io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}

/// A file's content, or a link's target. `FBIG` past `limit`.
pub fn content(descriptor: impl AsFd, limit: u64) -> Result<Vec<u8>> {
    let found = status(&descriptor, "")?;
    if kind(&found).is_symlink() {
        return Ok(fs::readlinkat(descriptor, c"", Vec::new())?.into_bytes());
    }
    let mut bytes = Vec::with_capacity(found.stx_size.min(limit) as usize + 1);
    reopen_as(descriptor, kind(&found), OFlags::RDONLY)?.take(limit + 1).read_to_end(&mut bytes).map_err(errno)?;
    if bytes.len() as u64 > limit { Err(Errno::FBIG) } else { Ok(bytes) }
}

/// Opens `names` for their path alone.
pub fn walk(root: &OwnedFd, names: &[&[u8]]) -> Result<OwnedFd> {
    let mut reached = None;
    for steps in names.chunks(NAMES_PER_CALL) {
        let (flags, resolve) =
            (OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS);
        reached =
            Some(fs::openat2(reached.as_ref().unwrap_or(root), steps.join(&b'/'), flags, Mode::empty(), resolve)?);
    }
    reached.map_or_else(|| rustix::io::fcntl_dupfd_cloexec(root, 0), Ok)
}

impl Folders {
    pub fn of<'a>(shares: impl IntoIterator<Item = &'a Share>) -> anyhow::Result<Self> {
        shares
            .into_iter()
            .map(|share| Ok((share.host.clone().into(), share.open()?)))
            .collect::<anyhow::Result<_>>()
            .map(Self)
    }

    /// One folder that need not be a share.
    pub fn at(root: &Path) -> std::io::Result<Self> {
        Ok(Self(vec![(root.into(), File::open(root)?.into())]))
    }

    pub fn try_clone(&self) -> std::io::Result<Self> {
        self.0
            .iter()
            .map(|(path, root)| Ok((path.clone(), root.try_clone()?)))
            .collect::<std::io::Result<_>>()
            .map(Self)
    }

    /// The outermost share that holds `path`.
    pub fn root_of(&self, path: &Path) -> Option<&(PathBuf, OwnedFd)> {
        self.0.iter().filter(|(root, _)| path.starts_with(root)).min_by_key(|(root, _)| root.as_os_str().len())
    }

    pub fn open(&self, path: &Path) -> Result<OwnedFd> {
        let (root, descriptor) = self.root_of(path).ok_or(Errno::ACCESS)?;
        let names = path.components().skip(root.components().count());
        let names: Option<Vec<_>> =
            names.map(|part| matches!(part, Component::Normal(_)).then(|| part.as_os_str().as_bytes())).collect();
        walk(descriptor, &names.ok_or(Errno::INVAL)?)
    }

    /// The folder that holds `path`, and its name there.
    pub fn parent<'a>(&self, path: &'a Path) -> Result<(OwnedFd, &'a OsStr)> {
        let (folder, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        Ok((self.open(folder)?, name))
    }

    pub fn unlink(&self, path: &Path, flags: AtFlags) -> Result<()> {
        self.parent(path).and_then(|(folder, name)| fs::unlinkat(folder, name, flags))
    }

    /// `None` if nothing is there.
    pub fn status(&self, path: &Path) -> Result<Option<Statx>> {
        match self.open(path).and_then(|found| status(found, "")) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
            other => other.map(Some),
        }
    }

    /// False if that cannot be told.
    pub fn is_absent(&self, path: &Path) -> bool {
        matches!(self.status(path), Ok(None))
    }

    pub fn read(&self, path: &Path, limit: u64) -> Result<Vec<u8>> {
        content(self.open(path)?, limit)
    }

    /// All but folders, at any depth. What cannot be listed is left out.
    pub fn files_beneath(&self, top: &Path) -> Vec<PathBuf> {
        let (mut files, mut pending) = (Vec::new(), vec![top.to_owned()]);
        while let Some(folder) = pending.pop() {
            for (name, kind) in self.list(&folder).unwrap_or_default() {
                if kind.is_dir() { pending.push(folder.join(name)) } else { files.push(folder.join(name)) }
            }
        }
        files
    }

    pub fn list(&self, path: &Path) -> Result<Vec<(OsString, FileType)>> {
        let folder = reopen(self.open(path)?, OFlags::RDONLY | OFlags::DIRECTORY)?;
        let mut entries = Vec::new();
        for entry in Dir::new(rustix::io::fcntl_dupfd_cloexec(&folder, 0)?)? {
            let entry = entry?;
            let kind = match entry.file_type() {
                FileType::Unknown => status(&folder, entry.file_name()).map_or(FileType::Unknown, |found| kind(&found)),
                known => known,
            };
            if !matches!(entry.file_name().to_bytes(), b"." | b"..") {
                entries.push((OsString::from_vec(entry.file_name().to_bytes().into()), kind));
            }
        }
        Ok(entries)
    }
}
