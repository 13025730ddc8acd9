//! Builds a Dockerfile with BuildKit, in a guest that has no workspace and no secrets, and caches the image.

mod build_context;
mod buildkit;
mod dockerignore;

pub use build_context::ProjectMasks;

use super::backend::with_backend;
use super::build_proxy::BuildAccess;
use super::{BuildNetworkPolicy, prepare};
use crate::context::Context;
use anyhow::{Context as _, Result, bail, ensure};
use build_context::BuildContext;
use buildkit::{InputImage, Job};
use sbx_base::hash::sha256;
use sbx_detect::Build;
use sbx_image::Cache;
use sbx_image::oci::{self, Source};
use sbx_kit::KitStack;
use sbx_net::Destination;
use sbx_packages::LinkGrants;
use sbx_policy::{Denial, Entry, OrgPolicy, OrgRequest, Policy, Verdict};
use std::io;
use std::path::{Path, PathBuf};

/// What its entries in the cache begin with.
pub(crate) const CACHE_KIND: &str = "build";
/// Goes up when the code here changes what is in an image.
const RECIPE: &str = "1";
const IMAGE_FILE: &str = "image.tar";
/// The digest of the rules, if they refused the build a host.
const RULES_FILE: &str = "rules";
/// What every build may download from.
const REGISTRIES: [&str; 5] = ["@docker", "@apt", "@npm", "@pypi", "@cargo"];

/// Returns the image, as a file in the cache. With a full cache it starts nothing and needs no network.
///
/// The Dockerfile chooses which images the host pulls with the user's logins, so the user must have trusted it.
pub fn build_dockerfile(
    ctx: &Context<'_>,
    build: &Build,
    masks: &ProjectMasks<'_>,
    network: &BuildNetworkPolicy,
) -> Result<Source> {
    let name = build.dockerfile.strip_prefix(masks.root).unwrap_or(&build.dockerfile);
    let name = sbx_base::text::printable(&name.to_string_lossy());
    let entry = cached_or_built(ctx, build, &name, masks, network).with_context(|| format!("cannot build {name}"))?;
    Ok(Source::Local { path: entry.join(IMAGE_FILE).canonicalize()?, name: None, digest: None })
}

/// The folder in the cache that `source` is in, if it may be the result of a build.
pub(crate) fn cache_entry(source: &Source) -> Option<PathBuf> {
    match source {
        Source::Local { path, .. } if path.ends_with(IMAGE_FILE) => path.parent().map(Into::into),
        _ => None,
    }
}

fn cached_or_built(
    ctx: &Context<'_>,
    build: &Build,
    name: &str,
    masks: &ProjectMasks<'_>,
    network: &BuildNetworkPolicy,
) -> Result<PathBuf> {
    let inputs = build.inputs()?;
    let org = OrgPolicy::of_this_host()?;
    for image in inputs.images.iter().filter(|_| org.is_set()) {
        let source = image.parse::<Source>()?.to_string();
        org.permits(|| OrgRequest::image(&source)).with_context(|| format!("cannot use {source}"))?;
    }
    let files = BuildContext::new(build, inputs.context_paths, masks)?;
    let settings = serde_json::to_string(&(&build.args, &build.target, &network.host_overrides))?;
    let entries = rules(network)?;
    let rules_digest = sha256(&serde_json::to_vec(&entries)?);
    let entry_for = |digest: &str| entry_for(&ctx.cache, &[RECIPE, &settings, digest], &rules_digest);
    let entry = entry_for(&files.pack(io::sink())?.digest);
    if entry.exists() {
        return Ok(entry);
    }

    sbx_base::home::create_private(&ctx.home.cache)?;
    let archive = tempfile::tempfile_in(&ctx.home.cache)?;
    let packed = files.pack(io::BufWriter::new(&archive))?;
    if let Some(names) = sbx_base::text::some_of(packed.masked, 5) {
        ctx.progress.notice(&format!("hidden from the build: {names} (see --unmask)"));
    }
    let images = inputs.images.into_iter().map(|image| pull(ctx, image, &entries)).collect::<Result<_>>()?;
    let kits = KitStack::built_in("docker");
    let builder = prepare(ctx, &kits, None, network)?;
    let access = BuildAccess { entries, host_overrides: network.host_overrides.clone() };
    let job = Job { build, archive, images, access };
    // The files may have changed since they were first read.
    let entry = entry_for(&packed.digest);
    with_backend(ctx, ctx.default_backend(), |engine| {
        ctx.cache.fill(&entry, ctx.progress, |scratch: &Path| {
            let _step = ctx.progress.step(&format!("Building {name}"), None);
            let refused = job.run(ctx, engine, &builder, &*kits.merged()?, &scratch.join(IMAGE_FILE))?;
            if let Some(hosts) = refused {
                ctx.progress.notice(&format!("the build was refused {hosts}, so its image may lack something"));
                std::fs::write(scratch.join(RULES_FILE), &rules_digest)?;
            }
            Ok(())
        })
    })?;
    Ok(entry)
}

/// A build that was refused a host may still succeed, as `curl ... | sh` does. Its image serves only under the same rules.
fn entry_for(cache: &Cache, recipe: &[&str], rules_digest: &str) -> PathBuf {
    let under_any_rules = cache.layer(CACHE_KIND, recipe).0;
    match std::fs::read_to_string(under_any_rules.join(RULES_FILE)) {
        Ok(digest) if digest != rules_digest => cache.layer(CACHE_KIND, &[recipe, &[rules_digest]].concat()).0,
        _ => under_any_rules,
    }
}

fn rules(network: &BuildNetworkPolicy) -> Result<Vec<Entry>> {
    let registries = REGISTRIES.iter().map(|group| group.parse()).collect::<Result<Vec<_>>>()?;
    let own = network.rules.iter().filter(|entry| !entry.has_expired()).cloned();
    Ok(Entry::list(&registries, &[], &[]).into_iter().chain(own).collect())
}

/// The host pulls it, so that no login enters the guest, and no rule need name the hosts that a registry redirects to.
fn pull(ctx: &Context<'_>, name: String, entries: &[Entry]) -> Result<InputImage> {
    let source: Source = name.parse()?;
    let Source::Registry(reference) = &source else { bail!("{name} is not an image in a registry") };
    let policy = Policy::new(entries.iter().flat_map(|entry| entry.rules("your rules", &|_| Vec::new())));
    for registry in [reference.registry(), reference.resolve_registry()] {
        let verdict = policy.decide(&Destination::parse(registry, 443)?, &LinkGrants::default());
        if let Verdict::Denied(denial @ Denial::Rule(_)) = verdict {
            bail!("cannot pull {name}: {denial}");
        }
    }
    let found = oci::fetch(ctx.env, &source, &ctx.home.cache, ctx.progress)?;
    ensure!(found.is_image(), "{name} is not an image");
    let step = ctx.progress.step(&format!("Downloading {name}"), Some(found.layers.iter().map(|it| it.size).sum()));
    for layer in &found.layers {
        layer.prefetch(&*step).map_err(oci::tamed).with_context(|| format!("cannot pull {name}"))?;
    }
    Ok(InputImage { name, found })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_rules_call_for_a_new_build_only_if_the_old_one_was_refused_a_host() {
        let folder = tempfile::tempdir().unwrap();
        let entry = |rules| entry_for(&Cache::new(folder.path()), &["recipe"], rules);
        let built = entry("old");
        std::fs::create_dir(&built).unwrap();
        assert_eq!(entry("new"), built);
        std::fs::write(built.join(RULES_FILE), "old").unwrap();
        assert_eq!(entry("old"), built);
        assert_ne!(entry("new"), built);
    }
}
