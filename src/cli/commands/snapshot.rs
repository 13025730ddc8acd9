//! `sbx snapshot`.

use super::snapshot_store;
use crate::{Ui, default_name, parse};
use anyhow::Result;
use sbx_base::progress::Progress;
use sbx_sandbox::{Context, Name, snapshot};

/// Save a sandbox with its running processes, to go back to or to start others from with --from
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Save a sandbox's disk and memory. It keeps running
    #[command(allow_missing_positional = true)]
    Save(Pair),
    /// Roll a sandbox back to one of its snapshots. A clone's work is fetched first, and the disk that is replaced goes to the trash
    #[command(allow_missing_positional = true)]
    Restore {
        #[command(flatten)]
        pair: Pair,
        /// Restore even if a command is attached or a detached run has not ended, without fetching a clone's work, and without asking
        #[arg(short, long)]
        force: bool,
    },
    #[command(flatten)]
    Store(snapshot_store::Command),
}

#[derive(clap::Args)]
struct Pair {
    /// The sandbox [default: this folder's]
    #[arg(value_parser = parse::<Name>)]
    name: Option<Name>,
    /// The snapshot's name
    #[arg(value_parser = parse::<Name>)]
    snapshot: Name,
}

pub fn run(ui: &Ui, ctx: &Context<'_>, args: Args) -> Result<u8> {
    match args.command {
        Command::Save(Pair { name, snapshot }) => {
            snapshot::save_snapshot(ctx, &default_name::sandbox(ui, name)?, &snapshot)?;
            ui.line(snapshot)?;
        }
        Command::Restore { pair: Pair { name, snapshot }, force } => {
            let sandbox = default_name::sandbox(ui, name)?;
            let name = &sandbox.name;
            let saved = ctx.snapshots.get(&snapshot)?;
            if !force {
                crate::in_use::check_unused(&sandbox, &format!("sbx snapshot restore -f {name} {snapshot}"))?;
            }
            if !force
                && ui.confirm(&format!("Move all that {name} has done on its own disk since {snapshot} to the trash?"))
                    == Some(false)
            {
                return Ok(1);
            }
            snapshot::roll_back(ctx, &sandbox, &saved, force)?;
            ui.line(name)?;
        }
        Command::Store(command) => snapshot_store::run(ui, ctx, &ctx.snapshots, command)?,
    }
    Ok(0)
}
