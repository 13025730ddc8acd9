//! `sbx tui`.

use anyhow::Result;

/// Watch all sandboxes live, and approve, attach, pause or remove with one key
#[derive(clap::Args)]
pub struct Args {}

pub fn run(Args {}: Args) -> Result<u8> {
    crate::tui::run()?;
    Ok(0)
}
