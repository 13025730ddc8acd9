//! Saves a booted kernel in the warm cache while the first layers are installed, so that the first start need not.

use super::backend::engine;
use super::builder_guest::vm_config;
use super::debian_archive::DebianArchive;
use crate::context::Context;
use crate::machine::boot::VmConfig;
use crate::machine::console::Console;
use crate::machine::warm_cache::WarmStage;
use anyhow::Result;
use sbx_base::error::causes;
use sbx_image::Base;
use sbx_protocol::Root;
use sbx_vmm::{Engine, Resources};
use std::path::Path;

/// Runs `install` meanwhile. The kernel fits any layer on `base`, in a sandbox of the user's default size.
pub(super) fn save_during<T>(ctx: &Context<'_>, base: &Base, install: impl FnOnce() -> Result<T>) -> Result<T> {
    let Some(warm_cache) = ctx.warm_cache() else { return install() };
    let kind = ctx.default_backend().plan(sbx_vmm::check_kvm)?.kinds[0];
    let engine = engine(ctx, kind, &DebianArchive::default())?;
    let host = Resources::of_host();
    let default = host.default_guest();
    let size = Resources {
        cpus: ctx.config.cpus.unwrap_or(default.cpus),
        memory: ctx.config.memory.unwrap_or(default.memory),
    };
    std::thread::scope(|scope| {
        scope.spawn(|| {
            // A start that finds no saved kernel boots one, and reports what goes wrong.
            if let Err(error) = host.check_guest(size).and_then(|()| save(&engine, size, base, &warm_cache)) {
                tracing::info!("cannot save a booted kernel ahead of the first start: {}", causes(&error));
            }
        });
        install()
    })
}

fn save(engine: &Engine, size: Resources, base: &Base, warm_cache: &Path) -> Result<()> {
    // Only its size counts: a guest at this stage is given empty disks.
    let disk = base.blank();
    let console = Console::default();
    let vm_config = VmConfig { size, ..vm_config(engine, base, Root::Sandbox, &disk, &console) };
    // An install blocks the process's own runtime now and then.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(vm_config.warm_snapshot(WarmStage::KernelOnly, warm_cache)).map(drop)
}
