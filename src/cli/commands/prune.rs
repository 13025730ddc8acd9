//! `sbx prune`.

use crate::Ui;
use anyhow::Result;
use sbx_base::error::hinted;
use sbx_base::progress::Progress;
use sbx_sandbox::{Context, Keep, diagnostics, removal};

/// Move stopped sandboxes to the trash, offer to empty that, and delete the leftovers of killed commands and unused cache entries. A sandbox with work that cannot be saved stays
#[derive(clap::Args)]
pub struct Args {
    /// Leave the sandboxes and the trash alone
    #[arg(long)]
    cache: bool,
    /// Do not ask. The trash is then not emptied
    #[arg(short, long, short_alias = 'y', alias = "yes")]
    force: bool,
}

pub fn run(ui: &Ui, ctx: &Context<'_>, args: Args) -> Result<u8> {
    removal::sweep(&ctx.store);
    let stopped = ctx.store.list()?.into_iter().filter(|sandbox| !args.cache && sandbox.is_stopped());
    let names = Vec::from_iter(stopped.map(|sandbox| sandbox.name));
    if let Some(list) = sbx_base::text::some_of(names.iter().map(ToString::to_string), 10).filter(|_| !args.force) {
        let unasked = || {
            hinted(
                format!("this would remove {list}, and there is no terminal to ask on"),
                "sbx prune --force, or sbx prune --cache",
            )
        };
        if !ui.confirm(&format!("Move {list} to the trash?")).ok_or_else(unasked)? {
            return Ok(1);
        }
    }
    let status = crate::batch::for_each(ui, &names, |sandbox| {
        anyhow::ensure!(sandbox.is_stopped(), "{} has been started meanwhile", sandbox.name);
        Ok(removal::remove(ctx, sandbox, Keep::Everything)?)
    })?;
    removal::clear_leftovers(&ctx.store)?;
    let trashed = ctx.store.trashed()?;
    if !trashed.is_empty() && !args.cache {
        if !args.force && super::trash::confirm_emptying(ui, &trashed) == Some(true) {
            removal::empty_trash(&ctx.store, &trashed)?;
        } else {
            ui.notice(&format!("the trash has {} (`sbx trash empty`)", super::trash::contents(&trashed)));
        }
    }
    for item in diagnostics::prune_cache(ctx)? {
        ui.line(&item.name)?;
    }
    Ok(status)
}
