//! `sbx apply`.

use crate::change_report::Row;
use crate::name_and_paths::NameAndPaths;
use crate::{Ui, patch};
use anyhow::{Context, Result};
use sbx_audit::{Decision, Event, Kind};
use sbx_base::error::hinted;
use sbx_base::progress::Progress;
use sbx_base::text::some_of;
use sbx_sandbox::model::changes;
use sbx_sandbox::{Sandbox, Spec, shares};
use sbx_workspace::changes::{Applied, Change, Changes, Conflict, Shown, is_chosen};

/// Merge held changes and commits into your folder, after showing them
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: NameAndPaths,
    /// Do not ask
    #[arg(short, long, short_alias = 'y', alias = "yes")]
    force: bool,
    /// Where you have changed a file meanwhile and the two do not merge, take the agent's. `sbx history` keeps yours
    #[arg(long)]
    overwrite: bool,
}

fn question(spec: &Spec, changes: &Changes, change: &Change, row: &Row, shown: Option<&Shown>) -> String {
    if changes.is_of_commits(change) {
        return format!("Move {} to these commits? The host may run the files that they were held for.", row.name());
    }
    let run = shown.map(|shown| changes.newly_run(change, shown)).unwrap_or_default();
    match some_of(run.iter().map(|path| format!("{:?}", spec.shorten(path))), 5) {
        Some(names) => {
            format!("Apply {}? The host may run it, and with it {names}, which you have not committed.", row.name())
        }
        None => format!("Apply {}? The host may run it.", row.name()),
    }
}

/// For when an agent exits. Until its commits are applied, the user's git shows them as uncommitted changes.
pub fn prompt_for_held_commits(ui: &Ui, sandbox: &Sandbox) -> Result<()> {
    let changes = changes::open(sandbox)?;
    let has_commits = changes.held_in_order().iter().any(|change| changes.is_of_commits(change));
    drop(changes);
    if has_commits && ui.confirm("The agent's commits wait for a held file. Review that now?") == Some(true) {
        apply(ui, sandbox, &Args { target: NameAndPaths::default(), force: false, overwrite: false })?;
    }
    Ok(())
}

pub fn run(ui: &Ui, args: Args) -> Result<u8> {
    let sandbox = args.target.sandbox(ui, "apply")?;
    crate::moved_folders::check_history(ui, &sandbox)?;
    apply(ui, &sandbox, &args)
}

fn apply(ui: &Ui, sandbox: &Sandbox, args: &Args) -> Result<u8> {
    let name = &sandbox.name;
    let spec = sandbox.spec()?;
    let mut changes = shares::changes_to_edit(sandbox, ui)?;
    let mut held = changes.held_in_order();
    if held.is_empty() && spec.clone.is_some() && !sandbox.is_removed() {
        ui.notice(&format!("nothing is held: {name} works in a clone, and `sbx merge {name}` takes its work"));
        return Ok(u8::from(args.target.typed().next().is_some()));
    }
    let paths = args.target.locate_known(&spec, |path| held.iter().any(|change| change.path.starts_with(path)));
    let paths = paths
        .map_err(|path| hinted(format!("nothing is held at {}", path.display()), format!("sbx diff {name} --stat")))?;
    let commits =
        Vec::from_iter(held.iter().filter(|change| changes.is_of_commits(change)).map(|change| change.path.clone()));
    held.retain(|change| is_chosen(&change.path, &paths));
    if held.is_empty() {
        ui.notice("nothing is held");
    }
    let mut is_unasked = false;
    let mut refused = Vec::new();
    for listed in held {
        let Some(change) = &changes.as_held_now(listed) else { continue };
        let row = Row::of(&spec, &changes, change);
        let edits = changes.contents(change);
        patch::show(ui, |out| patch::write_inert(out, &spec, &changes, change, &row, &edits))?;
        let shown = edits.last().and_then(|[_, ours]| ours.as_ref());
        let answer = if args.force { Some(true) } else { ui.confirm(&question(&spec, &changes, change, &row, shown)) };
        is_unasked |= answer.is_none();
        if answer != Some(true) {
            continue;
        }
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
        crate::audit_log::record(ui, Some(&sandbox.name), [event]);
        ui.notice(&format!("applied {}{how}", row.name()));
    }
    for path in commits.iter().filter(|path| changes.held_at(path).is_none()) {
        ui.notice(&format!("{} has the agent's commits now", spec.shorten(path).display()));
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
    let way = if refused.iter().all(|(_, why)| why.can_be_forced()) {
        format!("sbx apply {name} PATH --overwrite takes the agent's")
    } else if refused.iter().all(|(_, why)| matches!(why, Conflict::Diverged(..))) {
        "`git merge` or `git cherry-pick` takes them".into()
    } else {
        "move yours aside and apply again".into()
    };
    Err(hinted(super::undo::left_alone(&spec, &refused), format!("{way}, or sbx undo {name} PATH drops the agent's")))
}
