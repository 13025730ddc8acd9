//! Fills the cache: the base image, which is finished in a guest that has no workspace and no secrets.

use super::backend::{with_backend, with_backend_from};
use super::builder_guest::{COLD, as_root, in_guest, vm_config};
use super::debian_archive::{DebianArchive, Opened};
use crate::context::Context;
use crate::machine::console::Console;
use crate::machine::guest_client::Guest;
use anyhow::{Context as _, Result, anyhow};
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

/// Both are sparse: they take only what is written to them.
const DISK_SIZE: u64 = 20 << 30;
const LAYER_SIZE: u64 = 8 << 30;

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
        with_backend_from(ctx, ctx.default_backend(), &debian, |engine| {
            ctx.cache.fill(&base.0, ctx.progress, |scratch| build_base(ctx, engine, &debian, &Base(scratch.into())))
        })?;
    }
    Ok(base)
}

/// Fetches QEMU if the backend needs it, which a first start would otherwise do.
pub fn prepare_backend(ctx: &Context<'_>) -> Result<()> {
    with_backend(ctx, ctx.default_backend(), |_| Ok(()))
}

fn build_base(ctx: &Context<'_>, engine: &Engine, debian: &DebianArchive, base: &Base) -> Result<()> {
    let Opened { archive, security } = debian.get(ctx)?;
    sbx_image::rootfs::unpack(archive, base, ctx.progress)?;
    // The root goes to the disk while the guest works, rather than afterwards.
    let root = File::open(base.root())?;
    let flushing = std::thread::spawn(move || root.sync_data());
    let _step = ctx.progress.step("Setting up the base image", None);
    File::create(base.blank())?.set_len(DISK_SIZE)?;
    File::create(base.layer())?.set_len(LAYER_SIZE)?;
    let set_up = async |guest: &Guest| {
        let defaults = guest.output(as_root(sbx_image::SETUP_SCRIPT, sbx_image::DEFAULTS_SCRIPT)).await?;
        Ok(serde_json::from_slice::<Defaults>(&defaults)?)
    };
    let defaults =
        block_on(in_guest(vm_config(engine, base, Root::NewBase, &base.layer(), &Console::default()), COLD, set_up));
    let Defaults { registries, versions } = defaults.context("cannot set up the base image").hint("run sbx again")?;
    flushing.join().map_err(|_| anyhow!("flushing crashed"))?.context("cannot write the base image")?;
    ctx.cache.discard_downloads();
    let registries = Registries { apt_security: security.clone(), ..registries };
    Manifest { id: sbx_base::random::hex::<16>()?, registries, image: None, versions, env: Default::default() }
        .save(&base.manifest_path())
}
