//! `ls` and `rm`, for snapshots and templates alike.

use crate::{Ui, parse};
use anyhow::Result;
use sbx_base::error::causes;
use sbx_base::progress::Progress;
use sbx_base::size::Size;
use sbx_sandbox::model::{disk, snapshot_store};
use sbx_sandbox::{Context, Name, SnapshotStore};
use serde_json::json;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List those that are saved
    #[command(alias = "list")]
    Ls {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove saved ones. Sandboxes that were made from them stay
    Rm {
        /// Their names
        #[arg(required = true, value_name = "NAME", value_parser = parse::<Name>)]
        names: Vec<Name>,
    },
}

pub fn run(ui: &Ui, ctx: &Context<'_>, saved: &SnapshotStore, command: Command) -> Result<()> {
    let json = match command {
        Command::Rm { names } => {
            for name in &names {
                saved.remove(&ctx.store, name)?;
                ui.line(name)?;
            }
            return Ok(());
        }
        Command::Ls { json } => json,
    };
    let mut rows = Vec::new();
    for item in saved.list()? {
        match snapshot_store::load_label(&item) {
            Ok(label) => rows.push((disk::sandbox_size(&item), item.name, label)),
            Err(error) => ui.notice(&format!("cannot list {}: {}", item.name, causes(&error))),
        }
    }
    if json {
        return ui.json(&Vec::from_iter(rows.iter().map(|(size, name, label)| {
            json!({ "name": name, "agent": label.agent, "sandbox": label.source, "created_at": label.created, "has_memory": label.has_memory, "size_bytes": size })
        })));
    }
    let cells = rows.into_iter().map(|(size, name, label)| {
        [name.to_string(), label.agent, label.source.to_string(), Size(size).rounded(), label.created.to_string()]
    });
    ui.table(["NAME", "AGENT", "FROM", "SIZE", "CREATED"], cells)
}
