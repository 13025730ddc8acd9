use super::diff::Row;
use super::{Ui, parse, patch};
use crate::audit::{Decision, Event, Kind};
use crate::error::hinted;
use crate::progress::Progress;
use crate::sandbox::Name;
use crate::workspace::changes::{Runs, is_chosen};
use anyhow::{Context, Result};
use std::path::PathBuf;

/// Let held changes through to your folder, after showing them
#[derive(clap::Args)]
pub struct Args {
    /// The sandbox
    #[arg(value_parser = parse::<Name>)]
    name: Name,
    /// Only these files, as `sbx diff` lists them, or folders that hold them [default: all]
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Do not ask
    #[arg(short, long, short_alias = 'y', alias = "yes")]
    force: bool,
}

pub fn run(ui: &Ui, args: Args) -> Result<u8> {
    let (sandbox, name) = (super::store()?.get_or_removed(&args.name)?, &args.name);
    super::check_history_folders(ui, &sandbox)?;
    let (spec, mut changes) = (sandbox.spec()?, sandbox.changes()?);
    let mut held = Vec::from_iter(changes.list(Runs::Current)?.into_iter().filter(|change| change.held));
    let paths = spec.locate(&args.paths, |path| held.iter().any(|change| change.path.starts_with(path)));
    let paths = paths
        .map_err(|path| hinted(format!("nothing is held at {}", path.display()), format!("sbx diff {name} --stat")))?;
    held.retain(|change| is_chosen(&change.path, &paths));
    if held.is_empty() {
        ui.notice("nothing is held");
    }
    let (copies, mut status) = (changes.copies()?, 0);
    changes.sweep(held.iter().map(|change| &*change.path));
    for change in &held {
        let (row, contents) = (Row::of(&spec, &changes, change), changes.contents(change));
        patch::show(ui, &row, &contents)?;
        match if args.force {
            Some(true)
        } else {
            ui.confirm(&format!("Apply {}? Your computer may run it.", row.name()))
        } {
            Some(true) => {
                changes
                    .apply(change, contents[1].as_ref(), &copies)
                    .with_context(|| format!("cannot apply {}", row.name()))?;
                super::record(
                    ui,
                    Some(name),
                    [Event::new(Kind::File, "apply")
                        .decided(Decision::Allow)
                        .with("path", change.path.to_string_lossy())],
                );
                ui.notice(&format!("applied {}", row.name()));
            }
            Some(false) => {}
            None => status = 1,
        }
    }
    if status != 0 {
        return Err(hinted(
            "nothing was applied, since there is no terminal to ask on",
            format!("sbx apply {name} [PATH...] -f"),
        ));
    }
    Ok(0)
}
