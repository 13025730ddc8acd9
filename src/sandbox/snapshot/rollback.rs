//! Saves a sandbox as it is, and takes it back there.

use super::fork::{copy_of, warn_about_copy};
use super::old_guest::OldGuest;
use crate::context::Context;
use crate::driver::stop::StopMode;
use crate::file_ops::delete_or_warn;
use crate::model::name::Name;
use crate::model::sandbox::Sandbox;
use crate::model::{folder_ids, next_guest, snapshot_store};
use crate::{driver, removal};
use anyhow::Result;
use sbx_audit::{Event, Kind};
use sbx_base::error::hinted;
use sbx_base::versioned_file::Format;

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
    let force = format!("sbx snapshot restore -f {name} {}", snapshot.name);
    let saved = if forced { None } else { removal::save_clone(ctx, sandbox, &force)? };
    let lock = match saved {
        Some(lock) => lock,
        None => removal::lock_for_removal(sandbox, StopMode::Graceful)?
            .ok_or_else(|| hinted(format!("{name} was removed"), "sbx trash ls"))?,
    };
    removal::release_disk(sandbox, &lock, StopMode::Graceful)?;
    OldGuest::of(ctx, sandbox, &lock)?.move_to_trash(ctx)?;
    let specs = ctx.store.lock()?;
    // It may have been recreated since, and the disk fits only the image that it was saved with.
    sandbox.spec()?.with_guest_of(snapshot.spec()?).save(&staging.sandbox.spec_path())?;
    delete_or_warn(&sandbox.folder.join("jobs"));
    next_guest::commit(sandbox, staging)?;
    drop((specs, lock));
    ctx.store.note(name, Event::new(Kind::Lifecycle, "restore").with("snapshot", &snapshot.name));
    if spec.clone.is_none() {
        ctx.progress.notice(&format!(
            "your folder was not rolled back; `sbx undo {name}` takes back the guest's changes there"
        ));
    }
    if sandbox.is_paused() { driver::start(ctx, sandbox) } else { Ok(()) }
}
