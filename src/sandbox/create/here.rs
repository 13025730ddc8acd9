//! Finds the sandboxes of the current folder.

use super::moved_folder::follow_moved_folder;
use crate::context::Context;
use crate::model::sandbox::Sandbox;
use anyhow::{Context as _, Result};

/// Those of the current folder, or else of the nearest folder above it that has any. In order of name.
pub fn sandboxes_here(ctx: &Context<'_>) -> Result<Vec<Sandbox>> {
    let here = ctx.env.current_dir.as_ref().context("cannot find the current folder")?.canonicalize()?;
    while follow_moved_folder(ctx, |spec, folder| spec.is_lasting() && here.starts_with(folder))? {}
    let mut all = Vec::from_iter(ctx.store.list()?.into_iter().filter_map(|it| Some((it.spec().ok()?.subject(), it))));
    all.retain(|(folder, _)| !folder.is_empty() && here.starts_with(folder));
    let nearest = all.iter().map(|(folder, _)| folder.len()).max();
    all.retain(|(folder, _)| Some(folder.len()) == nearest);
    Ok(Vec::from_iter(all.into_iter().map(|(_, sandbox)| sandbox)))
}
