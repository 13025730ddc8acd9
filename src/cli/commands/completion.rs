//! `sbx completion`.

use crate::{Ui, completion};
use anyhow::Result;

/// Print a completion script for your shell
#[derive(clap::Args)]
pub struct Args {
    /// Your shell
    shell: clap_complete::Shell,
    /// What the script passes, to get the values for the last of these words
    #[arg(last = true, hide = true)]
    words: Vec<String>,
}

pub fn run(ui: &Ui, args: Args) -> Result<u8> {
    if args.words.is_empty() {
        ui.line(completion::script(args.shell).trim_end())?;
    } else {
        completion::complete(args.shell, &args.words).iter().try_for_each(|value| ui.line(value))?;
    }
    Ok(0)
}
