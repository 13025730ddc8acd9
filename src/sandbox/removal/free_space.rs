//! Frees space on the host's disk for a sandbox and its copies. The disks in the trash go before anything is refused.

use super::trash::drop_trashed_disks;
use crate::client;
use crate::context::Context;
use crate::file_ops::open_required;
use crate::model::sandbox::Sandbox;
use crate::model::spec::Spec;
use crate::model::store::Store;
use crate::model::usage;
use anyhow::{Context as _, Result};
use sbx_base::disk_reserve::{self, Space};
use sbx_base::progress::Progress;
use sbx_host::sparse;
use std::fs::File;
use std::path::Path;

/// With less than this above the reserve, nothing useful can be written.
const LEAST_HEADROOM: u64 = 4 << 20;

/// What could be written beside the sandboxes if the trash gave up its disks.
pub(crate) fn obtainable_space(store: &Store) -> Result<u64> {
    let mut space = Space::of(File::open(&store.folder)?);
    // One that cannot be opened has just gone.
    for disk in store.trashed()?.iter().filter_map(|entry| File::open(entry.sandbox.disk()).ok()) {
        space.free = space.free.saturating_add(sparse::allocated(&disk)?);
    }
    Ok(space.headroom())
}

/// Fails unless `bytes` more fit above the reserve. Trashed disks are dropped only if that will be enough.
pub(crate) fn ensure_free_space(store: &Store, bytes: u64, progress: &dyn Progress) -> Result<()> {
    let folder = File::open(&store.folder)?;
    if !disk_reserve::fits(&folder, bytes) && bytes <= obtainable_space(store)? {
        drop_trashed_disks(store, progress, || disk_reserve::fits(&folder, bytes))?;
    }
    disk_reserve::check(&folder, bytes)
}

/// `disk` is what the new sandbox's is a copy of, unless it starts blank.
pub(crate) fn ensure_space_for_new(ctx: &Context<'_>, disk: Option<&Path>) -> Result<()> {
    sbx_base::home::create_private(&ctx.store.folder)?;
    let copied = disk.map_or(Ok(0), |disk| cost_of_copy(disk, &ctx.store.folder))?;
    ensure_free_space(&ctx.store, LEAST_HEADROOM + copied, ctx.progress).context("cannot make a sandbox")
}

fn cost_of_copy(disk: &Path, folder: &Path) -> Result<u64> {
    if sparse::can_reflink(folder) {
        return Ok(0);
    }
    Ok(sparse::allocated(&open_required(disk, false)?)?)
}

/// About what a copy of the sandbox takes.
pub(crate) fn size_of_copy(sandbox: &Sandbox, with_memory: bool) -> Result<u64> {
    let disk = cost_of_copy(&sandbox.disk(), &sandbox.folder)?;
    let memory = if !with_memory {
        0
    } else if sandbox.is_running() {
        client::measure(sandbox);
        // Where the RAM is no file, it is the VM process's own.
        let of_process = sandbox.run().and_then(|run| sbx_host::process::memory_used(run.pids.vm?));
        usage::load(sandbox)?.ram.max(of_process.unwrap_or(0))
    } else {
        // A stopped sandbox has none.
        File::open(sandbox.memory_snapshot().0.join("ram")).and_then(|ram| sparse::allocated(&ram)).unwrap_or(0)
    };
    Ok(disk + memory)
}

/// Whether the file server refuses writes to one of its shares for want of space.
pub fn has_full_share(spec: &Spec) -> bool {
    let shares = spec.direct_shares();
    let roots = shares.iter().filter(|share| !share.read_only).filter_map(|share| share.open().ok());
    roots.into_iter().any(|root| !disk_reserve::fits(root, LEAST_HEADROOM))
}
