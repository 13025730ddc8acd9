//! `sbx diff`.

use crate::change_report::{Row, clone_rows, warn_if_full, warn_if_repository_deleted, warn_of_secrets};
use crate::{Ui, parse, patch};
use anyhow::Result;
use sbx_base::progress::Progress;
use sbx_base::text::count;
use sbx_sandbox::model::changes;
use sbx_sandbox::{Context, Name, git};
use sbx_workspace::changes::Runs;

/// Show what the agent changed in its last run, and all that is held
#[derive(clap::Args)]
pub struct Args {
    /// The sandbox
    #[arg(value_parser = parse::<Name>)]
    name: Name,
    /// Only list the files
    #[arg(long, conflicts_with = "json")]
    stat: bool,
    /// Cover every run that is still kept
    #[arg(long)]
    all: bool,
    /// Cover this run
    #[arg(long, value_name = "NUMBER", conflicts_with = "all")]
    run: Option<u64>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(ui: &Ui, ctx: &Context<'_>, args: Args) -> Result<u8> {
    let sandbox = ctx.store.get_or_removed(&args.name)?;
    crate::moved_folders::check_history(ui, &sandbox)?;
    let spec = sandbox.spec()?;
    let is_brief = args.stat || args.json;
    let mut rows = Vec::new();
    if spec.clone.is_some() && sandbox.is_removed() {
        ui.notice(&format!(
            "{} was removed, so its clone is not shown (`sbx trash ls`, `git branch -r`)",
            sandbox.name
        ));
    } else if spec.clone.is_some() {
        sbx_sandbox::driver::while_running(ctx, &sandbox, || {
            rows = clone_rows(&sandbox, &spec)?;
            let patch = if is_brief { Vec::new() } else { git::clone_changes(&sandbox, &spec, &[])? };
            String::from_utf8_lossy(&patch).lines().try_for_each(|line| ui.line(line))
        })?;
    }
    let changes = changes::open(&sandbox)?;
    let latest = if args.all || args.run.is_some() { None } else { changes.last_run_with_changes(u64::MAX, &[]) };
    let runs = match args.run.or(latest) {
        Some(run) => Runs::One(super::undo::known_run(&changes, &args.name, run)?),
        None if args.all => Runs::All,
        None => Runs::Current,
    };
    if let Some(run) = latest.filter(|run| changes.run_to_undo() > Some(*run)) {
        ui.notice(&format!("this is {}; the runs after it changed nothing", super::undo::describe(&changes, run)));
    }
    let (in_git, listed): (Vec<_>, Vec<_>) = changes.list(runs).into_iter().partition(|change| change.is_in_git_folder);
    rows.extend(listed.iter().map(|change| Row::of(&spec, &changes, change)));
    warn_if_full(ui, &changes, &args.name);
    if args.json {
        ui.json(&rows)?;
        return Ok(0);
    }
    if args.stat {
        for row in &rows {
            ui.line(row.title())?;
        }
    } else {
        for (change, row) in listed.iter().zip(&rows[rows.len() - listed.len()..]) {
            patch::show(ui, &spec, &changes, change, row, &changes.contents(change))?;
        }
        warn_of_secrets(ui, &rows);
    }
    if !in_git.is_empty() {
        ui.notice(&format!("not listed: {} in git's own folders", count(in_git.len(), "changed file")));
        warn_if_repository_deleted(ui, &in_git);
    }
    Ok(0)
}
