//! Builds a Dockerfile with BuildKit, in a guest that has no workspace and no secrets, and caches the image.
//!
//! It may be a dev container's, one that is given as the image, or a kit's.

mod build_context;
mod buildkit;
mod cached_build;
mod dockerignore;
mod of_kit;
mod stand_in;

pub use build_context::ProjectMasks;
pub(super) use cached_build::Built;
pub(crate) use cached_build::{CACHE_KIND, cache_entry};
pub(super) use of_kit::build_mixin;
pub(crate) use of_kit::build_workload;

use super::BuildNetworkPolicy;
use super::build_proxy::BuildAccess;
use crate::context::Context;
use anyhow::{Context as _, Result};
use build_context::BuildContext;
use cached_build::BuildRequest;
use sbx_detect::Build;
use sbx_image::oci::Source;
use sbx_policy::Entry;

/// What every build of the user's may download from.
const REGISTRIES: [&str; 5] = ["@docker", "@apt", "@npm", "@pypi", "@cargo"];

/// Returns the image, as a file in the cache. To `refresh` is to build it even if the cache has it.
///
/// The Dockerfile chooses which images the host pulls with the user's logins, so the user must have trusted it.
pub fn build_dockerfile(
    ctx: &Context<'_>,
    build: &Build,
    masks: &ProjectMasks<'_>,
    network: &BuildNetworkPolicy,
    refresh: bool,
) -> Result<Source> {
    let name = build.dockerfile.strip_prefix(masks.root).unwrap_or(&build.dockerfile);
    let name = sbx_base::text::printable(&name.to_string_lossy());
    let run = || {
        let files = BuildContext::new(build, build.inputs(ctx.arch())?.context_paths, masks)?;
        let request = BuildRequest {
            name: &name,
            text: &build.text()?,
            args: &build.args,
            target: build.target.as_deref(),
            pack: &|text, output| files.pack(text, output),
            access: BuildAccess { entries: rules(network)?, host_overrides: network.host_overrides.clone() },
            hint: "allow that with --allow-network",
            refresh,
        };
        request.run(ctx)?.source()
    };
    run().with_context(|| format!("cannot build {name}"))
}

fn rules(network: &BuildNetworkPolicy) -> Result<Vec<Entry>> {
    let registries = REGISTRIES.iter().map(|group| group.parse()).collect::<Result<Vec<_>>>()?;
    let own = network.rules.iter().filter(|entry| !entry.has_expired()).cloned();
    Ok(Entry::list(&registries, &[], &[]).into_iter().chain(own).collect())
}
