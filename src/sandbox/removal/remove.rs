//! Removes a sandbox: keeps other commands out, ends its processes, saves its work, and only then moves it to the trash.

use super::trash::{Keep, lock_trash};
use crate::client::exec_capture::MAX_TEXT;
use crate::context::Context;
use crate::driver::stop::StopMode;
use crate::file_ops::is_at;
use crate::model::removal_lock::RemovalLock;
use crate::model::sandbox::Sandbox;
use crate::model::spec::Spec;
use crate::model::store::Store;
use crate::model::{changes, folder_ids, removal_lock};
use crate::rpc::Command;
use crate::{client, driver, transfer};
use anyhow::Context as _;
use anyhow::{Result, anyhow};
use sbx_audit::{Event, Kind};
use sbx_base::error::{Report, causes, hinted};
use sbx_base::progress::{Progress, Silent};
use sbx_protocol::Exec;
use sbx_workspace::clone::Repository;
use std::fs::{self, File};
use std::io::ErrorKind;

/// Takes the removal lock. Its holder may be waiting for a sandbox that hangs, so the sandbox is then stopped.
pub(crate) fn lock_for_removal(sandbox: &Sandbox, stop_mode: StopMode) -> Result<Option<RemovalLock>> {
    removal_lock::exclusive(sandbox, || stop_if_running(sandbox, stop_mode).map(|()| true))
}

/// A paused sandbox keeps its memory snapshot, in case the removal goes no further.
fn stop_if_running(sandbox: &Sandbox, stop_mode: StopMode) -> Result<()> {
    if sandbox.is_running() { driver::stop(sandbox, stop_mode) } else { Ok(()) }
}

/// Stops the sandbox, and waits for whatever still has its disk: a VM that is dying, or a command that makes a copy.
pub(crate) fn release_disk(sandbox: &Sandbox, _lock: &RemovalLock, stop_mode: StopMode) -> Result<()> {
    stop_if_running(sandbox, stop_mode)?;
    match File::open(sandbox.disk()) {
        Ok(disk) => disk.lock().context("cannot lock the sandbox's disk"),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error).with_context(|| format!("cannot open {}", sandbox.disk().display())),
    }
}

fn end_programs(sandbox: &Sandbox) -> Result<()> {
    let exec = Exec {
        command: ["bash", "-c", include_str!("end-programs.sh")].map(Into::into).into(),
        user: Some("0".into()),
        folder: Some("/".into()),
        ..Exec::default()
    };
    client::capture_command(sandbox, Command::Own(exec), std::io::empty(), MAX_TEXT)?;
    // If the sandbox stays after all, its next command starts the kits' services again.
    match fs::remove_file(sandbox.startup_mark()) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
        _ => Ok(()),
    }
}

/// A record that cannot be read does not count: the trash keeps it as it is.
pub(crate) fn has_held_changes(sandbox: &Sandbox) -> bool {
    let listed = changes::open(sandbox).map(|changes| changes.list(sbx_workspace::changes::Runs::Current));
    listed.is_ok_and(|listed| listed.iter().any(|change| change.held))
}

impl Keep {
    /// A disk that is kept has to be flushed first.
    fn stop_mode(self) -> StopMode {
        if self == Self::Everything { StopMode::Graceful } else { StopMode::Force }
    }
}

/// Removes a sandbox whose disk nobody wants. Only the old copies of the user's files stay.
pub fn discard(store: &Store, sandbox: &Sandbox) -> Result<()> {
    remove_unsaved(store, sandbox, Keep::OldCopies, &Silent)
}

/// For a new sandbox whose start failed. The error of that start is the one to report.
pub(crate) fn discard_unstarted(store: &Store, sandbox: &Sandbox) {
    if let Err(error) = discard(store, sandbox) {
        tracing::warn!("cannot remove {}, which did not start: {}", sandbox.name, causes(&error));
    }
}

/// Removes the sandbox whatever it is doing, and does not fetch a clone's work.
pub fn remove_unsaved(store: &Store, sandbox: &Sandbox, keep: Keep, progress: &dyn Progress) -> Result<()> {
    match lock_for_removal(sandbox, keep.stop_mode())? {
        Some(lock) => remove_locked(store, sandbox, &lock, keep, progress),
        None => Ok(()),
    }
}

pub(crate) fn remove_locked(
    store: &Store,
    sandbox: &Sandbox,
    lock: &RemovalLock,
    keep: Keep,
    progress: &dyn Progress,
) -> Result<()> {
    release_disk(sandbox, lock, keep.stop_mode())?;
    // An undo or an apply that is under way finishes first.
    let changes_lock = match File::open(sandbox.changes_folder()) {
        Ok(folder) => folder.lock().map(|()| Some(folder)).context("cannot lock the record of changes")?,
        Err(_) => None,
    };
    let trash = match lock_trash(store) {
        // On a full file system, this frees the space for the trash's own folder.
        Err(_) if keep != Keep::Everything && fs::remove_file(sandbox.disk()).is_ok() => lock_trash(store)?,
        other => other?,
    };
    let entry = trash.take_in(&sandbox.name, &sandbox.folder)?;
    drop(changes_lock);
    store.note(&sandbox.name, Event::new(Kind::Lifecycle, "remove"));
    trash.finish_adding(&entry, keep, progress)
}

/// Saves what only the sandbox has, and removes it. If that cannot be saved, it stays, and the error says why.
pub fn remove(ctx: &Context<'_>, sandbox: &Sandbox, keep: Keep) -> Result<(), RemoveError> {
    let name = &sandbox.name;
    let force = format!("sbx rm -f {name}");
    if has_held_changes(sandbox) {
        let hint = format!(
            "look with `sbx diff {name}`; `sbx apply {name}` keeps them, and `sbx undo {name} PATH` drops one; or `{force}`"
        );
        return Err(RemoveError::Unsaved(hinted(format!("{name} has held changes"), hint)));
    }
    let removed = match save_clone(ctx, sandbox, &force).map_err(RemoveError::Unsaved)? {
        Some(lock) => remove_locked(&ctx.store, sandbox, &lock, keep, ctx.progress),
        None => remove_unsaved(&ctx.store, sandbox, keep, ctx.progress),
    };
    removed.map_err(RemoveError::Failed)
}

/// Ends the processes in a clone, and saves its work. It gains none while the lock is held.
/// `None` if the sandbox has no clone. `force` is the command that goes on without saving.
pub(crate) fn save_clone(ctx: &Context<'_>, sandbox: &Sandbox, force: &str) -> Result<Option<RemovalLock>> {
    let name = &sandbox.name;
    if !sandbox.cloned_mark().exists() {
        return Ok(None);
    }
    let or_force = format!("or `{force}`, which leaves the work on its disk, in the trash");
    let failed = |error: anyhow::Error| {
        let Report { message, hint } = Report::from(&error);
        let hint = hint.unwrap_or("fix that".into());
        hinted(format!("cannot save the work in {name}: {message}"), format!("{hint}; {or_force}"))
    };
    let unsaved = |work: String| {
        let hint = format!(
            "`sbx merge {name}` in a checkout, or commit it and run `sbx fetch {name}` in a repository; {or_force}"
        );
        hinted(format!("{name} has work that is nowhere else ({work})"), hint)
    };
    let spec = sandbox.spec().map_err(failed)?;
    folder_ids::check_source(sandbox, &spec).map_err(failed)?;
    let Spec { clone, ephemeral, .. } = spec;
    let Some(cloning) = clone else { return Ok(None) };
    for part in cloning.parts() {
        Repository::open(&part.host).map_err(failed)?;
    }
    let was_stopped = sandbox.is_stopped();
    let save = || {
        driver::start(ctx, sandbox).map_err(failed)?;
        // A refusal that can be foreseen ends no process. A look that fails while they run proves nothing.
        if !was_stopped && !ephemeral {
            if let Ok(Some(folder)) = transfer::nested_work(sandbox, &cloning) {
                let cause = "is a repository of its own, with work that is nowhere else; sbx cp can copy it out";
                return Err(failed(anyhow!("{folder} {cause}")));
            }
            if cloning.address().is_some()
                && let Ok(Some(work)) = transfer::unfetched_work(sandbox, &cloning)
            {
                return Err(unsaved(work));
            }
        }
        let Some(lock) = removal_lock::exclusive(sandbox, || Ok(true)).map_err(failed)? else { return Ok(None) };
        end_programs(sandbox).map_err(failed)?;
        if cloning.address().is_none() {
            for saved in transfer::fetch_all_work(ctx, sandbox, &cloning).map_err(failed)? {
                ctx.progress.notice(&format!("saved as {saved}"));
            }
        } else if let Some(work) = transfer::unfetched_work(sandbox, &cloning).map_err(failed)? {
            return Err(unsaved(work));
        }
        Ok(Some(lock))
    };
    let saved = save();
    if saved.is_err() && was_stopped && client::attached(sandbox) == Some(0) {
        driver::stop(sandbox, StopMode::Graceful)?;
    }
    saved
}

/// Removes the ephemeral sandbox whose `owner` lock this process has.
/// If that would lose work, it is stopped and kept instead, and the reason is returned.
pub fn remove_or_keep(ctx: &Context<'_>, sandbox: &Sandbox, owner: &File) -> Result<Option<anyhow::Error>> {
    // It may have been removed, and another may have its name by now.
    if !is_at(owner, &sandbox.owner_path()) {
        return Ok(None);
    }
    match remove(ctx, sandbox, Keep::OldCopies) {
        Ok(()) => Ok(None),
        Err(RemoveError::Failed(error)) => Err(error),
        Err(RemoveError::Unsaved(reason)) => {
            sandbox.keep()?;
            driver::stop(sandbox, StopMode::Graceful)?;
            Ok(Some(reason))
        }
    }
}

/// Why a sandbox was not removed.
pub enum RemoveError {
    /// It has work that is nowhere else.
    Unsaved(anyhow::Error),
    Failed(anyhow::Error),
}

impl From<RemoveError> for anyhow::Error {
    fn from(refusal: RemoveError) -> Self {
        let (RemoveError::Unsaved(error) | RemoveError::Failed(error)) = refusal;
        error
    }
}
