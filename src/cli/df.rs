use super::Ui;
use crate::progress::Progress;
use crate::sandbox::Environment;
use crate::size::Size;
use anyhow::Result;

/// Show what takes room on this computer's disk
#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(ui: &Ui, environment: &Environment<'_>, args: Args) -> Result<u8> {
    let items = environment.space()?;
    if args.json {
        return ui.json(&items).map(|()| 0);
    }
    let total = |all: bool| {
        Size(items.iter().filter(|item| all || item.reclaimable).map(|item| item.size_bytes).sum()).rounded()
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
    ui.notice(&format!("{} in all, of which `sbx prune` would remove {}", total(true), total(false)));
    Ok(0)
}
