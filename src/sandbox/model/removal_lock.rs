//! The lock that keeps commands and supervisors out of a sandbox while it is removed.

use super::sandbox::Sandbox;
use super::unreachable::Unreachable;
use crate::file_ops::is_at;
use anyhow::{Context as _, Result};
use sbx_base::error::{hinted, with_next_step};
use std::fs::{File, TryLockError};
use std::io::ErrorKind;

/// While this lasts, the sandbox cannot start, and takes no command but sbx's own scripts.
pub(crate) struct RemovalLock {
    _file: File,
}

/// `None` if the sandbox is gone.
fn open(sandbox: &Sandbox) -> Result<Option<File>> {
    let path = sandbox.removal_lock_path();
    match File::options().read(true).append(true).create(true).open(&path) {
        Ok(file) => Ok(Some(file)),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error).with_context(|| format!("cannot open {}", path.display())),
    }
}

/// Fails if the sandbox is being removed. Otherwise no removal begins until the result is dropped.
pub(crate) fn try_shared(sandbox: &Sandbox) -> Result<File> {
    let removed = || hinted(format!("{} was removed", sandbox.name), "sbx trash ls");
    let file = open(sandbox)?.ok_or_else(removed)?;
    match file.try_lock_shared() {
        Ok(()) if is_at(&file, &sandbox.removal_lock_path()) => Ok(file),
        Ok(()) => Err(removed()),
        Err(TryLockError::WouldBlock) => {
            Err(with_next_step(Unreachable(format!("{} is being removed or rolled back", sandbox.name)), "sbx ls"))
        }
        Err(TryLockError::Error(error)) => Err(error).context("cannot take the sandbox's removal lock"),
    }
}

/// Like [`try_shared`], but waits for a removal or a roll-back, and fails only if the sandbox is then gone.
pub(crate) fn wait_shared(sandbox: &Sandbox) -> Result<File> {
    let removed = || hinted(format!("{} was removed", sandbox.name), "sbx trash ls");
    let file = open(sandbox)?.ok_or_else(removed)?;
    file.lock_shared().context("cannot take the sandbox's removal lock")?;
    if is_at(&file, &sandbox.removal_lock_path()) { Ok(file) } else { Err(removed()) }
}

/// `before_waiting` runs if another process has the lock, and says whether to wait for it.
/// `None` if it says no, or if the sandbox is gone.
pub(crate) fn exclusive(
    sandbox: &Sandbox,
    before_waiting: impl FnOnce() -> Result<bool>,
) -> Result<Option<RemovalLock>> {
    let Some(file) = open(sandbox)? else { return Ok(None) };
    if file.try_lock().is_err() {
        if !before_waiting()? {
            return Ok(None);
        }
        file.lock().context("cannot take the sandbox's removal lock")?;
    }
    Ok(is_at(&file, &sandbox.removal_lock_path()).then_some(RemovalLock { _file: file }))
}
