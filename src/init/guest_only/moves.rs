//! Renames guest-only folders, and moves folders from a share to the guest's own disk.

use super::{contents, has_matching_name, stubs};
use crate::seccomp_notify::Outcome;
use crate::shares::is_on_share;
use rustix::io::Errno;
use sbx_protocol::AGENT_ID;
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Otherwise the guest could commit files that the host does not have, and would show as deleted.
const IGNORE_ALL: &str = "# sbx: this folder is only in the sandbox\n*\n";

/// A caller's path, as one that outlasts the caller. `None` if it is in a container.
pub fn resolve(path: &Path) -> Option<PathBuf> {
    let identity = |folder: &Path| folder.metadata().ok().map(|found| (found.dev(), found.ino()));
    let parent = path.parent()?;
    let resolved = parent.canonicalize().ok().filter(|resolved| identity(resolved) == identity(parent))?;
    Some(resolved.join(path.file_name()?))
}

pub fn rename(from: &Path, to: &Path, may_replace: bool) -> Outcome {
    let is_mounted = stubs::is_mounted(from);
    let is_shared_folder = || from.symlink_metadata().is_ok_and(|found| found.is_dir()) && is_on_share(from);
    if !is_mounted && !((has_matching_name(to) || stubs::is_mounted(to)) && is_shared_folder()) {
        return None;
    }
    if !may_replace && to.symlink_metadata().is_ok() {
        return Some(Err(Errno::EXIST.into()));
    }
    if is_mounted { Some(rename_mount(from, to)) } else { rename_into_guest(from, to) }
}

fn rename_mount(from: &Path, to: &Path) -> io::Result<()> {
    // Programs know to copy when they are told this.
    let (from, to) = resolve(from).zip(resolve(to)).ok_or(Errno::XDEV)?;
    if to.starts_with(&from) {
        return if to == from { Ok(()) } else { Err(Errno::INVAL.into()) };
    }
    if !to.parent().is_some_and(is_on_share) {
        return Err(Errno::XDEV.into());
    }
    if stubs::is_mounted(&to) {
        stubs::remove(&to)?;
    } else if to.symlink_metadata().is_ok() {
        fs::remove_dir(&to)?;
    }
    let listed = stubs::make_if_listed(&to)?;
    let is_listed = listed.is_some();
    let backing = match listed {
        Some(backing) => backing,
        None if from.read_dir()?.next().is_none() => return fs::create_dir(&to).and_then(|()| stubs::remove(&from)),
        None if contents::is_generated(&from) => stubs::request(&to)?.ok_or(Errno::XDEV)?,
        None => return Err(Errno::XDEV.into()),
    };
    match stubs::detach(&from) {
        Ok(old) => fs::rename(old.ok_or(Errno::IO)?, backing)?,
        Err(error) => return fs::remove_dir(&to).and(Err(error)),
    }
    stubs::mount(&to)?;
    if let Err(error) = mark_ignored(&to.join(".gitignore"), !is_listed) {
        tracing::warn!("cannot have git ignore {}: {error}", to.display());
    }
    Ok(())
}

fn mark_ignored(file: &Path, is_needed: bool) -> io::Result<()> {
    if is_needed && file.symlink_metadata().is_err() {
        fs::write(file, IGNORE_ALL)?;
        std::os::unix::fs::chown(file, Some(AGENT_ID), Some(AGENT_ID))?;
    } else if !is_needed && file.is_file() && fs::read(file)? == IGNORE_ALL.as_bytes() {
        fs::remove_file(file)?;
    }
    Ok(())
}

/// Cargo and pytest fill a folder under another name first. `None` if it is to be shared under this one too.
fn rename_into_guest(from: &Path, to: &Path) -> Outcome {
    if !is_on_share(to.parent()?) {
        return None;
    }
    if to.symlink_metadata().is_err() && stubs::make_if_listed(to).ok()?.is_none() {
        resolve(to).filter(|_| contents::ignores_itself(from))?;
        stubs::request(to).ok()??;
    }
    if !stubs::mount(to).ok()? && !stubs::is_mounted(to) {
        return None;
    }
    if to.read_dir().ok()?.next().is_some() {
        return Some(Err(Errno::NOTEMPTY.into()));
    }
    Some(contents::copy_into(from, to).and_then(|()| contents::remove_all(from)))
}

/// Makes a shared folder guest-only where it is, unless the user has asked to share it. Nothing leaves the host before
/// the guest's disk has a copy.
pub fn take_into_guest(folder: &Path) -> io::Result<()> {
    fs::create_dir_all(stubs::STORE)?;
    let copy = tempfile::tempdir_in(stubs::STORE)?;
    fs::set_permissions(&copy, folder.metadata()?.permissions())?;
    contents::copy_into(folder, copy.path())?;

    let _mounting = stubs::lock();
    let aside = folder.with_added_extension("sbx-moving");
    rustix::fs::renameat_with(rustix::fs::CWD, folder, rustix::fs::CWD, &aside, rustix::fs::RenameFlags::NOREPLACE)?;
    match stubs::request(folder) {
        Ok(Some(backing)) => fs::rename(copy.keep(), backing)?,
        refused => return fs::rename(&aside, folder).and(refused.map(drop)),
    }
    stubs::mount(folder)?;
    // Another process may have written to it during the first copy.
    contents::copy_into(&aside, folder)?;
    contents::remove_all(&aside)
}
