//! What a command knows of its user and their computer.

use crate::Store;
use crate::config::Config;
use crate::machine::boot::{NoBoot, STALLED};
use anyhow::Result;
use clap::ValueEnum;
use sbx_base::error::{Report, causes, hinted};
use sbx_base::home::Home;
use sbx_base::progress::Progress;
use sbx_image::Cache;
use sbx_packages::Registries;
use sbx_vmm::qemu::{Program, Qemu};
use sbx_vmm::{Choice, Engine, Kind};
use std::cell::Cell;

const RETRIES: usize = 3;

pub struct Environment<'a> {
    pub home: Home,
    pub config: Config,
    pub store: Store,
    pub cache: Cache,
    /// From `--backend` or `SBX_BACKEND`. It outranks what a sandbox or the config says.
    pub backend: Cell<Option<Choice>>,
    /// From `--cold`.
    pub is_cold: Cell<bool>,
    pub progress: &'a dyn Progress,
    has_warned: Cell<bool>,
}

impl<'a> Environment<'a> {
    pub fn load(progress: &'a dyn Progress) -> Result<Self> {
        Self::of(Home::locate()?, progress)
    }

    pub(crate) fn of(home: Home, progress: &'a dyn Progress) -> Result<Self> {
        let variable = std::env::var("SBX_BACKEND").ok().filter(|value| !value.trim().is_empty());
        let unknown =
            |value: &str| hinted(format!("SBX_BACKEND is `{value}`, which is no back end"), "auto, kvm, qemu or tcg");
        let backend =
            variable.map(|value| Choice::from_str(value.trim(), true).map_err(|_| unknown(&value))).transpose()?;
        let (config, store, cache) = (Config::load(&home)?, Store::new(&home), Cache::new(&home.cache));
        sbx_base::disk_reserve::configure(config.disk_reserve);
        Ok(Self {
            home,
            config,
            store,
            cache,
            backend: Cell::new(backend),
            is_cold: Cell::new(false),
            progress,
            has_warned: Cell::new(false),
        })
    }

    /// The back end for a guest that has no choice of its own yet.
    pub fn default_backend(&self) -> Choice {
        self.backend.get().or(self.config.backend).unwrap_or_default()
    }

    /// Where booted guests are kept, unless this start is to be cold.
    pub(crate) fn shelf(&self) -> Option<std::path::PathBuf> {
        (!self.is_cold.get() && !self.config.cold).then(|| self.writable_cache())
    }

    fn writable_cache(&self) -> std::path::PathBuf {
        let is_writable = rustix::fs::access(&self.home.cache, rustix::fs::Access::WRITE_OK).is_ok();
        if is_writable { self.home.cache.clone() } else { self.home.state.join("cache") }
    }

    pub(crate) fn package_cache(&self) -> sbx_packages::Cache {
        sbx_packages::Cache::new(&self.writable_cache(), self.config.package_cache)
    }

    /// `image` is asked for what neither the config nor the host's clients say.
    pub fn registries(&self, image: &sbx_image::Base) -> Result<Registries> {
        let mut defaults = image.manifest().map(|manifest| manifest.registries).unwrap_or_default();
        defaults.apt_security.take_if(|_| self.config.registries.apt.is_some());
        Ok(self.config.registries.clone().or_from_host()?.or_defaults(&defaults))
    }

    /// Also returns the security archive, if nobody named one. A mirror in `config.toml` is not mixed with a public one.
    pub(crate) fn archive(&self) -> Result<(sbx_image::Archive, Option<url::Url>)> {
        let registries = self.config.registries.clone().or_from_host()?;
        let mut archive =
            sbx_image::Archive::open(&registries, &sbx_net::ca_certs::load()?, &self.cache.downloads(), self.progress)?;
        if registries.apt_security.is_some() || self.config.registries.apt.is_some() {
            return Ok((archive, None));
        }
        let security = archive.add_usual_security(self.progress).map_err(|error| {
            let problem = format!("cannot get Debian's security updates: {}", causes(&error));
            hinted(problem, "check the network, or name a mirror as `apt_security` under [registries] in config.toml")
        })?;
        Ok((archive, Some(security)))
    }

    /// Runs `boot` on the best back end that `choice` allows.
    pub(crate) fn on_engine<T>(&self, choice: Choice, mut boot: impl FnMut(&Engine) -> Result<T>) -> Result<T> {
        let plan = choice.plan(sbx_vmm::check_kvm)?;
        let kind = plan.kinds[0];
        if kind == Kind::Tcg && !self.has_warned.replace(true) {
            let fix = match plan.why_no_kvm.as_ref().map(Report::from) {
                Some(Report { message, hint }) => format!("{message}; {}", hint.unwrap_or_default()),
                None => "`--backend auto` uses KVM where there is any".into(),
            };
            self.progress.notice(&format!("using software emulation, which is slower and a weaker boundary ({fix})"));
        }
        let engine = self.engine(kind)?;
        let mut booted = boot(&engine);
        // On a busy host, emulation now and then trips over itself while the guest maps its devices, or loses a processor's timer.
        let is_slip = |error: &anyhow::Error| {
            error.is::<NoBoot>()
                && (causes(error).contains(STALLED) || (kind == Kind::Tcg && causes(error).contains("Assertion")))
        };
        for _ in 0..RETRIES {
            if booted.as_ref().is_err_and(is_slip) {
                self.progress.notice("the VM crashed or stalled while the guest booted; trying again");
                booted = boot(&engine);
            }
        }
        match (booted, plan.kinds.get(1)) {
            (Err(error), Some(&next)) if error.is::<NoBoot>() => {
                self.progress
                    .notice(&format!("sbx's own monitor failed, so QEMU with KVM is used instead: {}", causes(&error)));
                let result = boot(&self.engine(next)?)?;
                self.progress.notice(
                    "to skip the failing try, put `backend = \"qemu\"` in config.toml, or pass `--backend qemu`",
                );
                Ok(result)
            }
            (result, _) => result,
        }
    }

    fn engine(&self, kind: Kind) -> Result<Engine> {
        if kind == Kind::Kvm {
            return Ok(Engine::Kvm);
        }
        let fetch = || {
            let folder = self.cache.qemu();
            self.cache.fill(&folder, self.progress, |scratch| {
                sbx_image::qemu::unpack(&self.archive()?.0, scratch, self.progress)
            })?;
            anyhow::Ok(Program::Fetched(folder))
        };
        Ok(Engine::Qemu(Qemu { program: Program::installed().map_or_else(fetch, Ok)?, kvm: kind == Kind::Qemu }))
    }
}
