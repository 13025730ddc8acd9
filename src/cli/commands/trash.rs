//! `sbx trash`.

use crate::{Ui, parse};
use anyhow::Result;
use sbx_base::error::hinted;
use sbx_base::progress::Progress;
use sbx_base::size::Size;
use sbx_base::text::count;
use sbx_sandbox::{Context, Name, TrashEntry, removal};
use serde_json::json;

/// List, restore or discard what removed sandboxes have left: their disks, and old copies of your files
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the removed sandboxes, the newest first. `diff`, `undo` and `apply` take a name or an id from here
    #[command(alias = "list")]
    Ls {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Bring a removed sandbox back, if its disk was kept, and print its name
    Restore {
        /// Its id, or its name for the newest that had that
        #[arg(value_name = "NAME", value_parser = parse::<Name>)]
        entry: Name,
        /// The name to give it [default: the one that it had]
        #[arg(long, value_parser = parse::<Name>)]
        name: Option<Name>,
    },
    /// Delete all of it permanently
    Empty {
        /// Do not ask
        #[arg(short, long, short_alias = 'f', alias = "force")]
        yes: bool,
    },
}

pub fn run(ui: &Ui, args: Args) -> Result<u8> {
    match args.command {
        Command::Ls { json } => list(ui, json)?,
        Command::Restore { entry, name } => {
            ui.line(removal::restore_trashed(&Context::load(crate::env(), ui)?, &entry, name.as_ref())?.name)?
        }
        Command::Empty { yes } => return empty(ui, yes),
    }
    Ok(0)
}

fn list(ui: &Ui, json: bool) -> Result<()> {
    let store = crate::store()?;
    removal::sweep(&store);
    let entries = store.trashed()?;
    let workspace = |entry: &TrashEntry| entry.sandbox.spec().ok().map(|spec| spec.subject());
    if json {
        let describe = |entry: &TrashEntry| {
            json!({
                "id": entry.id(),
                "name": entry.sandbox.name,
                "removed": entry.removed(),
                "bytes": entry.size().0,
                "has_disk": entry.has_disk(),
                "workspace": workspace(entry),
            })
        };
        return ui.json(&Vec::from_iter(entries.iter().map(describe)));
    }
    if entries.is_empty() {
        ui.notice("the trash is empty");
        return Ok(());
    }
    let row = |entry: &TrashEntry| {
        [
            entry.sandbox.name.to_string(),
            entry.id(),
            entry.removed().to_string(),
            entry.size().rounded(),
            if entry.has_disk() { "yes" } else { "no" }.into(),
            workspace(entry).unwrap_or_default(),
        ]
    };
    ui.table(["NAME", "ID", "REMOVED", "SIZE", "DISK", "WORKSPACE"], entries.iter().map(row))
}

/// Such as `1.2GiB from 3 removals`.
pub fn contents(entries: &[TrashEntry]) -> String {
    let size = Size(entries.iter().map(|entry| entry.size().0).sum());
    format!("{} from {}", size.rounded(), count(entries.len(), "removal"))
}

/// `None` without a terminal.
pub fn confirm_emptying(ui: &Ui, entries: &[TrashEntry]) -> Option<bool> {
    ui.confirm(&format!(
        "Empty the trash ({})? It may have the only copy of files that an agent deleted.",
        contents(entries)
    ))
}

fn empty(ui: &Ui, yes: bool) -> Result<u8> {
    let store = crate::store()?;
    let entries = store.trashed()?;
    if !entries.is_empty() && !yes {
        let unasked = || {
            let message = format!("this would discard {}, and there is no terminal to ask on", contents(&entries));
            hinted(message, "sbx trash empty --yes")
        };
        if !confirm_emptying(ui, &entries).ok_or_else(unasked)? {
            return Ok(1);
        }
    }
    removal::empty_trash(&store, &entries)?;
    Ok(0)
}
