//! `sbx relink`.

use crate::{Ui, parse};
use anyhow::Result;
use sbx_sandbox::{Context, History, Name, shares};
use std::path::PathBuf;

/// Tell a sandbox which folder to use, after its own was moved or replaced
#[derive(clap::Args)]
pub struct Args {
    /// The sandbox
    #[arg(value_parser = parse::<Name>)]
    name: Name,
    /// Its folder in the new place, or another folder to use instead
    folder: PathBuf,
    /// The folder is a copy of the old one, as from a backup or another disk: let diff, undo and apply act on it
    #[arg(long)]
    keep_history: bool,
}

pub fn run(ui: &Ui, ctx: &Context<'_>, args: Args) -> Result<u8> {
    let sandbox = ctx.store.get(&args.name)?;
    shares::relink(ctx, &sandbox, &args.folder, if args.keep_history { History::TakenOver } else { History::Fresh })?;
    crate::moved_folders::warn(ui, &sandbox);
    ui.line(&sandbox.name)?;
    Ok(0)
}
