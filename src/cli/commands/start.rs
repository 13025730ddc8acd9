//! `sbx start`.

use crate::default_name::all_or_here;
use crate::{Ui, parse};
use anyhow::Result;
use sbx_sandbox::{Context, Name, driver};

/// Start sandboxes, without running their agents
#[derive(clap::Args)]
pub struct Args {
    /// The sandboxes [default: this folder's]
    #[arg(value_name = "NAME", value_parser = parse::<Name>)]
    names: Vec<Name>,
}

pub fn run(ui: &Ui, ctx: &Context<'_>, args: Args) -> Result<u8> {
    crate::batch::for_each(ui, &all_or_here(ui, args.names)?, |sandbox| driver::start(ctx, sandbox))
}
