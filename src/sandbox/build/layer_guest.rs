//! Fills one layer, in a guest that has no workspace and no secrets but for a registry's login.

use super::backend::with_backend;
use super::build_proxy::{BuildAccess, BuildProxy};
use super::builder_guest::{as_root, in_guest, vm_config};
use super::warm_kernel;
use crate::context::Context;
use crate::machine::console::Console;
use crate::machine::guest_client::Guest;
use crate::machine::guest_env;
use crate::model::env_vars::Variables;
use crate::provision::guest_defaults::GuestDefaults;
use anyhow::{Context as _, Result};
use sbx_base::error::Hinted;
use sbx_base::runtime::block_on;
use sbx_base::versioned_file::Format;
use sbx_host::sparse;
use sbx_image::{Base, Downloader, Manifest, Origin};
use sbx_kit::{ToolRecipe, npm};
use sbx_net::HostNetwork;
use sbx_packages::Registries;
use sbx_protocol::{Exec, Root};
use sbx_secrets::{Broker, Grant, Secret};
use sbx_vmm::Engine;
use std::collections::BTreeMap;
use std::path::Path;
use url::Url;

/// Unpacks its input in the folder `$1`.
pub(super) const UNPACK: &str = r#"mkdir -p "$1"; cd "$1"; tar -xof -"#;
/// Where an install of sbx's own leaves the registry URLs that its clients use.
const DEFAULTS: &str = "cat /run/sbx-registries.json 2>/dev/null || echo {}";

/// What an install adds to the manifest.
#[derive(Default)]
pub(super) struct Installed {
    pub registries: Registries,
    pub versions: BTreeMap<String, String>,
    pub env: Variables,
    /// The layer is an image of its own, with this id.
    pub image: Option<(String, Origin)>,
}

/// The host's side of an install on one layer.
pub(super) struct LayerBuilder<'a, 'ctx> {
    ctx: &'a Context<'ctx>,
    pub beneath: &'a Base,
    defaults: GuestDefaults,
    network: HostNetwork,
    /// `Authorization`, by the URL that it is for.
    logins: Vec<(Url, String)>,
    /// For each command in the guest.
    pub env: Variables,
}

impl<'a, 'ctx> LayerBuilder<'a, 'ctx> {
    pub fn new(ctx: &'a Context<'ctx>, beneath: &'a Base) -> Result<Self> {
        let defaults = GuestDefaults::gather(ctx.env, ctx.registries(beneath)?, beneath)?;
        let Manifest { image, env: of_layers, .. } = beneath.manifest()?;
        let mut env = image.map(|image| image.env).unwrap_or_default();
        if let Some((path, longer)) = env.get_mut("PATH").zip(of_layers.get("PATH")) {
            path.clone_from(longer);
        }
        env.extend(guest_env::variables());
        Ok(Self {
            network: HostNetwork::with_roots(defaults.roots(), ctx.env)?,
            logins: ctx.config.registries.logins(ctx.env, &defaults.registries),
            ctx,
            beneath,
            defaults,
            env,
        })
    }

    pub fn registries(&self) -> &Registries {
        &self.defaults.registries
    }

    pub fn npm(&self) -> npm::Registry<'_> {
        let downloader = Downloader::new(&self.network);
        let (arch, progress) = (self.ctx.arch(), self.ctx.progress);
        npm::Registry { downloader, registries: self.registries(), logins: &self.logins, arch, progress }
    }

    /// Downloads on the host, with the user's login if the URL is in a registry that has one.
    pub fn downloader(&self) -> impl Fn(&Url, u64) -> Result<Vec<u8>> {
        let downloader = Downloader::new(&self.network);
        move |url, limit| {
            let login = self.logins.iter().find(|(registry, _)| url.as_str().starts_with(registry.as_str()));
            downloader.with_headers(url, &Vec::from_iter(login.map(|(_, login)| ("authorization", &**login))), limit)
        }
    }

    /// Makes `folder` a copy of the layer beneath, with what `install` does to it.
    pub fn fill(
        &self,
        folder: &Base,
        label: &str,
        access: &BuildAccess,
        install: impl AsyncFn(&Guest) -> Result<Installed>,
    ) -> Result<()> {
        let ctx = self.ctx;
        with_backend(ctx, ctx.default_backend(), self.beneath, |engine, _| {
            ctx.cache.fill(&folder.0, ctx.progress, |scratch| {
                let _step = ctx.progress.step(&format!("Installing {label}"), None);
                self.build(engine, access, scratch, &install).hint("check the network, and run sbx again")
            })
        })
    }

    fn build(
        &self,
        engine: &Engine,
        access: &BuildAccess,
        scratch: &Path,
        install: &impl AsyncFn(&Guest) -> Result<Installed>,
    ) -> Result<()> {
        let disk = scratch.join("new.ext4");
        sparse::copy(&self.beneath.layer(), &disk)?;
        let console = Console::default();
        let mut vm_config = vm_config(engine, self.beneath, Root::NewLayer, &disk, &console);
        let grants = self.logins.iter().filter_map(|(url, login)| Grant::login(url, Secret::new(login).ok()?));
        let broker = Broker { grants: grants.map(Into::into).collect() };
        let proxy = BuildProxy::attach(&mut vm_config, &self.defaults, &self.network, access, broker)?;
        let sources = warm_kernel::sources(self.ctx, &vm_config);
        let installed = block_on(in_guest(vm_config, sources, async |guest| install(guest).await))
            .map_err(|error| proxy.explain(error, "allow that in the kit's rules for its install"))?;

        let new = Base(scratch.into());
        self.beneath.link_into(&new, &disk)?;
        std::fs::remove_file(&disk)?;
        std::fs::remove_file(new.manifest_path())?;
        let mut manifest: Manifest = self.beneath.manifest()?;
        manifest.registries = manifest.registries.or_defaults(&installed.registries);
        manifest.versions.extend(installed.versions);
        manifest.env.extend(installed.env);
        if let Some((id, image)) = installed.image {
            manifest.env.retain(|name, _| !image.env.contains_key(name));
            (manifest.id, manifest.image) = (id, Some(image));
        }
        manifest.save(&new.manifest_path())
    }

    /// The version that the tool says it has, if sbx knows how to ask.
    pub async fn probe(&self, guest: &Guest, tool: &str) -> Result<Option<String>> {
        let Some(command) = ToolRecipe::of(tool).probe else { return Ok(None) };
        let exec = Exec { env: self.env.clone(), ..as_root(&format!("{command} 2>&1"), "") };
        let output = guest.output(exec).await.with_context(|| format!("`{command}` failed"))?;
        Ok(version_in(&String::from_utf8_lossy(&output)))
    }
}

pub(super) async fn reported_registries(guest: &Guest) -> Result<Registries> {
    Ok(serde_json::from_slice(&guest.output(as_root(DEFAULTS, "")).await?)?)
}

/// The first number with a dot in it.
fn version_in(output: &str) -> Option<String> {
    let words = output.split(|c: char| !c.is_ascii_digit() && c != '.').map(|word| word.trim_matches('.'));
    words.filter(|word| word.contains('.')).find(|word| word.parse::<sbx_detect::Version>().is_ok()).map(Into::into)
}

#[test]
fn a_version_is_found_in_what_each_tool_prints() {
    for (output, version) in
        [("v22.3.0\n", "22.3.0"), ("go version go1.23.4 linux/amd64", "1.23.4"), ("python3 v=7.4.0 sha=0.", "7.4.0")]
    {
        assert_eq!(version_in(output).as_deref(), Some(version));
    }
}
