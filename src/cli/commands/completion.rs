//! `sbx completion`.

use super::Cli;
use crate::Ui;
use anyhow::Result;
use clap::CommandFactory;

/// Print a completion script for your shell
#[derive(clap::Args)]
pub struct Args {
    /// Your shell
    shell: clap_complete::Shell,
}

pub fn run(ui: &Ui, args: Args) -> Result<u8> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "sbx", &mut script);
    ui.line(String::from_utf8_lossy(&script).trim_end())?;
    Ok(0)
}
