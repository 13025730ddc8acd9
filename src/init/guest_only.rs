//! Guest-only folders. The file server shows an empty stub for each, on which a folder of the guest's own disk is mounted.
//!
//! A mount point cannot be made, removed or renamed as a folder can, so init intercepts those calls.

use crate::seccomp_notify::{Call, Outcome};
use crate::shares::is_on_share;
use rustix::io::Errno;
use rustix::mount::{UnmountFlags, mount_bind, unmount};
use sbx_protocol::{AGENT_ID, STUB_MODE};
use std::ffi::{CStr, CString};
use std::fs;
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{PoisonError, RwLock};

const STORE: &str = "/var/lib/sbx/guest-only";

/// Globs in lower case. A call about any other name goes on untouched.
static NAMES: RwLock<Vec<CString>> = RwLock::new(Vec::new());

/// Where the content of the stub at `path` is kept, if that is a bare stub.
fn backing(path: &Path) -> Option<PathBuf> {
    let stub = path
        .symlink_metadata()
        .ok()
        .filter(|found| found.is_dir() && found.mode() & 0o7777 == STUB_MODE && is_on_share(path))?;
    Some(Path::new(STORE).join(format!("{}.{}", stub.mtime(), stub.mtime_nsec())))
}

/// Returns false if `path` is not a stub.
fn mount(path: &Path) -> io::Result<bool> {
    let Some(backing) = backing(path) else { return Ok(false) };
    fs::create_dir_all(&backing)?;
    std::os::unix::fs::chown(&backing, Some(AGENT_ID), Some(AGENT_ID))?;
    mount_bind(&backing, path)?;
    Ok(true)
}

pub fn set_up(names: Vec<String>, paths: &[String]) {
    // No file's name has a NUL, so neither has a glob that could match one.
    let globs = names.into_iter().filter_map(|name| CString::new(name).ok());
    *NAMES.write().unwrap_or_else(PoisonError::into_inner) = globs.collect();
    for path in paths {
        if let Err(error) = mount(Path::new(path)) {
            tracing::warn!("cannot mount the guest-only folder {path}: {error}");
        }
    }
}

/// Whether `path` is named like a guest-only folder. The file server decides whether it is one.
pub fn has_matching_name(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let Ok(name) = CString::new(name) else { return false };
    NAMES.read().unwrap_or_else(PoisonError::into_inner).iter().any(|glob| matches_glob(glob, &name))
}

/// The host matches with git's `wildmatch`, which agrees with `fnmatch` on a single name.
#[allow(unsafe_code)]
fn matches_glob(glob: &CStr, name: &CStr) -> bool {
    // SAFETY: the call only reads the two strings.
    unsafe { libc::fnmatch(glob.as_ptr(), name.as_ptr(), 0) == 0 }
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
    fs::remove_dir(path)?;
    backing.map_or(Ok(()), fs::remove_dir)
}

pub fn intercept(call: Call) -> Outcome {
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
                if is_new && let Err(error) = fs::remove_dir(&to) {
                    tracing::debug!("cannot remove the folder that was made for a rename: {error}");
                }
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
        let entry = entry?;
        let copy = to.join(entry.file_name());
        match entry.file_type()? {
            kind if kind.is_dir() => fs::create_dir(&copy).and_then(|()| copy_into(&entry.path(), &copy)),
            kind if kind.is_symlink() => std::os::unix::fs::symlink(entry.path().read_link()?, &copy),
            kind if kind.is_file() => fs::copy(entry.path(), &copy).map(drop),
            _ => Err(Errno::XDEV.into()),
        }?;
        std::os::unix::fs::lchown(&copy, Some(AGENT_ID), Some(AGENT_ID))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn globs_have_gits_syntax() {
        let matching =
            [(c"*env", c".venv"), (c"build-?", c"build-1"), (c"[!a]out", c"bout"), (c"a\\*", c"a*"), (c"**", c"a")];
        for (glob, name) in matching {
            assert!(matches_glob(glob, name), "{glob:?}");
        }
        for (glob, name) in [(c"target", c"targets"), (c"[^a]out", c"aout"), (c"a\\*", c"ab")] {
            assert!(!matches_glob(glob, name), "{glob:?}");
        }
    }
}
