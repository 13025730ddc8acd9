//! Fills the cache: the base image, which is finished in a guest that has no workspace and no secrets.

use super::backend::{debian_archive, with_backend};
use super::kit_layers::installed_kits;
use crate::context::Context;
use crate::machine::boot::{GuestFiles, VmConfig};
use crate::machine::boot_strategy::Origins;
use crate::machine::console::Console;
use crate::machine::guest_client::Guest;
use crate::machine::guest_env;
use crate::machine::warm_cache::Stage;
use anyhow::Context as _;
use anyhow::{Result, anyhow};
use sbx_base::error::{Hinted, causes};
use sbx_base::runtime::block_on;
use sbx_base::versioned_file::Format;
use sbx_image::{Base, Manifest};
use sbx_kit::KitRef;
use sbx_packages::Registries;
use sbx_protocol::{Exec, Root};
use sbx_vmm::{Engine, Resources};
use std::fs::File;
use std::path::Path;
use std::time::Duration;

pub(crate) const HOSTNAME: &str = "sbx";
/// Both are sparse: they take only what is written to them.
const DISK_SIZE: u64 = 20 << 30;
const LAYER_SIZE: u64 = 8 << 30;
pub(crate) const COLD: Origins = Origins { own: None, shelf: None, stage: Stage::Bare };
const PATIENCE: Duration = Duration::from_secs(3600);

pub(crate) fn as_root(script: &str, argument: &str) -> Exec {
    let command = ["sh", "-ec", script, "sh", argument].map(Into::into).into();
    Exec { command, user: Some("0".into()), env: guest_env::variables(), ..Exec::default() }
}

/// Boots, does `work`, and powers off so that the disk is whole.
pub(crate) async fn in_guest<T>(
    blueprint: VmConfig<'_>,
    origins: Origins,
    work: impl AsyncFnOnce(&Guest) -> Result<T>,
) -> Result<T> {
    let (console, changes) = (blueprint.console, blueprint.changes.clone());
    let mut machine = blueprint.start(origins).await?.machine;
    let result = tokio::time::timeout(PATIENCE, work(&machine.guest))
        .await
        .unwrap_or_else(|_| Err(anyhow!("it took over an hour")));
    let stopped = machine.processes.power_off(&machine.guest).await;
    let _ = std::fs::remove_dir_all(changes);
    // The guest sees a full host disk as a broken disk of its own, and may not even notice.
    if console.text().contains("I/O error") {
        return Err(rustix::io::Errno::NOSPC).context("the guest could not write to its disk; the likely cause");
    }
    match stopped {
        Ok(()) => result,
        Err(error) => Err(anyhow!("{}{}", causes(&result.err().unwrap_or(error)), console.ending().await)),
    }
}

pub(crate) fn blueprint<'a>(
    engine: &'a Engine,
    image: &'a Base,
    root: Root,
    writable: &'a Path,
    console: &'a Console,
) -> VmConfig<'a> {
    let size = Resources::this_one().default_guest();
    VmConfig {
        engine,
        size,
        image,
        root,
        writable,
        disk_work: None,
        most_written: 0,
        shares: &[],
        changes: writable.with_file_name("changes"),
        hostname: HOSTNAME,
        common: GuestFiles::default(),
        own: GuestFiles::default(),
        proxy: None,
        console,
    }
}

pub fn prepare_base(ctx: &Context<'_>) -> Result<Base> {
    fill_base(ctx, ctx.cache.base())
}

/// Builds the base anew from today's packages. Returns the agents that the old one had.
pub fn update_base(ctx: &Context<'_>) -> Result<Vec<Vec<KitRef>>> {
    let agents = installed_kits(ctx, &ctx.cache.base()).into_iter().map(|(name, _)| vec![KitRef::built_in(name)]);
    fill_base(ctx, ctx.cache.next_base()).map(|_| agents.collect())
}

fn fill_base(ctx: &Context<'_>, base: Base) -> Result<Base> {
    if !base.0.exists() {
        with_backend(ctx, ctx.default_backend(), |engine| {
            ctx.cache.fill(&base.0, ctx.progress, |scratch| build_base(ctx, engine, &Base(scratch.into())))
        })?;
    }
    Ok(base)
}

/// Fetches the back end too, which a first start would otherwise do.
pub fn prepare_backend(ctx: &Context<'_>) -> Result<()> {
    with_backend(ctx, ctx.default_backend(), |_| Ok(()))
}

fn build_base(ctx: &Context<'_>, engine: &Engine, base: &Base) -> Result<()> {
    let (archive, apt_security) = debian_archive(ctx)?;
    sbx_image::rootfs::unpack(&archive, base, ctx.progress)?;
    drop(archive);
    let _step = ctx.progress.step("Setting up the base image", None);
    File::create(base.blank())?.set_len(DISK_SIZE)?;
    File::create(base.layer())?.set_len(LAYER_SIZE)?;
    let set_up = async |guest: &Guest| {
        let defaults = guest.output(as_root(sbx_image::SETUP_SCRIPT, sbx_image::DEFAULTS_SCRIPT)).await?;
        Ok(serde_json::from_slice::<Registries>(&defaults)?)
    };
    let registries =
        block_on(in_guest(blueprint(engine, base, Root::NewBase, &base.layer(), &Console::default()), COLD, set_up));
    let registries = registries.context("cannot set up the base image").hint("run sbx again")?;
    let registries = Registries { apt_security, ..registries };
    Manifest { id: sbx_base::random::hex::<16>()?, registries, image: None }.save(&base.manifest_path())
}
