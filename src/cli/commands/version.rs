//! `sbx version`.

use crate::Ui;
use anyhow::Result;

/// Print the version
#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(ui: &Ui, args: Args) -> Result<u8> {
    let version = env!("CARGO_PKG_VERSION");
    if args.json {
        ui.json(&serde_json::json!({ "version": version }))?;
    } else {
        ui.line(format_args!("sbx {version}"))?;
    }
    Ok(0)
}
