//! `sbx accept`.

use crate::Ui;
use crate::change_report::Row;
use crate::name_and_paths::NameAndPaths;
use anyhow::Result;
use sbx_audit::{Event, Kind};
use sbx_base::progress::Progress;
use sbx_base::text::{count, some_of};
use sbx_sandbox::shares;
use sbx_workspace::changes::{Accepted, is_chosen};

/// Keep the agent's changes, of every run, so that diff and undo no longer cover them
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: NameAndPaths,
}

pub fn run(ui: &Ui, args: Args) -> Result<u8> {
    let sandbox = args.target.sandbox(ui, "accept")?;
    let name = &sandbox.name;
    crate::moved_folders::check_history(ui, &sandbox)?;
    let spec = sandbox.spec()?;
    let mut changes = shares::changes_to_edit(&sandbox, ui)?;
    let paths = super::undo::changed_paths(&args.target, &sandbox, &spec, &changes)?;
    let Accepted { files, has_git_changes } = changes.accept(&paths)?;
    let held = changes.held_in_order().into_iter().filter(|change| is_chosen(&change.path, &paths));
    let held = some_of(held.map(|change| Row::of(&spec, &changes, &change).name()), 5);
    if files > 0 || has_git_changes {
        let paths = Vec::from_iter(paths.iter().map(|path| path.to_string_lossy()));
        let event = Event::new(Kind::File, "accept").with("paths", paths).with("accepted", files);
        crate::audit_log::record(ui, Some(name), [event]);
        let in_git = if has_git_changes { ", and the agent's commits and other work in git" } else { "" };
        ui.line(format_args!("accepted {}{in_git}", count(files, "change")))?;
    } else if spec.clone.is_some() && held.is_none() {
        ui.notice(&format!("nothing to accept: the agent works in a clone, and `sbx merge {name}` takes its work"));
    } else if held.is_none() {
        ui.notice("nothing to accept");
    }
    if let Some(names) = held {
        ui.notice(&format!("still held, until `sbx apply {name}`: {names}"));
    }
    Ok(0)
}
