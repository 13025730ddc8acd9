use crate::Ui;
use anyhow::Result;
use sbx_base::error::hinted;
use sbx_base::progress::Progress;
use sbx_sandbox::{Environment, Keep};

/// Move stopped sandboxes to the trash, offer to empty that, and delete what killed commands left and what nothing needs of the cache. A sandbox with work that cannot be saved stays
#[derive(clap::Args)]
pub struct Args {
    /// Leave the sandboxes and the trash alone
    #[arg(long)]
    cache: bool,
    /// Do not ask. The trash is then not emptied
    #[arg(short, long, short_alias = 'y', alias = "yes")]
    force: bool,
}

pub fn run(ui: &Ui, environment: &Environment<'_>, args: Args) -> Result<u8> {
    environment.store.sweep();
    let stopped = environment.store.list()?.into_iter().filter(|sandbox| !args.cache && sandbox.state() == "stopped");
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
    let status = crate::for_each(ui, &names, |sandbox| {
        anyhow::ensure!(sandbox.state() == "stopped", "{} has been started meanwhile", sandbox.name);
        Ok(environment.remove(sandbox, Keep::Everything)?)
    })?;
    environment.store.clear_leftovers()?;
    let trashed = environment.store.trashed()?;
    if !trashed.is_empty() && !args.cache {
        if !args.force && crate::trash::confirm_emptying(ui, &trashed) == Some(true) {
            environment.store.empty_trash(&trashed)?;
        } else {
            ui.notice(&format!("the trash has {} (`sbx trash empty`)", crate::trash::contents(&trashed)));
        }
    }
    environment.prune_cache()?.iter().try_for_each(|item| ui.line(&item.name))?;
    Ok(status)
}
