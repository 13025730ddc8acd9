//! `sbx fork`.

use crate::{Ui, parse};
use anyhow::Result;
use sbx_sandbox::{Context, Name, snapshot};

/// Make a new sandbox with a copy of another's disk and running processes
#[derive(clap::Args)]
#[command(allow_missing_positional = true)]
pub struct Args {
    /// The sandbox to copy [default: this folder's]
    #[arg(value_parser = parse::<Name>)]
    name: Option<Name>,
    /// The new sandbox's name
    #[arg(value_parser = parse::<Name>)]
    new: Name,
}

pub fn run(ui: &Ui, ctx: &Context<'_>, args: Args) -> Result<u8> {
    snapshot::fork(ctx, &crate::default_name::sandbox(ui, args.name)?, &args.new, None)?;
    ui.line(args.new)?;
    Ok(0)
}
