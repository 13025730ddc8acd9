//! What a command knows of its user and their host. The operations that need it are functions in the other modules.

use crate::config::Config;
use crate::model::sandbox::Sandbox;
use crate::model::snapshot_store::SnapshotStore;
use crate::model::store::Store;
use anyhow::{Context as _, Result};
use clap::ValueEnum;
use sbx_base::arch::Arch;
use sbx_base::env::Env;
use sbx_base::error::hinted;
use sbx_base::home::Home;
use sbx_base::progress::Progress;
use sbx_image::{Base, Cache};
use sbx_kit::Pins;
use sbx_packages::Registries;
use sbx_vmm::BackendChoice;
use std::path::PathBuf;
use std::sync::{Arc, Once};

#[derive(Clone)]
pub struct Context<'a> {
    pub env: &'a Env,
    pub progress: &'a dyn Progress,
    pub home: Home,
    pub config: Arc<Config>,
    pub store: Store,
    pub snapshots: SnapshotStore,
    pub templates: SnapshotStore,
    pub cache: Cache,
    /// From `--backend` or `SBX_BACKEND`. It outranks what a sandbox or the config says.
    pub backend: Option<BackendChoice>,
    /// From `--arch`. `SBX_ARCH` is only a default, which a sandbox that exists does not follow.
    pub asked_arch: Option<Arch>,
    /// From `--cold`.
    pub is_cold: bool,
    pub(crate) emulation_warning: Arc<Once>,
    pub(crate) macos_warning: Arc<Once>,
}

fn backend_variable(env: &Env) -> Result<Option<BackendChoice>> {
    let Some(value) = env.var("SBX_BACKEND").filter(|value| !value.trim().is_empty()) else { return Ok(None) };
    match BackendChoice::from_str(value.trim(), true) {
        Ok(choice) => Ok(Some(choice)),
        Err(_) => Err(hinted(format!("SBX_BACKEND is `{value}`, which is not a backend"), "auto, kvm, qemu or tcg")),
    }
}

impl<'a> Context<'a> {
    pub fn load(env: &'a Env, progress: &'a dyn Progress) -> Result<Self> {
        Self::at(Home::locate(env)?, env, progress)
    }

    pub(crate) fn at(home: Home, env: &'a Env, progress: &'a dyn Progress) -> Result<Self> {
        let backend = backend_variable(env)?;
        let arch = env.var("SBX_ARCH").filter(|value| !value.trim().is_empty()).map(|value| value.parse());
        let arch = arch.transpose().context("cannot use SBX_ARCH")?;
        let config = Config::load(&home)?;
        sbx_base::disk_reserve::configure(config.disk_reserve);
        Ok(Self {
            env,
            progress,
            config: config.into(),
            store: Store::new(&home),
            snapshots: SnapshotStore::snapshots(&home),
            templates: SnapshotStore::templates(&home),
            cache: Cache::new(&home.cache, arch.unwrap_or(Arch::HOST)),
            asked_arch: None,
            backend,
            is_cold: false,
            emulation_warning: Arc::new(Once::new()),
            macos_warning: Arc::new(Once::new()),
            home,
        })
    }

    /// Applies `--backend` and `--cold`.
    pub fn with_boot_flags(self, backend: Option<BackendChoice>, is_cold: bool) -> Self {
        Self { backend: backend.or(self.backend), is_cold, ..self }
    }

    /// Applies `--arch`, or follows a sandbox that exists.
    pub fn with_arch(&self, arch: Option<Arch>) -> Self {
        let cache = Cache::new(&self.home.cache, arch.unwrap_or(self.arch()));
        Self { asked_arch: arch.or(self.asked_arch), cache, ..self.clone() }
    }

    /// That of the images that this command builds.
    pub fn arch(&self) -> Arch {
        self.cache.arch
    }

    /// The backend for a guest that has no choice of its own yet.
    pub fn default_backend(&self) -> BackendChoice {
        self.backend.or(self.config.backend).unwrap_or_default()
    }

    /// The warm cache's folder, unless this start is to be cold.
    pub(crate) fn warm_cache(&self) -> Option<PathBuf> {
        if self.is_cold || self.config.cold { None } else { Some(self.writable_cache()) }
    }

    pub(crate) fn writable_cache(&self) -> PathBuf {
        let is_writable = rustix::fs::access(&self.home.cache, rustix::fs::Access::WRITE_OK).is_ok();
        if is_writable { self.home.cache.clone() } else { self.home.state.join("cache") }
    }

    pub(crate) fn package_cache(&self) -> sbx_packages::Cache {
        sbx_packages::Cache::new(&self.writable_cache(), self.config.package_cache)
    }

    pub fn pins(&self) -> Pins {
        Pins::new(&self.home, self.arch())
    }

    /// `image` supplies what neither the config nor the host's clients say.
    pub fn registries(&self, image: &Base) -> Result<Registries> {
        let mut defaults = image.manifest().map(|manifest| manifest.registries).unwrap_or_default();
        if self.config.registries.apt.is_some() {
            defaults.apt_security = None;
        }
        Ok(self.config.registries.clone().or_from_host(self.env)?.or_defaults(&defaults))
    }

    /// The registries that the sandbox is using, or would use if it started now.
    pub fn registries_of(&self, sandbox: &Sandbox) -> Result<Registries> {
        match sandbox.run() {
            Some(run) => Ok(run.registries),
            None => self.registries(&sandbox.image()),
        }
    }
}
