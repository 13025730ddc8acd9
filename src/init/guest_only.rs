//! Guest-only folders. The file server shows an empty stub for each, on which a folder of the guest's own disk is mounted.
//!
//! A mount point cannot be made, removed or renamed as a folder can, so init steps into those calls.

use crate::seccomp_notify::Call;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{UnmountFlags, mount_bind, unmount};
use sbx_protocol::{AGENT_ID, STUB_MODE};
use std::fs;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{PoisonError, RwLock};

const STORE: &str = "/var/lib/sbx/guest-only";

/// Globs in lower case. A call about any other name is waved through unread.
static NAMES: RwLock<Vec<String>> = RwLock::new(Vec::new());

pub fn is_share(place: impl AsFd) -> bool {
    rustix::fs::fstatfs(place).is_ok_and(|found| found.f_type == libc::FUSE_SUPER_MAGIC)
}

pub fn is_on_share(path: &Path) -> bool {
    rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).is_ok_and(is_share)
}

/// Where the content of the stub at `path` is kept, if that is a bare stub.
fn backing(path: &Path) -> Option<PathBuf> {
    let stub = path
        .symlink_metadata()
        .ok()
        .filter(|found| found.is_dir() && found.mode() & 0o7777 == STUB_MODE && is_on_share(path))?;
    Some(Path::new(STORE).join(format!("{}.{}", stub.mtime(), stub.mtime_nsec())))
}

/// False if it is no stub.
fn mount(path: &Path) -> io::Result<bool> {
    let Some(backing) = backing(path) else { return Ok(false) };
    fs::create_dir_all(&backing)?;
    std::os::unix::fs::chown(&backing, Some(AGENT_ID), Some(AGENT_ID))?;
    Ok(mount_bind(&backing, path).map(|()| true)?)
}

pub fn set_up(names: Vec<String>, paths: &[String]) {
    *NAMES.write().unwrap_or_else(PoisonError::into_inner) = names;
    paths.iter().for_each(|path| drop(mount(Path::new(path))));
}

pub fn is_wanted(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let matches = |glob: &String| {
        gix::glob::wildmatch(glob.as_str().into(), name.as_str().into(), gix::glob::wildmatch::Mode::empty())
    };
    NAMES.read().unwrap_or_else(PoisonError::into_inner).iter().any(matches)
}

fn is_mounted(path: &Path) -> bool {
    let is_ours = |found: fs::Metadata| {
        found.is_dir() && Path::new(STORE).metadata().is_ok_and(|store| store.dev() == found.dev())
    };
    path.parent().is_some_and(is_on_share) && path.symlink_metadata().is_ok_and(is_ours)
}

fn remove(path: &Path) -> io::Result<()> {
    if path.read_dir()?.next().is_some() {
        return Err(Errno::NOTEMPTY.into());
    }
    unmount(path, UnmountFlags::DETACH)?;
    let backing = backing(path);
    fs::remove_dir(path).and_then(|()| backing.map_or(Ok(()), fs::remove_dir))
}

/// `None` lets the call go on as usual.
pub fn step_in(call: Call) -> Option<io::Result<()>> {
    let is_folder = |path: &Path| path.symlink_metadata().is_ok_and(|found| found.is_dir());
    match call {
        Call::Make(path, mode) if is_on_share(path.parent()?) => {
            let made = fs::DirBuilder::new().mode(mode).create(&path);
            Some(mount(&path).and(made))
        }
        Call::Remove(path) if is_mounted(&path) => Some(remove(&path)),
        // Programs know to copy when they are told this.
        Call::Rename(from, _) | Call::RenameNoReplace(from, _) if is_mounted(&from) => Some(Err(Errno::XDEV.into())),
        // Cargo, for one, fills a folder under another name first.
        Call::Rename(from, to) | Call::RenameNoReplace(from, to)
            if is_folder(&from) && is_on_share(&from) && is_on_share(to.parent()?) =>
        {
            let is_new = fs::create_dir(&to).is_ok();
            if !mount(&to).ok()? && !is_mounted(&to) {
                is_new.then(|| fs::remove_dir(&to));
                return None;
            }
            let is_empty = to.read_dir().ok()?.next().is_none();
            Some(if is_empty {
                copy_into(&from, &to).and_then(|()| fs::remove_dir_all(&from))
            } else {
                Err(Errno::NOTEMPTY.into())
            })
        }
        _ => None,
    }
}

fn copy_into(from: &Path, to: &Path) -> io::Result<()> {
    for entry in from.read_dir()? {
        let (entry, kind) = entry.and_then(|entry| entry.file_type().map(|kind| (entry, kind)))?;
        let copy = to.join(entry.file_name());
        match kind {
            kind if kind.is_dir() => fs::create_dir(&copy).and_then(|()| copy_into(&entry.path(), &copy)),
            kind if kind.is_symlink() => std::os::unix::fs::symlink(entry.path().read_link()?, &copy),
            kind if kind.is_file() => fs::copy(entry.path(), &copy).map(drop),
            _ => Err(Errno::XDEV.into()),
        }?;
        std::os::unix::fs::lchown(&copy, Some(AGENT_ID), Some(AGENT_ID))?;
    }
    Ok(())
}
