//! A booted kernel in the warm cache, saved while a new base is set up. Layers' guests and the first sandbox start from it.

use super::builder_guest::{COLD, vm_config};
use crate::context::Context;
use crate::machine::boot::VmConfig;
use crate::machine::boot_strategy::BootSources;
use crate::machine::console::Console;
use crate::machine::memory_snapshot::MemorySnapshot;
use crate::machine::warm_cache::WarmStage;
use anyhow::Result;
use sbx_base::error::causes;
use sbx_image::Base;
use sbx_protocol::Root;
use sbx_vmm::Engine;
use std::path::{Path, PathBuf};

/// Runs `set_up` meanwhile. `base` has its kernel, its id and disks of their final sizes.
pub(super) fn save_during<T>(
    warm_cache: Option<PathBuf>,
    engine: &Engine,
    base: &Base,
    set_up: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let Some(warm_cache) = warm_cache else { return set_up() };
    std::thread::scope(|scope| {
        let saving = scope.spawn(|| save(engine, base, &warm_cache));
        let outcome = set_up();
        match saving.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)) {
            Ok(snapshot) if outcome.is_err() => snapshot.discard_or_warn(),
            Ok(_) => {}
            // A guest that finds none boots, and reports what goes wrong.
            Err(error) => tracing::info!("cannot save a booted kernel ahead of its use: {}", causes(&error)),
        }
        outcome
    })
}

fn save(engine: &Engine, base: &Base, warm_cache: &Path) -> Result<MemorySnapshot> {
    // Only its size counts: a guest at this stage is given empty disks.
    let disk = base.blank();
    let console = Console::default();
    let vm_config = vm_config(engine, base, Root::Sandbox, &disk, &console);
    // Saving blocks its runtime, and the process's own is serving the other guest.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    Ok(runtime.block_on(vm_config.warm_snapshot(WarmStage::KernelOnly, warm_cache))?.0)
}

/// Warm only if the cache has a kernel that fits, since saving one takes longer than a cold boot.
pub(super) fn sources(ctx: &Context<'_>, vm_config: &VmConfig<'_>) -> BootSources {
    let has_kernel = |warm_cache: &Path| {
        let entry = vm_config.warm_cache_entry(WarmStage::KernelOnly, warm_cache);
        entry.is_ok_and(|(snapshot, compat_key)| snapshot.check_compatible(&compat_key).is_ok())
    };
    BootSources { warm_cache: ctx.warm_cache().filter(|folder| has_kernel(folder)), ..COLD }
}
