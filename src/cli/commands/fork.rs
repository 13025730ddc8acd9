//! `sbx fork`.

use crate::{Ui, parse};
use anyhow::Result;
use sbx_sandbox::{Context, Name, snapshot};

/// Make a new sandbox with a copy of another's disk and running processes
#[derive(clap::Args)]
pub struct Args {
    /// The sandbox to copy
    #[arg(value_parser = parse::<Name>)]
    name: Name,
    /// The new sandbox's name
    #[arg(value_parser = parse::<Name>)]
    new: Name,
}

pub fn run(ui: &Ui, ctx: &Context<'_>, args: Args) -> Result<u8> {
    snapshot::fork(ctx, &ctx.store.get(&args.name)?, &args.new, None)?;
    ui.line(args.new)?;
    Ok(0)
}
