//! Builds an image unless the cache has it. Every Dockerfile comes through here, whoever's it is.

use super::build_context::Packed;
use super::buildkit::{InputImage, Job};
use super::stand_in::{self, StandIn};
use crate::build::backend::with_backend;
use crate::build::build_proxy::BuildAccess;
use crate::context::Context;
use crate::model::env_vars::Variables;
use anyhow::{Context as _, Result, bail, ensure};
use sbx_base::hash::sha256;
use sbx_detect::BuildInputs;
use sbx_image::Cache;
use sbx_image::oci::{self, Source};
use sbx_kit::DockerTemplate;
use sbx_net::Destination;
use sbx_packages::LinkGrants;
use sbx_policy::{Denial, Entry, OrgPolicy, OrgRequest, Policy, Verdict};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

/// What its entries in the cache begin with.
pub(crate) const CACHE_KIND: &str = "build";
/// Goes up when the code here changes what is in an entry.
const RECIPE: &str = "2";
const IMAGE_FILE: &str = "image.tar";
const BENEATH_FILE: &str = "beneath.json";
/// The digest of the rules, if they refused the build a host.
const RULES_FILE: &str = "rules";

pub(super) struct BuildRequest<'a> {
    /// As messages have it.
    pub name: &'a str,
    pub text: &'a str,
    pub args: &'a BTreeMap<String, String>,
    pub target: Option<&'a str>,
    /// Writes the archive that the guest builds from, with the Dockerfile that it is given.
    pub pack: &'a dyn Fn(&str, &mut dyn Write) -> Result<Packed>,
    pub access: BuildAccess,
    /// How a host that was refused can be allowed.
    pub hint: &'static str,
    /// It is built even if the cache has it.
    pub refresh: bool,
}

/// An entry in the cache.
pub(in crate::build) struct Built(PathBuf);

/// The image that the last stage was built on.
#[derive(Default, Serialize, Deserialize)]
pub(in crate::build) struct Beneath {
    pub layers: usize,
    pub env: Variables,
    /// If it is one of Docker's templates, which the built image then lacks.
    pub stand_in: Option<StandIn>,
}

impl Built {
    /// The one that `source` is the image of.
    pub fn of(ctx: &Context<'_>, source: &Source) -> Option<Self> {
        let cache = ctx.home.cache.canonicalize().ok()?;
        cache_entry(source).filter(|entry| entry.parent() == Some(&cache)).map(Self)
    }

    pub fn source(&self) -> Result<Source> {
        Ok(Source::Local { path: self.0.join(IMAGE_FILE).canonicalize()?, name: None, digest: None })
    }

    pub fn beneath(&self) -> Result<Beneath> {
        let path = self.0.join(BENEATH_FILE);
        let bytes = std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        Ok(serde_json::from_slice(&bytes)?)
    }
}

/// The folder in the cache that `source` is in, if it may be the result of a build.
pub(crate) fn cache_entry(source: &Source) -> Option<PathBuf> {
    match source {
        Source::Local { path, .. } if path.ends_with(IMAGE_FILE) => path.parent().map(Into::into),
        _ => None,
    }
}

impl BuildRequest<'_> {
    /// With a full cache it starts nothing and needs no network.
    pub fn run(self, ctx: &Context<'_>) -> Result<Built> {
        let Self { name, args, target, pack, access, hint, .. } = self;
        let inputs = BuildInputs::of(self.text, args, target, ctx.arch())?;
        let text = if inputs.frontend.is_none() { &sbx_detect::for_built_in_frontend(self.text) } else { self.text };
        let (templates, to_pull): (Vec<_>, Vec<_>) =
            inputs.images.iter().cloned().partition(|image| DockerTemplate::of(image).is_some());
        let org = OrgPolicy::of_this_host()?;
        for image in to_pull.iter().filter(|_| org.is_set()) {
            let source = image.parse::<Source>()?.to_string();
            org.permits(|| OrgRequest::image(&source)).with_context(|| format!("cannot use {source}"))?;
        }
        let stand_in = StandIn::for_build(text, &inputs);
        let builder_name = stand_in.as_ref().map(|it| it.prepare(ctx)).transpose()?.map(|builder| builder.name());
        let settings = serde_json::to_string(&(args, target, &access.host_overrides, builder_name))?;
        let rules_digest = sha256(&serde_json::to_vec(&access.entries)?);
        let entry_for = |digest: &str| entry_for(&ctx.cache, &[RECIPE, &settings, digest], &rules_digest);
        let entry = entry_for(&pack(text, &mut io::sink())?.digest);
        if entry.exists() && !self.refresh {
            return Ok(Built(entry));
        }

        sbx_base::home::create_private(&ctx.home.cache)?;
        let archive = tempfile::tempfile_in(&ctx.home.cache)?;
        let packed = pack(text, &mut io::BufWriter::new(&archive))?;
        if let Some(names) = sbx_base::text::some_of(packed.masked, 5) {
            ctx.progress.notice(&format!("hidden from the build: {names} (see --unmask)"));
        }
        let images = to_pull.into_iter().map(|image| pull(ctx, image, &access.entries)).collect::<Result<Vec<_>>>()?;
        let builder = stand_in.clone().unwrap_or_default().prepare(ctx)?;
        let is_base = |image: &String| inputs.base_image.as_ref() == Some(image);
        let beneath = match images.iter().find(|image| is_base(&image.name)) {
            Some(InputImage { found, .. }) => {
                Beneath { layers: found.layers.len(), env: found.config.env.clone(), stand_in: None }
            }
            None if templates.iter().any(is_base) => {
                Beneath { layers: stand_in::LAYERS, env: stand_in::variables(&builder)?, stand_in }
            }
            None => Beneath::default(),
        };
        let job = Job { args, target, archive, images, templates, access, hint };
        // The files may have changed since they were first read.
        let entry = entry_for(&packed.digest);
        if self.refresh && entry.exists() {
            std::fs::remove_dir_all(&entry)?;
        }
        with_backend(ctx, ctx.default_backend(), &builder, |engine, _| {
            ctx.cache.fill(&entry, ctx.progress, |scratch: &Path| {
                let _step = ctx.progress.step(&format!("Building {name}"), None);
                if let Some(hosts) = job.run(ctx, engine, &builder, &scratch.join(IMAGE_FILE))? {
                    ctx.progress.notice(&format!("the build was refused {hosts}, so its image may lack something"));
                    std::fs::write(scratch.join(RULES_FILE), &rules_digest)?;
                }
                Ok(std::fs::write(scratch.join(BENEATH_FILE), serde_json::to_vec(&beneath)?)?)
            })
        })?;
        Ok(Built(entry))
    }
}

/// A build that was refused a host may still succeed, as `curl ... | sh` does. Its image serves only under the same rules.
fn entry_for(cache: &Cache, recipe: &[&str], rules_digest: &str) -> PathBuf {
    let under_any_rules = cache.layer(CACHE_KIND, recipe).0;
    match std::fs::read_to_string(under_any_rules.join(RULES_FILE)) {
        Ok(digest) if digest != rules_digest => cache.layer(CACHE_KIND, &[recipe, &[rules_digest]].concat()).0,
        _ => under_any_rules,
    }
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
    let found = oci::fetch(ctx.env, &source, ctx.arch(), &ctx.home.cache, ctx.progress)?;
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
        let entry = |rules| entry_for(&Cache::new(folder.path(), sbx_base::arch::Arch::HOST), &["recipe"], rules);
        let built = entry("old");
        std::fs::create_dir(&built).unwrap();
        assert_eq!(entry("new"), built);
        std::fs::write(built.join(RULES_FILE), "old").unwrap();
        assert_eq!(entry("old"), built);
        assert_ne!(entry("new"), built);
    }
}
