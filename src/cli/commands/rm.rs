//! `sbx rm`.

use crate::{Ui, parse};
use anyhow::Result;
use sbx_base::error::hinted;
use sbx_base::progress::Progress;
use sbx_sandbox::{Context, Keep, Name, removal};
use std::collections::HashSet;

/// Move sandboxes to the trash. Shared folders stay, and a clone's unmerged work is kept as refs
#[derive(clap::Args)]
pub struct Args {
    /// The sandboxes [default: on a terminal, and after asking, this folder's only one]
    #[arg(conflicts_with = "all", value_name = "NAME", value_parser = parse::<Name>)]
    names: Vec<Name>,
    /// Remove every sandbox
    #[arg(long)]
    all: bool,
    /// Remove even if a command is attached, a detached run has not ended or changes are held, without fetching a clone's work, and without asking
    #[arg(short, long)]
    force: bool,
    /// Keep nothing: no disk, no old copies of your files, no held changes and no work of a clone. It also takes a name or an id from the trash
    #[arg(long)]
    purge: bool,
}

pub fn run(ui: &Ui, args: Args) -> Result<u8> {
    let store = crate::store()?;
    let mut names = if args.all { store.list()?.into_iter().map(|sandbox| sandbox.name).collect() } else { args.names };
    if names.is_empty() && !args.all {
        let name = crate::default_name::or_here(ui, None)?;
        let unasked = || hinted("without a terminal to ask on, `rm` needs a name", format!("sbx rm {name}"));
        let fate = if args.purge { ", and keep nothing of it" } else { "" };
        if !ui.confirm(&format!("Remove {name}{fate}?")).ok_or_else(unasked)? {
            return Ok(1);
        }
        names.push(name);
    }
    // The second time, a name would mean an older sandbox in the trash.
    let mut seen = HashSet::new();
    names.retain(|name| seen.insert(name.to_string()));
    let fate = if args.purge { ", and keep nothing of them" } else { "" };
    if args.all
        && !args.force
        && !names.is_empty()
        && ui.confirm(&format!("Remove all {} sandboxes{fate}?", names.len())) == Some(false)
    {
        return Ok(1);
    }
    let (keep, flags) = if args.purge { (Keep::Nothing, "-f --purge") } else { (Keep::Everything, "-f") };
    let remove = |name: &Name| {
        if args.purge && !args.all && store.find(name).is_none() {
            return removal::purge_trashed(&store, name);
        }
        let sandbox = store.get(name)?;
        if !args.force {
            crate::in_use::check_unused(&sandbox, &format!("sbx rm {flags} {name}"))?;
        }
        let _step = ui.wait(&format!("Removing {name}"));
        if args.force || args.purge {
            return removal::remove_unsaved(&store, &sandbox, keep, ui);
        }
        Ok(removal::remove(&Context::load(crate::env(), ui)?, &sandbox, keep)?)
    };
    Ok(crate::batch::for_each_name(ui, &names, remove))
}
