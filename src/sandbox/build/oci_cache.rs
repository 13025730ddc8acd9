//! Keeps OCI images in the cache, each as a base of its own.

use super::base_image::prepare_base;
use super::dockerfile::Built;
use crate::context::Context;
use anyhow::{Context as _, Result};
use sbx_base::error::hinted;
use sbx_base::versioned_file::Format;
use sbx_image::oci::{self, Source};
use sbx_image::{Base, Manifest, import};
use std::fs::File;
use std::time::SystemTime;

/// A registry is asked only for an image that is not in the cache, or to `refresh` it. A file is always read.
pub fn image_base(ctx: &Context<'_>, source: &Source, refresh: bool) -> Result<Base> {
    if !refresh
        && matches!(source, Source::Registry(_))
        && let Some(base) = ctx.cache.pulled(source)
    {
        return Ok(base);
    }
    if let Some(built) = Built::of(ctx, source)
        && let Some(stand_in) = built.beneath()?.stand_in
    {
        return stand_in.beneath(ctx, source);
    }
    sbx_base::home::create_private(&ctx.home.cache)?;
    let found = oci::fetch(ctx.env, source, ctx.arch(), &ctx.home.cache, ctx.progress)?;
    if !found.is_image() {
        return Err(hinted(format!("{source} is not an image"), "if it is a kit, pass it with --kit"));
    }
    let debian = prepare_base(ctx)?;
    let manifest = debian.manifest()?;
    let base = ctx.cache.image(source, &found.digest, &manifest);
    ctx.cache.fill(&base.0, ctx.progress, |scratch| {
        let new = Base(scratch.into());
        let origin = import::build(source, found, &debian, &new, ctx.progress);
        let image = Some(origin.with_context(|| format!("cannot use {source}"))?);
        // The same image always gives the same disk, so kits' layers still match after it was pruned.
        let id = base.name();
        Manifest { id, image, versions: Default::default(), ..manifest }.save(&new.manifest_path())
    })?;
    // A tag can go back to an image that it had before. A read-only cache keeps its old order.
    let _ = File::open(&base.0).and_then(|folder| folder.set_modified(SystemTime::now()));
    Ok(base)
}
