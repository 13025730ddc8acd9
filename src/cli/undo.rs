use super::{Ui, parse};
use crate::audit::{Event, Kind};
use crate::error::hinted;
use crate::progress::Progress;
use crate::sandbox::Name;
use crate::text::count;
use crate::workspace::changes::{Runs, Undone};
use anyhow::Result;
use std::path::PathBuf;

/// Put back what the agent's last run overwrote or deleted, and remove what it added
#[derive(clap::Args)]
pub struct Args {
    /// The sandbox
    #[arg(value_parser = parse::<Name>)]
    name: Name,
    /// Only these files, as `sbx diff` lists them, or folders that hold them [default: all]
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Undo every run that is still kept
    #[arg(long)]
    all: bool,
    /// Undo even where you have edited the file since
    #[arg(short, long)]
    force: bool,
}

pub fn run(ui: &Ui, args: Args) -> Result<u8> {
    let (sandbox, name) = (super::store()?.get_or_removed(&args.name)?, &args.name);
    super::check_history_folders(ui, &sandbox)?;
    let (spec, mut changes) = (sandbox.spec()?, sandbox.changes()?);
    let paths = spec.locate(&args.paths, |path| changes.has_any_at(path));
    let paths = paths.map_err(|path| {
        hinted(format!("{name} has changed nothing at {}", path.display()), format!("sbx diff {name} --stat --all"))
    })?;
    let copies = changes.copies()?;
    let Undone { restored, discarded, edited } =
        changes.undo(if args.all { Runs::All } else { Runs::Latest }, &paths, args.force, &copies)?;
    let event =
        Event::new(Kind::File, "undo").with("paths", Vec::from_iter(paths.iter().map(|path| path.to_string_lossy())));
    super::record(
        ui,
        Some(name),
        (restored + discarded > 0).then(|| event.with("restored", restored).with("dropped", discarded)),
    );
    match (restored, discarded) {
        (0, 0) if spec.clone.is_some() => {
            ui.notice("nothing to undo: the agent works in a clone, where git can undo its work")
        }
        (0, 0) if edited.is_empty() => ui.notice("nothing to undo"),
        (_, 0) => ui.line(format_args!("undid {}", count(restored, "change")))?,
        _ => {
            ui.line(format_args!("undid {}, and dropped {}", count(restored, "change"), count(discarded, "held one")))?
        }
    }
    if copies.exists() {
        ui.notice(&format!("what was replaced is kept in {}", copies.display()));
    }
    if edited.is_empty() {
        return Ok(0);
    }
    let names: String = edited.iter().take(20).map(|path| format!("\n  {:?}", spec.shorten(path))).collect();
    Err(hinted(
        format!("left alone {}, edited since the agent's change:{names}", count(edited.len(), "file")),
        format!("sbx undo {name} [PATH...] -f"),
    ))
}
