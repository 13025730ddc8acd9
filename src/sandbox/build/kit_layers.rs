//! Installs kits. Each makes a layer in the cache, from the one beneath it, in a guest that has no workspace
//! and no secrets but for a registry's login.

use super::backend::with_backend;
use super::base_image::{fill_base, prepare_base};
use super::builder_guest::{COLD, HOSTNAME, as_root, in_guest, vm_config};
use super::oci_cache::image_base;
use crate::context::Context;
use crate::machine::boot::VmConfig;
use crate::machine::console::Console;
use crate::machine::guest_client::Guest;
use crate::machine::guest_env;
use crate::model::env_vars::Variables;
use crate::provision::guest_defaults::GuestDefaults;
use anyhow::{Context as _, Result};
use sbx_base::decompress;
use sbx_base::error::{Hinted, causes};
use sbx_base::runtime::block_on;
use sbx_base::versioned_file::Format;
use sbx_host::sparse;
use sbx_image::{Base, Downloader, Manifest, oci};
use sbx_kit::KitStack;
use sbx_kit::{Kit, KitRef, Mode, Reference, TemplateValues, npm};
use sbx_net::HostOverride;
use sbx_packages::Registries;
use sbx_policy::{Effect, Entry, OrgPolicy, Policy};
use sbx_protocol::{Exec, Root};
use sbx_proxy::{Access, CertAuthority, Proxy};
use sbx_secrets::{Broker, Grant, Secret};
use sbx_vmm::Engine;
use std::path::Path;

/// Where a built-in kit's install leaves the registry URLs that its own clients use.
const DEFAULTS: &str = "cat /run/sbx-registries.json 2>/dev/null || echo {}";
const UNPACK: &str = r#"mkdir -p "$1"; cd "$1"; tar -xof -"#;
/// busybox's tar has no such option, and needs none.
const OVERLAY: &str =
    "cd /; tar $(tar --help 2>&1 | grep -o -e --keep-directory-symlink | head -1) --exclude '.wh.*' -xpf -";

/// What the user's settings and flags say about the network of an install that is not built in.
#[derive(Default)]
pub struct BuildNetworkPolicy {
    pub rules: Vec<Entry>,
    pub host_overrides: Vec<HostOverride>,
}

impl BuildNetworkPolicy {
    /// `rules` and `host_overrides`, with the user's rules for all sandboxes.
    pub fn new(ctx: &Context<'_>, rules: &[Entry], host_overrides: &[HostOverride]) -> Result<Self> {
        let mut all = sbx_policy::PolicyFile::load(&ctx.home.policy())?.entries;
        if let Some(name) = &ctx.config.policy {
            all.extend(sbx_policy::PolicyFile::named(name, &ctx.home.config)?.entries);
        }
        all.extend(Entry::list(&[], &[], &ctx.config.deny_network));
        all.extend_from_slice(rules);
        Ok(Self { rules: all, host_overrides: host_overrides.into() })
    }
}

struct Layer<'a> {
    kit_ref: &'a KitRef,
    kit: &'a Kit,
    entries: Vec<Entry>,
    host_overrides: Vec<HostOverride>,
    folder: Base,
}

/// One for each kit that installs anything, from the lowest up.
fn plan_layers<'a>(
    ctx: &Context<'_>,
    base: &Manifest,
    stack: &'a KitStack,
    network: &BuildNetworkPolicy,
) -> Result<Vec<Layer<'a>>> {
    let mut beneath = base.id.clone();
    let mut layers = Vec::new();
    for (kit_ref, kit) in stack.each()? {
        let is_foreign = kit_ref.origin.is_some();
        let Some(recipe) = kit_ref.recipe(kit)? else { continue };
        let denies =
            network.rules.iter().filter(|rule| is_foreign && rule.effect == Effect::Deny && !rule.has_expired());
        let entries = Vec::from_iter(kit.install.entries().into_iter().chain(denies.cloned()));
        let rules = Vec::from_iter(kit.install.entries().iter().flat_map(|entry| entry.rules("", &|_| Vec::new())));
        let is_used = |host_override: &&HostOverride| {
            is_foreign && rules.iter().any(|rule| rule.hosts.has_host(&host_override.host))
        };
        let host_overrides = Vec::from_iter(network.host_overrides.iter().filter(is_used).cloned());
        let name = if is_foreign { "kit" } else { &kit_ref.name };
        let folder = ctx.cache.layer(name, &[&beneath, &recipe, &serde_json::to_string(&host_overrides)?]);
        beneath = folder.0.file_name().unwrap_or_default().to_string_lossy().into();
        layers.push(Layer { kit_ref, kit, entries, host_overrides, folder });
    }
    Ok(layers)
}

/// The built-in kits that are installed straight on `base`, with their default arguments, and where.
pub(crate) fn installed_kits(ctx: &Context<'_>, base: &Base) -> Vec<(&'static str, Base)> {
    let Ok(manifest) = base.manifest() else { return Vec::new() };
    let folder = |name| {
        let stack = KitStack::built_in(name);
        let top = plan_layers(ctx, &manifest, &stack, &BuildNetworkPolicy::default()).ok()?.pop();
        Some((name, top.map_or(Base(base.0.clone()), |layer| layer.folder)))
    };
    Kit::names().filter_map(folder).filter(|(_, folder)| folder.0.exists()).collect()
}

/// Builds what is missing. With a full cache it starts nothing and needs no network.
pub fn prepare(
    ctx: &Context<'_>,
    stack: &KitStack,
    image: Option<&oci::Source>,
    network: &BuildNetworkPolicy,
) -> Result<Base> {
    let mut top = image.map_or_else(|| prepare_base(ctx), |image| image_base(ctx, image, false))?;
    let mut layers = plan_layers(ctx, &top.manifest()?, stack, network)?;
    layers.drain(..layers.iter().rposition(|layer| layer.folder.0.exists()).unwrap_or(0));
    for layer in layers {
        if !layer.folder.0.exists() {
            let name = if layer.kit_ref.origin.is_some() { &layer.kit.name } else { &layer.kit.description };
            with_backend(ctx, ctx.default_backend(), |engine| {
                ctx.cache.fill(&layer.folder.0, ctx.progress, |scratch| {
                    let _step = ctx.progress.step(&format!("Installing {name}"), None);
                    let built = build_layer(ctx, engine, &top, &layer, scratch);
                    built.with_context(|| format!("cannot install {name}")).hint("check the network, and run sbx again")
                })
            })?;
        }
        top = layer.folder;
    }
    Ok(top)
}

fn build_layer(ctx: &Context<'_>, engine: &Engine, beneath: &Base, layer: &Layer<'_>, scratch: &Path) -> Result<()> {
    let disk = scratch.join("new.ext4");
    let new = Base(scratch.into());
    sparse::copy(&beneath.layer(), &disk)?;
    let defaults = GuestDefaults::gather(ctx.env, ctx.registries(beneath)?, beneath)?;
    let authority = CertAuthority::temporary()?;
    let registries = defaults.registries.clone();
    let policy =
        Policy::new(layer.entries.iter().flat_map(|entry| entry.rules("the kit", &|group| registries.of(group))))
            .under(&OrgPolicy::of_this_host()?);
    let logins = ctx.config.registries.logins(ctx.env, &registries);
    let grants = logins.iter().filter_map(|(url, login)| Grant::login(url, Secret::new(login).ok()?));
    let broker = Broker { grants: grants.map(Into::into).collect() };
    let access =
        Access { policy, broker, registries, host_overrides: layer.host_overrides.clone(), ..Access::default() };
    let (common, own) = defaults.guest_files(HOSTNAME, &authority);
    let console = Console::default();
    let network = sbx_net::HostNetwork::with_roots(defaults.roots(), ctx.env)?;
    let proxy = Proxy::fixed(access, authority, &network)?;
    let downloader = Downloader::new(&network);
    let npm = npm::Registry { downloader, registries: &defaults.registries, logins: &logins, progress: ctx.progress };
    let vm_config = VmConfig {
        common,
        own,
        proxy: Some(proxy.clone()),
        ..vm_config(engine, beneath, Root::NewLayer, &disk, &console)
    };
    let of_image = beneath.manifest()?.image.map(|image| image.env).unwrap_or_default();
    let installed = block_on(in_guest(vm_config, COLD, async |guest| install(ctx, guest, layer, &npm, of_image).await));
    let blocked = proxy.log.summary().blocked.into_iter().map(|row| format!("{}:{}", row.host, row.port));
    let defaults = match (installed, sbx_base::text::some_of(blocked, 5)) {
        (Err(error), Some(hosts)) => {
            let problem = format!("{}\n  it was refused {hosts}", causes(&error));
            return Err(sbx_base::error::hinted(problem, "allow that in the kit's rules for its install"));
        }
        (other, _) => other?,
    };
    beneath.link_into(&new, &disk)?;
    std::fs::remove_file(&disk)?;
    std::fs::remove_file(new.manifest_path())?;
    let manifest = beneath.manifest()?;
    Manifest { registries: manifest.registries.clone().or_defaults(&defaults), ..manifest }.save(&new.manifest_path())
}

/// Returns the registries that its clients name.
async fn install(
    ctx: &Context<'_>,
    guest: &Guest,
    Layer { kit_ref, kit, .. }: &Layer<'_>,
    npm: &npm::Registry<'_>,
    mut env: Variables,
) -> Result<Registries> {
    for package in &kit.install.npm {
        let has_musl = guest.output(as_root("ls /lib/ld-musl-*", "")).await.is_ok();
        let archive = npm.fetch(package, has_musl)?;
        guest
            .feed(as_root(&format!("{UNPACK} --strip-components=1"), &package.into), decompress::reader(&archive[..])?)
            .await?;
    }
    env.extend(guest_env::variables());
    if let Some(origin) = &kit_ref.origin {
        if let (Reference::Image(source), true) = (&origin.reference, origin.overlay.is_some() && !kit.is_agent()) {
            let scratch = tempfile::tempdir()?;
            for layer in oci::fetch(ctx.env, &source.pinned(&origin.pin), scratch.path(), ctx.progress)?.layers {
                guest.feed(as_root(OVERLAY, ""), layer.open()?).await?;
            }
        }
        for (place, owner, archive) in ctx.pins().bundle(origin)?.archives(kit_ref)? {
            guest.feed(Exec { user: Some(owner.to_string()), ..as_root(UNPACK, &place) }, &archive[..]).await?;
        }
        env.extend(kit.env(Mode::default(), &TemplateValues(&[])));
    }
    for step in kit.install.steps() {
        let ran = guest.output(Exec { env: env.clone(), ..step.exec("0") }).await;
        let ran = ran.with_context(|| format!("`{}` failed", step.label()));
        if kit_ref.origin.is_some() { ran.hint("correct the kit's install, or check the network") } else { ran }?;
    }
    // Another's kit has no say in which hosts are registries.
    match kit_ref.origin {
        None => Ok(serde_json::from_slice(&guest.output(as_root(DEFAULTS, "")).await?)?),
        Some(_) => Ok(Registries::default()),
    }
}

/// Builds the base anew from today's packages. Returns the agents that the old one had.
pub fn update_base(ctx: &Context<'_>) -> Result<Vec<KitStack>> {
    let agents = installed_kits(ctx, &ctx.cache.base()).into_iter().map(|(name, _)| KitStack::built_in(name));
    fill_base(ctx, ctx.cache.next_base()).map(|_| agents.collect())
}
