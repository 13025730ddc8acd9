//! Runs one kit's install.

use super::build_proxy::BuildAccess;
use super::builder_guest::as_root;
use super::dockerfile::build_mixin;
use super::install_tool::ToolInstaller;
use super::layer_guest::{Installed, LayerBuilder, UNPACK, reported_registries};
use super::network_policy::BuildNetworkPolicy;
use super::npm_downloads::NpmDownloads;
use super::overlay::Overlay;
use super::private_tools::PrivateTools;
use crate::context::Context;
use crate::machine::guest_client::Guest;
use anyhow::{Context as _, Result};
use sbx_base::error::{Hinted, hinted};
use sbx_base::text::printable;
use sbx_image::{Base, oci};
use sbx_kit::{Kit, KitRef, Mode, Reference, TemplateValues, docker_environment, npm};
use sbx_net::{Destination, HostOverride};
use sbx_policy::{Entry, Request};
use sbx_protocol::Exec;

const MAX_VERSION: usize = 64;

pub(super) struct KitLayer<'a> {
    kit_ref: &'a KitRef,
    pub kit: &'a Kit,
    network: &'a BuildNetworkPolicy,
    access: BuildAccess,
}

impl<'a> KitLayer<'a> {
    pub fn new(kit_ref: &'a KitRef, kit: &'a Kit, network: &'a BuildNetworkPolicy) -> Self {
        let entries = kit.install.entries();
        let access = match kit_ref.origin {
            Some(_) => network.for_kit(entries),
            None => BuildAccess { entries, host_overrides: Vec::new() },
        };
        Self { kit_ref, kit, network, access }
    }

    /// The `--add-host` flags that bear on what its layer holds.
    pub fn host_overrides(&self) -> Vec<HostOverride> {
        [self.access.host_overrides.clone(), self.network.for_kit(self.kit.build_entries()).host_overrides].concat()
    }

    /// A mixin's image, from its Dockerfile or as it was published.
    fn overlay(&self, ctx: &Context<'_>) -> Result<Option<Overlay>> {
        let Some(origin) = self.kit_ref.origin.as_ref().filter(|_| !self.kit.is_agent()) else { return Ok(None) };
        match (&self.kit.docker.recipe, &origin.reference, &origin.overlay) {
            (Some(recipe), ..) => build_mixin(ctx, self.kit_ref, self.kit, recipe, self.network).map(Some),
            (None, Reference::Image(source), Some(env)) => {
                let found =
                    oci::fetch(ctx.env, &source.pinned(&origin.pin), ctx.arch(), &ctx.home.cache, ctx.progress)?;
                Ok(Some(Overlay { layers: found.layers, env: env.clone(), is_exact: false }))
            }
            _ => Ok(None),
        }
    }

    pub fn name(&self) -> &str {
        &self.kit_ref.name
    }

    pub fn label(&self) -> &str {
        if self.kit_ref.origin.is_some() { &self.kit.name } else { &self.kit.description }
    }
}

pub(super) fn install_kit(
    installer: &ToolInstaller<'_, '_>,
    layer: &KitLayer<'_>,
    beneath: &Base,
    folder: &Base,
) -> Result<()> {
    let ctx = installer.ctx;
    let overlay = layer.overlay(ctx)?;
    let builder = LayerBuilder::new(ctx, beneath)?;
    if layer.kit_ref.origin.is_some() {
        check_npm_is_allowed(&builder, layer)?;
    }
    let tools = PrivateTools::fetch(installer, &builder, layer.kit_ref, &layer.kit.install.tools(), beneath)?;
    std::thread::scope(|scope| {
        let downloads = NpmDownloads::start(scope, &builder, &layer.kit.install.npm)?;
        builder.fill(folder, layer.label(), &layer.access, async |guest| {
            install(ctx, &builder, guest, layer, &downloads, &tools, overlay.as_ref()).await
        })
    })
}

/// The host downloads for a kit only what the user's deny rules would let its guest download.
fn check_npm_is_allowed(builder: &LayerBuilder<'_, '_>, layer: &KitLayer<'_>) -> Result<()> {
    let entries = [Entry::list(&["@npm".parse()?], &[], &[]), layer.access.entries.clone()].concat();
    let policy = BuildAccess { entries, host_overrides: Vec::new() }.policy(builder.registries())?;
    for name in layer.kit.install.npm.iter().flat_map(npm::Package::names) {
        let url = builder.npm().index_url(name)?;
        let registry = Destination::of_host_url(&url).context("the npm registry's URL has no host")?;
        if let Err(denial) = policy.decide_request(&Request::new(&registry, "GET", url.path()), &Default::default()) {
            return Err(hinted(
                format!("cannot download {name} from npm: {denial}"),
                "`sbx policy ls` lists your rules",
            ));
        }
    }
    Ok(())
}

async fn install(
    ctx: &Context<'_>,
    builder: &LayerBuilder<'_, '_>,
    guest: &Guest,
    KitLayer { kit_ref, kit, .. }: &KitLayer<'_>,
    downloads: &NpmDownloads,
    tools: &PrivateTools,
    overlay: Option<&Overlay>,
) -> Result<Installed> {
    let mut installed = Installed::default();
    installed.versions.extend(downloads.unpack(guest).await?.map(|version| (kit_ref.name.clone(), version)));
    let mut env = builder.env.clone();
    if let Some(origin) = &kit_ref.origin {
        if kit.docker.format.is_some() {
            guest.output(docker_environment::set_up().exec("0")).await?;
            env = builder.beneath.manifest()?.variables().into_iter().chain(env).collect();
            docker_environment::add_variables(&mut env);
            // Docker's guests have a proxy, and its kits pass these on. An empty one means none.
            for name in ["HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"] {
                env.entry(name.into()).or_default();
            }
        }
        if let Some(overlay) = overlay {
            installed.env = overlay.apply(guest, &env).await?;
            env.extend(installed.env.clone());
        }
        let archives = if kit_ref.has_files() { ctx.pins().bundle(origin)?.archives(kit_ref)? } else { Vec::new() };
        for (place, owner, archive) in archives {
            guest.feed(Exec { user: Some(owner.to_string()), ..as_root(UNPACK, &place) }, &archive[..]).await?;
        }
        env.extend(kit.env(Mode::default(), &TemplateValues(&[])));
    }
    tools.unpack(guest, &mut env).await?;
    for step in kit.install.steps() {
        let ran = guest.output(Exec { env: env.clone(), ..step.exec("0") }).await;
        let ran = ran.with_context(|| format!("`{}` failed", step.label()));
        if kit_ref.origin.is_some() { ran.hint("correct the kit's install, or check the network") } else { ran }?;
    }
    if let Some(package) = kit.install.pypi.first() {
        let printed = guest.output(package.probe().exec("0")).await?;
        let version = String::from_utf8_lossy(&printed).trim().chars().take(MAX_VERSION).collect::<String>();
        installed.versions.entry(kit_ref.name.clone()).or_insert(printable(&version));
    }
    for tool in kit.provides.keys() {
        // Yarn's wrapper, for one, is only written when a sandbox starts.
        if let Ok(Some(version)) = builder.probe(guest, tool).await {
            installed.versions.insert(tool.clone(), version);
        }
    }
    // Another's kit has no say in which hosts are registries.
    if kit_ref.origin.is_none() {
        installed.registries = reported_registries(guest).await?;
    }
    Ok(installed)
}
