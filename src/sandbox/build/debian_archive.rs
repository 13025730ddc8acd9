//! Chooses the Debian mirrors that the base image and QEMU come from.

use crate::context::Context;
use anyhow::Result;
use sbx_base::error::{causes, hinted};
use sbx_image::Archive;
use std::cell::OnceCell;

pub(super) struct Opened {
    pub archive: Archive,
    /// The security archive, if nobody named one.
    pub security: Option<url::Url>,
}

/// Reads the index when it is first needed, and once for both.
#[derive(Default)]
pub(super) struct DebianArchive(OnceCell<Opened>);

impl DebianArchive {
    pub fn get(&self, ctx: &Context<'_>) -> Result<&Opened> {
        if let Some(opened) = self.0.get() {
            return Ok(opened);
        }
        let opened = open(ctx)?;
        Ok(self.0.get_or_init(|| opened))
    }
}

/// A mirror in `config.toml` is not mixed with a public one.
fn open(ctx: &Context<'_>) -> Result<Opened> {
    let registries = ctx.config.registries.clone().or_from_host(ctx.env)?;
    let network = sbx_net::HostNetwork::load(ctx.env)?;
    let mut archive = Archive::open(ctx.arch(), &registries, &network, &ctx.cache.downloads(), ctx.progress)?;
    if registries.apt_security.is_some() || ctx.config.registries.apt.is_some() {
        return Ok(Opened { archive, security: None });
    }
    let security = archive.add_usual_security(ctx.progress).map_err(|error| {
        let problem = format!("cannot get Debian's security updates: {}", causes(&error));
        hinted(problem, "check the network, or name a mirror as `apt_security` under [registries] in config.toml")
    })?;
    Ok(Opened { archive, security: Some(security) })
}
