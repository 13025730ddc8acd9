//! `sbx cp`.

use anyhow::Result;
use sbx_base::error::hinted;
use sbx_sandbox::{Context, Name, transfer};

/// Copy files into a sandbox or out of it. Links are copied as links. What comes out is guarded, and can be undone
#[derive(clap::Args)]
pub struct Args {
    /// A path of yours, or NAME:PATH
    source: String,
    /// NAME:PATH if the source is yours, or else a path of yours. If it is a folder, the source lands inside it
    destination: String,
}

/// A host path with a colon in it can be written with `./` first.
fn in_sandbox(text: &str) -> Option<(Name, &str)> {
    text.split_once(':').and_then(|(name, path)| Some((name.parse().ok()?, path)))
}

pub fn run(ctx: &Context<'_>, args: Args) -> Result<u8> {
    match (in_sandbox(&args.source), in_sandbox(&args.destination)) {
        (Some((name, path)), None) => transfer::copy_out(ctx, &ctx.store.get(&name)?, path, args.destination.as_ref()),
        (None, Some((name, path))) => transfer::copy_in(ctx, &ctx.store.get(&name)?, args.source.as_ref(), path),
        _ => Err(hinted("exactly one side must be in a sandbox", "sbx cp NAME:PATH HOST_PATH, or the other way round")),
    }?;
    Ok(0)
}
