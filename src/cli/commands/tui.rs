//! `sbx tui`.

use crate::Ui;
use anyhow::Result;

/// Watch all sandboxes live, and approve, attach, pause or remove with one key
#[derive(clap::Args)]
pub struct Args {}

pub fn run(ui: &Ui, Args {}: Args) -> Result<u8> {
    crate::tui::run(ui)?;
    Ok(0)
}
