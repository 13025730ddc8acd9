//! `sbx man`.

use super::Cli;
use crate::{Ui, man_pages};
use anyhow::Result;
use clap::{CommandFactory, ValueHint};
use sbx_base::progress::Progress;
use std::path::PathBuf;

/// Write the man pages: sbx.1, and one for each command
#[derive(clap::Args)]
pub struct Args {
    /// The folder for them, such as ~/.local/share/man/man1. It is made if need be
    #[arg(value_name = "DIR", value_hint = ValueHint::DirPath)]
    folder: PathBuf,
}

pub fn run(ui: &Ui, args: Args) -> Result<u8> {
    let count = man_pages::write(Cli::command(), &args.folder)?;
    ui.notice(&format!("wrote {count} man pages in {}", args.folder.display()));
    Ok(0)
}
