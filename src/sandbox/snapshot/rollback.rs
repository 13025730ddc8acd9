//! Saves a sandbox as it is, and takes it back there.

use super::fork::{copy_all_but_disk, copy_of, warn_about_copy};
use crate::context::Context;
use crate::driver::stop::StopMode;
use crate::file_ops::delete_or_warn;
use crate::file_ops::open_required;
use crate::file_ops::sync_parent;
use crate::model::name::Name;
use crate::model::sandbox::Sandbox;
use crate::model::{folder_ids, snapshot_store, staging_dir};
use crate::removal::trash::Keep;
use crate::{driver, removal};
use anyhow::Result;
use sbx_audit::{Event, Kind};
use sbx_base::error::hinted;
use sbx_host::sparse;
use std::fs;

pub fn save_snapshot(ctx: &Context<'_>, sandbox: &Sandbox, name: &Name) -> Result<()> {
    ctx.snapshots.check_free(name)?;
    let staging = copy_of(ctx, sandbox, name, true)?;
    let spec = sandbox.spec()?;
    snapshot_store::write_label(&staging.sandbox, &spec, &sandbox.name)?;
    ctx.snapshots.add(staging)?;
    ctx.store.note(&sandbox.name, Event::new(Kind::Lifecycle, "snapshot").with("snapshot", name));
    warn_about_copy(ctx, sandbox, &spec)
}

/// The sandbox's disk and processes go back. Its rules, its secrets and the record of its changes to the host stay as they are.
/// The disk that it had goes to the trash, and a clone's work is fetched first, unless that is `forced`.
pub fn roll_back(ctx: &Context<'_>, sandbox: &Sandbox, snapshot: &Sandbox, forced: bool) -> Result<()> {
    let name = &sandbox.name;
    let spec = sandbox.spec()?;
    if snapshot.spec()?.id != spec.id {
        return Err(hinted(
            format!("{} is a snapshot of another sandbox than {name}", snapshot.name),
            format!("sbx create --from {}", snapshot.name),
        ));
    }
    folder_ids::check_shares(sandbox, &spec)?;
    let staging = copy_of(ctx, snapshot, name, true)?;
    let copy = &staging.sandbox;
    let force = format!("sbx snapshot restore -f {name} {}", snapshot.name);
    let saved = if forced { None } else { removal::save_clone(ctx, sandbox, &force)? };
    let lock = match saved {
        Some(lock) => lock,
        None => removal::lock_for_removal(sandbox, StopMode::Graceful)?
            .ok_or_else(|| hinted(format!("{name} was removed"), "sbx trash ls"))?,
    };
    removal::release_disk(sandbox, &lock, StopMode::Graceful)?;
    // A command that makes a copy meanwhile waits for one of the two disks.
    let disks = [open_required(&sandbox.disk(), false)?, open_required(&copy.disk(), false)?];
    for disk in &disks {
        disk.lock()?;
    }
    if !sandbox.unused_mark().exists() {
        trash_disk(ctx, sandbox)?;
    }
    // In this order, a crash leaves no memory snapshot beside a disk that it does not match.
    sandbox.memory_snapshot().discard()?;
    delete_or_warn(&sandbox.folder.join("jobs"));
    for part in ["disk.ext4", "jobs", "memory"].into_iter().filter(|part| copy.folder.join(part).exists()) {
        fs::rename(copy.folder.join(part), sandbox.folder.join(part))?;
        sync_parent(&sandbox.disk())?;
    }
    drop((disks, lock));
    ctx.store.note(name, Event::new(Kind::Lifecycle, "restore").with("snapshot", &snapshot.name));
    if spec.clone.is_none() {
        ctx.progress.notice(&format!(
            "your folder was not rolled back; `sbx undo {name}` takes back the guest's changes there"
        ));
    }
    if sandbox.is_paused() { driver::start(ctx, sandbox) } else { Ok(()) }
}

/// Puts the disk in the trash, with all that it takes to run. It is hard-linked until the sandbox gets another.
fn trash_disk(ctx: &Context<'_>, sandbox: &Sandbox) -> Result<()> {
    let staging = staging_dir::create(&ctx.store, &sandbox.name)?;
    let old = &staging.sandbox;
    copy_all_but_disk(sandbox, old)?;
    if fs::hard_link(sandbox.disk(), old.disk()).is_err() {
        sparse::copy(&sandbox.disk(), &old.disk())?;
    }
    // As in a removed sandbox, this has a sweep take the secrets out if this command is killed.
    fs::write(old.removal_lock_path(), "")?;
    sbx_host::fs::sync_file_system(fs::File::open(&old.folder)?)?;
    let trash = removal::lock_trash(&ctx.store)?;
    let entry = trash.take_in(&sandbox.name, &old.folder)?;
    sync_parent(&entry.sandbox.folder)?;
    trash.finish_adding(&entry, Keep::Everything, ctx.progress)
}
