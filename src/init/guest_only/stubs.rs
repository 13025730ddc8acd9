//! Makes stubs, and mounts and unmounts the guest's own folders on them.

use crate::files::create_folders;
use crate::shares::is_on_share;
use rustix::io::Errno;
use rustix::mount::{UnmountFlags, mount_bind, unmount};
use sbx_protocol::{AGENT_ID, STUB_MODE};
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError, RwLock};

pub const STORE: &str = "/var/lib/sbx/guest-only";

/// Every name that a mount has had. After a rename, that can be any.
static MOUNTED_NAMES: RwLock<BTreeSet<OsString>> = RwLock::new(BTreeSet::new());

/// Keeps other threads from mounting on a stub that is about to get its content, or to go. Its holder must make no
/// call that is intercepted, since the thread that answers those takes it too.
pub fn lock() -> MutexGuard<'static, ()> {
    static MOUNTING: Mutex<()> = Mutex::new(());
    crate::lock(&MOUNTING)
}

/// Where the content of the stub at `path` is kept, if that is a bare stub.
pub fn backing(path: &Path) -> Option<PathBuf> {
    let stub = path
        .symlink_metadata()
        .ok()
        .filter(|found| found.is_dir() && found.mode() & 0o7777 == STUB_MODE && is_on_share(path))?;
    Some(Path::new(STORE).join(format!("{}.{}", stub.mtime(), stub.mtime_nsec())))
}

/// Makes a stub if the file server's own rules call for one at `path`, and returns its backing.
pub fn make_if_listed(path: &Path) -> io::Result<Option<PathBuf>> {
    fs::create_dir(path)?;
    backing_or_remove(path)
}

/// The same, whatever its name, unless the user has asked to share that path.
pub fn request(path: &Path) -> io::Result<Option<PathBuf>> {
    match fs::DirBuilder::new().mode(STUB_MODE).create(path) {
        Err(error) if error.raw_os_error() == Some(libc::EPERM) => Ok(None),
        made => made.and_then(|()| backing_or_remove(path)),
    }
}

fn backing_or_remove(path: &Path) -> io::Result<Option<PathBuf>> {
    match backing(path) {
        None => fs::remove_dir(path).map(|()| None),
        found => Ok(found),
    }
}

/// Returns false if `path` is not a stub.
pub fn mount(path: &Path) -> io::Result<bool> {
    let Some(backing) = backing(path) else { return Ok(false) };
    create_folders(&backing)?;
    std::os::unix::fs::chown(&backing, Some(AGENT_ID), Some(AGENT_ID))?;
    mount_bind(&backing, path)?;
    MOUNTED_NAMES.write().unwrap_or_else(PoisonError::into_inner).extend(path.file_name().map(Into::into));
    Ok(true)
}

pub fn has_mounted_name(path: &Path) -> bool {
    path.file_name().is_some_and(|name| MOUNTED_NAMES.read().unwrap_or_else(PoisonError::into_inner).contains(name))
}

pub fn is_mounted(path: &Path) -> bool {
    let is_ours = |found: fs::Metadata| {
        found.is_dir() && Path::new(STORE).metadata().is_ok_and(|store| store.dev() == found.dev())
    };
    has_mounted_name(path) && path.parent().is_some_and(is_on_share) && path.symlink_metadata().is_ok_and(is_ours)
}

/// Takes the mount and its stub away, and returns the backing.
pub fn detach(path: &Path) -> io::Result<Option<PathBuf>> {
    unmount(path, UnmountFlags::DETACH)?;
    let backing = backing(path);
    match fs::remove_dir(path) {
        Ok(()) => Ok(backing),
        Err(error) => mount(path).and(Err(error)),
    }
}

pub fn remove(path: &Path) -> io::Result<()> {
    if path.read_dir()?.next().is_some() {
        return Err(Errno::NOTEMPTY.into());
    }
    detach(path)?.map_or(Ok(()), fs::remove_dir)
}
