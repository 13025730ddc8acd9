//! Runs one kit's install.

use super::build_proxy::BuildAccess;
use super::builder_guest::as_root;
use super::layer_guest::{Installed, LayerBuilder, UNPACK, reported_registries};
use super::network_policy::BuildNetworkPolicy;
use crate::context::Context;
use crate::machine::guest_client::Guest;
use anyhow::{Context as _, Result};
use sbx_base::decompress;
use sbx_base::error::Hinted;
use sbx_image::{Base, oci};
use sbx_kit::{Kit, KitRef, Mode, Reference, TemplateValues};
use sbx_net::HostOverride;
use sbx_policy::Effect;
use sbx_protocol::Exec;

/// busybox's tar has no such option, and needs none.
const OVERLAY: &str =
    "cd /; tar $(tar --help 2>&1 | grep -o -e --keep-directory-symlink | head -1) --exclude '.wh.*' -xpf -";

pub(super) struct KitLayer<'a> {
    kit_ref: &'a KitRef,
    kit: &'a Kit,
    pub access: BuildAccess,
}

impl<'a> KitLayer<'a> {
    pub fn new(kit_ref: &'a KitRef, kit: &'a Kit, network: &BuildNetworkPolicy) -> Self {
        let mut access = BuildAccess { entries: kit.install.entries(), host_overrides: Vec::new() };
        if kit_ref.origin.is_some() {
            let rules = Vec::from_iter(access.entries.iter().flat_map(|entry| entry.rules("", &|_| Vec::new())));
            let is_used = |it: &&HostOverride| rules.iter().any(|rule| rule.hosts.has_host(&it.host));
            access.host_overrides.extend(network.host_overrides.iter().filter(is_used).cloned());
            let denies = network.rules.iter().filter(|rule| rule.effect == Effect::Deny && !rule.has_expired());
            access.entries.extend(denies.cloned());
        }
        Self { kit_ref, kit, access }
    }

    pub fn name(&self) -> &str {
        &self.kit_ref.name
    }

    pub fn label(&self) -> &str {
        if self.kit_ref.origin.is_some() { &self.kit.name } else { &self.kit.description }
    }
}

pub(super) fn install_kit(ctx: &Context<'_>, layer: &KitLayer<'_>, beneath: &Base, folder: &Base) -> Result<()> {
    let builder = LayerBuilder::new(ctx, beneath)?;
    builder.fill(folder, layer.label(), &layer.access, async |guest| install(ctx, &builder, guest, layer).await)
}

async fn install(
    ctx: &Context<'_>,
    builder: &LayerBuilder<'_, '_>,
    guest: &Guest,
    KitLayer { kit_ref, kit, .. }: &KitLayer<'_>,
) -> Result<Installed> {
    let mut installed = Installed::default();
    for package in &kit.install.npm {
        let has_musl = guest.output(as_root("ls /lib/ld-musl-*", "")).await.is_ok();
        let (version, archive) = builder.npm().fetch(package, has_musl)?;
        let unpack = as_root(&format!("{UNPACK} --strip-components=1"), &package.into);
        guest.feed(unpack, decompress::reader(&archive[..])?).await?;
        installed.versions.entry(kit_ref.name.clone()).or_insert(version);
    }
    let mut env = builder.env.clone();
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
