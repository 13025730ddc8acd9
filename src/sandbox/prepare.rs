//! Fills the cache: the base image, which is finished in a guest that has no workspace and no secrets.

use super::booted::Stage;
use super::console::Console;
use super::guest::Guest;
use super::machine::{Blueprint, Furnishing};
use super::provision;
use super::restore::Origins;
use super::{Environment, block_on};
use crate::error::{Hinted, causes};
use crate::image::{self, Base, Manifest};
use crate::kit::Chosen;
use crate::protocol::{Exec, Root};
use crate::registry::Registries;
use crate::stored::Format;
use crate::vm::{Engine, HostMachine};
use anyhow::{Context, Result, anyhow};
use std::fs::File;
use std::path::Path;
use std::time::Duration;

pub(super) const HOSTNAME: &str = "sbx";
/// Both are sparse: they take only what is written to them.
const DISK_SIZE: u64 = 20 << 30;
const LAYER_SIZE: u64 = 8 << 30;
pub(super) const COLD: Origins = Origins { own: None, shelf: None, stage: Stage::Bare };
const PATIENCE: Duration = Duration::from_secs(3600);

pub(super) fn as_root(script: &str, argument: &str) -> Exec {
    let command = ["sh", "-ec", script, "sh", argument].map(Into::into).into();
    Exec { command, user: Some("0".into()), env: provision::variables(), ..Exec::default() }
}

/// Boots, does `work`, and powers off so that the disk is whole.
pub(super) async fn in_guest<T>(
    blueprint: Blueprint<'_>,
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
        return Err(anyhow!("the guest could not write to its disk: No space left on device, most likely"));
    }
    match stopped {
        Ok(()) => result,
        Err(error) => Err(anyhow!("{}{}", causes(&result.err().unwrap_or(error)), console.ending().await)),
    }
}

pub(super) fn blueprint<'a>(
    engine: &'a Engine,
    image: &'a Base,
    root: Root,
    writable: &'a Path,
    console: &'a Console,
) -> Blueprint<'a> {
    let size = HostMachine::this_one().default_guest();
    Blueprint {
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
        common: Furnishing::default(),
        own: Furnishing::default(),
        proxy: None,
        console,
    }
}

impl Environment<'_> {
    pub fn prepare_base(&self) -> Result<Base> {
        self.fill_base(self.cache.base())
    }

    /// Builds the base anew from today's packages. Returns the agents that the old one had.
    pub fn update_base(&self) -> Result<Vec<Vec<Chosen>>> {
        let agents = self.installed(&self.cache.base()).into_iter().map(|(name, _)| vec![Chosen::built_in(name)]);
        self.fill_base(self.cache.next_base()).map(|_| agents.collect())
    }

    fn fill_base(&self, base: Base) -> Result<Base> {
        if !base.0.exists() {
            self.on_engine(self.default_backend(), |engine| {
                self.cache.fill(&base.0, self.progress, |scratch| self.build_base(engine, &Base(scratch.into())))
            })?;
        }
        Ok(base)
    }

    /// Fetches the back end too, which a first start would otherwise do.
    pub fn prepare_backend(&self) -> Result<()> {
        self.on_engine(self.default_backend(), |_| Ok(()))
    }

    fn build_base(&self, engine: &Engine, base: &Base) -> Result<()> {
        let (archive, apt_security) = self.archive()?;
        image::rootfs::unpack(&archive, base, self.progress)?;
        drop(archive);
        let _step = self.progress.step("Setting up the base image", None);
        File::create(base.blank())?.set_len(DISK_SIZE)?;
        File::create(base.layer())?.set_len(LAYER_SIZE)?;
        let set_up = async |guest: &Guest| {
            let defaults = guest.output(as_root(image::SETUP_SCRIPT, image::DEFAULTS_SCRIPT)).await?;
            Ok(serde_json::from_slice::<Registries>(&defaults)?)
        };
        let registries = block_on(in_guest(
            blueprint(engine, base, Root::NewBase, &base.layer(), &Console::default()),
            COLD,
            set_up,
        ));
        let registries = registries.context("cannot set up the base image").hint("run sbx again")?;
        let registries = Registries { apt_security, ..registries };
        Manifest { id: crate::random::hex::<16>()?, registries, image: None }.save(&base.manifest_path())
    }
}
