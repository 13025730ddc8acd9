//! `sbx template`.

use super::snapshot_store;
use crate::{Ui, parse};
use anyhow::Result;
use sbx_base::error::hinted;
use sbx_sandbox::{Context, Name, snapshot};
use std::path::PathBuf;

/// Keep a sandbox's installed tools as a base for new ones, which start from it with -t
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Save a sandbox's disk, without its workspace, shell history or agents' logins
    #[command(allow_missing_positional = true)]
    Save {
        /// The sandbox [default: this folder's]
        #[arg(value_parser = parse::<Name>)]
        name: Option<Name>,
        /// The new template's name
        #[arg(value_parser = parse::<Name>)]
        template: Name,
        /// Leave out this path in the guest too
        #[arg(long, value_name = "PATH")]
        exclude: Vec<String>,
    },
    /// Write a template to one file, with the image beneath it
    Export {
        /// The template
        #[arg(value_parser = parse::<Name>)]
        template: Name,
        /// The file to write [default: TEMPLATE.tar.gz]
        file: Option<PathBuf>,
        /// The file, as a flag
        #[arg(short, long, value_name = "FILE", conflicts_with = "file")]
        output: Option<PathBuf>,
        /// Replace the file if it exists
        #[arg(short, long)]
        force: bool,
    },
    /// Add the template in an exported file
    Load {
        /// A file from `sbx template export`
        file: PathBuf,
        /// The new template's name [default: the file's name, up to its first dot]
        #[arg(value_parser = parse::<Name>)]
        template: Option<Name>,
    },
    #[command(flatten)]
    Store(snapshot_store::Command),
}

pub fn run(ui: &Ui, ctx: &Context<'_>, args: Args) -> Result<u8> {
    match args.command {
        Command::Save { name, template, exclude } => {
            snapshot::save_template(ctx, &crate::default_name::sandbox(ui, name)?, &template, &exclude)?;
            ui.line(template)?;
        }
        Command::Export { template, file, output, force } => {
            let path = file.or(output).unwrap_or(format!("{template}.tar.gz").into());
            if path.exists() && !force {
                return Err(hinted(format!("{} exists", path.display()), "another file, or --force"));
            }
            snapshot::export_template(ctx, &ctx.templates.get(&template)?, &path)?;
            ui.line(path.display())?;
        }
        Command::Load { file, template } => {
            let name = template.map_or_else(|| file.file_prefix().unwrap_or_default().to_string_lossy().parse(), Ok)?;
            snapshot::load_template(ctx, &file, &name)?;
            ui.line(name)?;
        }
        Command::Store(command) => snapshot_store::run(ui, ctx, &ctx.templates, command)?,
    }
    Ok(0)
}
