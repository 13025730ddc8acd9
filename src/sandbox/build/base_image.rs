//! Fills the cache: the base image, which is finished in a guest that has no workspace and no secrets.

use super::backend::{with_backend, with_unchecked_backend};
use super::builder_guest::{COLD, as_root, in_guest, vm_config};
use super::debian_archive::{DebianArchive, Opened};
use super::host_check::{self, Check};
use super::warm_kernel;
use crate::context::Context;
use crate::machine::console::Console;
use crate::machine::guest_client::Guest;
use anyhow::{Context as _, Result};
use sbx_base::error::Hinted;
use sbx_base::runtime::block_on;
use sbx_base::versioned_file::Format;
use sbx_image::{Base, Manifest};
use sbx_packages::Registries;
use sbx_protocol::Root;
use sbx_vmm::Engine;
use serde::Deserialize;
use std::collections::BTreeMap;
use std::fs::File;

/// Of a layer too, so that one saved kernel fits a sandbox and a layer's guest. A disk takes only what is written to it.
const DISK_SIZE: u64 = 20 << 30;

/// What `DEFAULTS_SCRIPT` prints.
#[derive(Deserialize)]
struct Defaults {
    registries: Registries,
    versions: BTreeMap<String, String>,
}

pub fn prepare_base(ctx: &Context<'_>) -> Result<Base> {
    fill_base(ctx, ctx.cache.base())
}

pub(super) fn fill_base(ctx: &Context<'_>, base: Base) -> Result<Base> {
    if !base.0.exists() {
        let debian = DebianArchive::default();
        with_unchecked_backend(ctx, ctx.default_backend(), Some(&debian), |engine| {
            ctx.cache.fill(&base.0, ctx.progress, |scratch| build_base(ctx, engine, &debian, &Base(scratch.into())))
        })?;
    }
    Ok(base)
}

/// Fetches QEMU if the backend needs it, and checks the host, which a first start would otherwise do.
pub fn prepare_backend(ctx: &Context<'_>) -> Result<()> {
    let base = ctx.cache.base();
    if !base.0.exists() {
        return with_unchecked_backend(ctx, ctx.default_backend(), None, |_| Ok(()));
    }
    with_backend(ctx, ctx.default_backend(), &base, |_, verdict| {
        verdict.require(&[Check::FileOperations, Check::Containment], "the file server cannot be trusted")
    })
}

fn build_base(ctx: &Context<'_>, engine: &Engine, debian: &DebianArchive, base: &Base) -> Result<()> {
    let Opened { archive, security } = debian.get(ctx)?;
    sbx_image::rootfs::unpack(archive, base, ctx.progress)?;
    File::create(base.blank())?.set_len(DISK_SIZE)?;
    File::create(base.layer())?.set_len(DISK_SIZE)?;
    let id = sbx_base::random::hex::<16>()?;
    let (registries, versions, env) = Default::default();
    let manifest = Manifest { id, arch: ctx.arch(), registries, image: None, versions, env };
    manifest.save(&base.manifest_path())?;
    let can_restore = host_check::require(ctx, engine, base)?.passed(&[Check::Restore]).is_ok();
    let _step = ctx.progress.step("Setting up the base image", None);
    let defaults = warm_kernel::save_during(ctx.warm_cache().filter(|_| can_restore), engine, base, || {
        let (layer, console) = (base.layer(), Console::default());
        let vm_config = vm_config(engine, base, Root::NewBase, &layer, &console);
        block_on(in_guest(vm_config, COLD, async |guest| set_up(guest, base).await))
    });
    let Defaults { registries, versions } = defaults.context("cannot set up the base image").hint("run sbx again")?;
    ctx.cache.discard_downloads();
    let registries = Registries { apt_security: security.clone(), ..registries };
    Manifest { registries, versions, ..manifest }.save(&base.manifest_path())
}

async fn set_up(guest: &Guest, base: &Base) -> Result<Defaults> {
    // The root goes to the host's disk while the guest computes. Any sooner, it would delay the boot's own flushes.
    let root = File::open(base.root())?;
    let flushing = tokio::task::spawn_blocking(move || root.sync_data());
    let defaults = guest.output(as_root(sbx_image::SETUP_SCRIPT, sbx_image::DEFAULTS_SCRIPT)).await?;
    flushing.await?.context("cannot write its root file system")?;
    Ok(serde_json::from_slice(&defaults)?)
}
