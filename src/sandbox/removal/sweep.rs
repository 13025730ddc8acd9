//! Finds and clears what killed commands left behind.

use super::leftovers::leftovers_of;
use super::remove::{has_held_changes, remove_locked};
use super::trash::{Keep, sweep_trash};
use crate::file_ops::delete;
use crate::model::sandbox::Sandbox;
use crate::model::staging_dir;
use crate::model::store::{Store, UNFINISHED, entries};
use crate::model::{lease, removal_lock};
use anyhow::Result;
use sbx_base::error::causes;
use sbx_base::progress::Silent;
use std::fs::File;
use std::path::PathBuf;

/// What a sweep does about a sandbox that another process is removing.
#[derive(Clone, Copy, PartialEq)]
enum IfBusy {
    Wait,
    Skip,
}

fn is_abandoned(sandbox: &Sandbox) -> bool {
    let is_ownerless = File::open(sandbox.owner_path()).is_ok_and(|owner| owner.try_lock_shared().is_ok());
    (is_ownerless && sandbox.is_stopped()) || (lease::has_expired(sandbox) && !sandbox.is_running())
}

/// Clears up after commands that were killed, leases that have run out, and the trash.
pub fn sweep(store: &Store) {
    sweep_with(store, IfBusy::Wait);
}

/// For a supervisor that is ending, since a removal may be waiting for that.
pub(crate) fn sweep_without_waiting(store: &Store) {
    sweep_with(store, IfBusy::Skip);
}

/// A failure here must not stop the command at hand. The next sweep tries again, and `prune` reports it.
fn sweep_with(store: &Store, if_busy: IfBusy) {
    for sandbox in store.list().unwrap_or_default().iter().filter(|sandbox| is_abandoned(sandbox)) {
        if let Err(error) = remove_abandoned(store, sandbox, if_busy) {
            tracing::warn!("cannot remove {}, which was abandoned: {}", sandbox.name, causes(&error));
        }
    }
    if let Err(error) = clear_unfinished(store) {
        tracing::warn!("cannot clear what a killed command left: {}", causes(&error));
    }
    if let Err(error) = sweep_trash(store) {
        tracing::warn!("cannot sweep the trash: {}", causes(&error));
    }
}

/// A sandbox that may have work to save becomes an ordinary sandbox instead.
fn remove_abandoned(store: &Store, sandbox: &Sandbox, if_busy: IfBusy) -> Result<()> {
    let Some(lock) = removal_lock::exclusive(sandbox, || Ok(if_busy == IfBusy::Wait))? else { return Ok(()) };
    if !is_abandoned(sandbox) {
        return Ok(());
    }
    if sandbox.cloned_mark().exists() || has_held_changes(sandbox) {
        return sandbox.keep();
    }
    remove_locked(store, sandbox, &lock, Keep::OldCopies, &Silent)
}

/// Folders in the store that no sandbox could be named. The lock keeps a new one from being made meanwhile.
fn unfinished(store: &Store) -> Option<(File, Vec<PathBuf>)> {
    let is_ours = |name: &&String| *name == UNFINISHED || name.starts_with(".removed-");
    let names = entries(&store.folder).ok()?;
    let mut found = Vec::from_iter(names.iter().filter(is_ours).map(|name| store.folder.join(name)));
    if found.is_empty() {
        return None;
    }
    let lock = sbx_base::versioned_file::try_lock_folder(&store.folder)?;
    found.retain(|path| path.exists());
    Some((lock, found))
}

fn clear_unfinished(store: &Store) -> Result<()> {
    if let Some((_lock, found)) = unfinished(store) {
        found.iter().try_for_each(|path| delete(path))?;
    }
    staging_dir::abandoned(&store.staging_folder).iter().try_for_each(|path| delete(path))
}

pub(crate) fn all_leftovers(store: &Store) -> Result<Vec<PathBuf>> {
    let mut found = staging_dir::abandoned(&store.staging_folder);
    found.extend(unfinished(store).into_iter().flat_map(|(_, found)| found));
    found.extend(store.list()?.iter().flat_map(leftovers_of));
    // Several sandboxes may be clones of one repository.
    found.sort();
    found.dedup();
    Ok(found)
}

/// For `prune`: clears more than a sweep has time for, and reports what fails.
pub fn clear_leftovers(store: &Store) -> Result<()> {
    clear_unfinished(store)?;
    sweep_trash(store)?;
    for sandbox in store.list()? {
        // A guest needs its disk's lock to start, and so cannot begin to save its memory meanwhile.
        let disk = File::open(sandbox.disk()).ok().filter(|disk| disk.try_lock_shared().is_ok());
        let is_safe = |path: &&PathBuf| disk.is_some() || !path.starts_with(&sandbox.folder);
        leftovers_of(&sandbox).iter().filter(is_safe).try_for_each(|path| delete(path))?;
    }
    Ok(())
}
