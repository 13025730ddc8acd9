//! Chooses the Debian mirrors that the base image and QEMU come from.

use crate::context::Context;
use anyhow::Result;
use sbx_base::error::{causes, hinted};

/// Also returns the security archive, if nobody named one. A mirror in `config.toml` is not mixed with a public one.
pub(super) fn open(ctx: &Context<'_>) -> Result<(sbx_image::Archive, Option<url::Url>)> {
    let registries = ctx.config.registries.clone().or_from_host(ctx.env)?;
    let mut archive = sbx_image::Archive::open(
        &registries,
        &sbx_net::HostNetwork::load(ctx.env)?,
        &ctx.cache.downloads(),
        ctx.progress,
    )?;
    if registries.apt_security.is_some() || ctx.config.registries.apt.is_some() {
        return Ok((archive, None));
    }
    let security = archive.add_usual_security(ctx.progress).map_err(|error| {
        let problem = format!("cannot get Debian's security updates: {}", causes(&error));
        hinted(problem, "check the network, or name a mirror as `apt_security` under [registries] in config.toml")
    })?;
    Ok((archive, Some(security)))
}
