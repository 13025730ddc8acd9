//! `sbx df`.

use crate::Ui;
use anyhow::Result;
use sbx_base::progress::Progress;
use sbx_base::size::Size;
use sbx_sandbox::{Context, Item, diagnostics};

/// Show what takes up space on the host's disk
#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(ui: &Ui, ctx: &Context<'_>, args: Args) -> Result<u8> {
    let items = diagnostics::disk_usage(ctx)?;
    if args.json {
        ui.json(&items)?;
        return Ok(0);
    }
    let total = |counts: fn(&Item) -> bool| {
        Size(items.iter().filter(|item| counts(item)).map(|item| item.size_bytes).sum()).rounded()
    };
    let rows = items.iter().map(|item| {
        [
            item.kind.into(),
            item.name.clone(),
            Size(item.size_bytes).rounded(),
            if item.reclaimable { "yes" } else { "" }.into(),
        ]
    });
    ui.table(["KIND", "NAME", "SIZE", "PRUNABLE"], rows)?;
    ui.notice(&format!(
        "{} in all, of which `sbx prune` would delete or move to the trash {}, and the trash has {}",
        total(|_| true),
        total(|item| item.reclaimable),
        total(|item| item.kind == "trash")
    ));
    Ok(0)
}
