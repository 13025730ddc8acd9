use super::diff::Row;
use super::{Ui, parse, patch};
use crate::audit::{Decision, Event, Kind};
use crate::error::hinted;
use crate::progress::Progress;
use crate::sandbox::Name;
use crate::text::some_of;
use crate::workspace::changes::{Applied, Conflict, Runs, is_chosen};
use anyhow::{Context, Result};
use std::path::PathBuf;

/// Merge held changes into your folder, after showing them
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
    /// Where you have changed a file meanwhile and the two do not merge, take the agent's. `sbx history` keeps yours
    #[arg(long)]
    overwrite: bool,
}

pub fn run(ui: &Ui, args: Args) -> Result<u8> {
    let (sandbox, name) = (super::store()?.get_or_removed(&args.name)?, &args.name);
    super::check_history_folders(ui, &sandbox)?;
    let (spec, mut changes) = (sandbox.spec()?, sandbox.changes_to_edit(ui)?);
    let mut held = Vec::from_iter(changes.list(Runs::Current).into_iter().filter(|change| change.held));
    let paths = spec.locate(&args.paths, |path| held.iter().any(|change| change.path.starts_with(path)));
    let paths = paths
        .map_err(|path| hinted(format!("nothing is held at {}", path.display()), format!("sbx diff {name} --stat")))?;
    held.retain(|change| is_chosen(&change.path, &paths));
    if held.is_empty() {
        ui.notice("nothing is held");
    }
    let (mut is_unasked, mut refused) = (false, Vec::new());
    for change in &held {
        let (row, edits) = (Row::of(&spec, &changes, change), changes.contents(change));
        patch::show(ui, &row, &edits)?;
        let question = format!("Apply {}? Your computer may run it.", row.name());
        let answer = if args.force { Some(true) } else { ui.confirm(&question) };
        is_unasked |= answer.is_none();
        if answer != Some(true) {
            continue;
        }
        let shown = edits.last().and_then(|[_, ours]| ours.as_ref());
        let applied =
            changes.apply(change, shown, args.overwrite).with_context(|| format!("cannot apply {}", row.name()))?;
        let how = match applied {
            Applied::Refused(conflict) => {
                refused.push((change.path.clone(), conflict));
                continue;
            }
            Applied::Whole => String::new(),
            Applied::Merged => ", merged with your own changes".into(),
            Applied::ByKey(kept) => match some_of(kept, 10) {
                Some(keys) => {
                    format!(" by key, and kept your own value of {keys}; `sbx history ls {name}` has the agent's")
                }
                None => " by key".into(),
            },
        };
        let event =
            Event::new(Kind::File, "apply").decided(Decision::Allow).with("path", change.path.to_string_lossy());
        super::record(ui, Some(&sandbox.name), [event]);
        ui.notice(&format!("applied {}{how}", row.name()));
    }
    if is_unasked {
        return Err(hinted(
            "nothing was applied, since there is no terminal to ask on",
            format!("sbx apply {name} [PATH...] -f"),
        ));
    }
    if refused.is_empty() {
        return Ok(0);
    }
    let way = match refused.iter().all(|(_, why)| Conflict::can_be_forced(why)) {
        true => format!("sbx apply {name} PATH --overwrite takes the agent's"),
        false => "move yours aside and apply again".into(),
    };
    Err(hinted(super::undo::left_alone(&spec, &refused), format!("{way}, or sbx undo {name} PATH drops the agent's")))
}
