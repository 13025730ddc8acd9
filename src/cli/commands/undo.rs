//! `sbx undo`.

use crate::Ui;
use crate::hunk_prompt::HunkPrompt;
use crate::name_and_paths::NameAndPaths;
use anyhow::Result;
use sbx_audit::{Event, Kind};
use sbx_base::error::hinted;
use sbx_base::progress::Progress;
use sbx_base::text::count;
use sbx_sandbox::{Name, Sandbox, Spec, shares};
use sbx_workspace::changes::{Changes, Conflict, Runs, Scope, Undone};
use std::path::{Path, PathBuf};

/// Undo the agent's last run, and keep what you have done since
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: NameAndPaths,
    /// Ask for each hunk, as `git add -p` does. Commits and held changes stay
    #[arg(short, long, conflicts_with = "force")]
    patch: bool,
    /// Undo every run that is still kept
    #[arg(long)]
    all: bool,
    /// Undo this run
    #[arg(long, value_name = "NUMBER", conflicts_with = "all")]
    run: Option<u64>,
    /// Undo even where your later change does not merge. `sbx history` keeps yours
    #[arg(short, long)]
    force: bool,
}

/// Of the paths that were left alone, this many are named.
const MAX_NAMED: usize = 20;

pub fn describe(changes: &Changes, run: u64) -> String {
    match changes.started(run).flatten() {
        Some(started) => format!("run {run} (of {started})"),
        None => format!("run {run}"),
    }
}

pub fn known_run(changes: &Changes, name: &Name, run: u64) -> Result<u64> {
    let kept = sbx_base::text::some_of(changes.runs_with_steps(&[]).iter().rev().map(ToString::to_string), 10);
    let hint = kept.map_or_else(|| format!("sbx history ls {name}"), |runs| format!("--run with one of {runs}"));
    changes.started(run).map(|_| run).ok_or_else(|| hinted(format!("{name} has no run {run}"), hint))
}

pub fn left_alone(spec: &Spec, left: &[(PathBuf, Conflict)]) -> String {
    let mut text = format!("left alone {}:", count(left.len(), "path"));
    for (path, why) in left.iter().take(MAX_NAMED) {
        text += &format!("\n  {:?}: {why}", spec.shorten(path));
    }
    if left.len() > MAX_NAMED {
        text += &format!("\n  and {} more", left.len() - MAX_NAMED);
    }
    text
}

/// The host's paths for those that were typed, at each of which there must be something to undo.
pub fn changed_paths(target: &NameAndPaths, sandbox: &Sandbox, spec: &Spec, changes: &Changes) -> Result<Vec<PathBuf>> {
    let name = &sandbox.name;
    let is_changed = |path: &Path| !changes.runs_with_steps(&[path.into()]).is_empty();
    target.locate_known(spec, is_changed).map_err(|path| match spec.clone {
        Some(_) => hinted(
            format!("{name} works in a clone, so it has changed nothing at your {}", path.display()),
            format!("sbx merge {name}, which takes its work"),
        ),
        None => hinted(
            format!("{name} has changed nothing at {}, or you have accepted that", path.display()),
            format!("sbx diff {name} --stat --all"),
        ),
    })
}

/// Goes through the runs, the newest first. Returns `None` if there was nothing to ask about.
fn undo_by_hunk(ui: &Ui, spec: &Spec, changes: &mut Changes, scope: &Scope) -> Result<Option<Undone>> {
    let mut prompt = HunkPrompt::new(ui, spec);
    let mut total = Undone::default();
    for run in changes.runs_with_steps(&scope.paths).into_iter().rev().filter(|run| scope.runs.contains(run)) {
        let listed = changes.selectable(run, &scope.paths)?;
        if listed.is_empty() || prompt.has_quit {
            continue;
        }
        ui.notice(&format!("the changes of {}", describe(changes, run)));
        let selection = prompt.select(changes, &listed)?;
        let mut undone = changes.undo_selection(run, selection, ui)?;
        total.restored += undone.restored;
        total.merged += undone.merged;
        total.left.append(&mut undone.left);
    }
    Ok(prompt.has_asked().then_some(total))
}

pub fn run(ui: &Ui, args: Args) -> Result<u8> {
    let store = crate::store()?;
    let sandbox = args.target.sandbox(ui, "undo")?;
    let name = &sandbox.name;
    crate::moved_folders::check_history(ui, &sandbox)?;
    let spec = sandbox.spec()?;
    let mut changes = shares::changes_to_edit(&sandbox, ui)?;
    let paths = changed_paths(&args.target, &sandbox, &spec, &changes)?;
    let run = match args.run {
        _ if args.all => None,
        Some(run) => Some(known_run(&changes, name, run)?),
        // To name a path is to ask for the last run that changed it.
        None if !paths.is_empty() => {
            changes.last_run_with_changes(u64::MAX, &paths).or(changes.runs_with_steps(&paths).pop_last())
        }
        // Each hunk is shown first, so this can go by what `diff` shows.
        None if args.patch => Some(*changes.range(Runs::Latest).end()),
        None => Some(changes.run_to_undo().unwrap_or(changes.recorder.event_log.run)),
    };
    let which = run.map_or("all runs".into(), |run| describe(&changes, run));
    let scope = Scope { runs: changes.range(run.map_or(Runs::All, Runs::One)), paths, force: args.force };
    let undone =
        if args.patch { undo_by_hunk(ui, &spec, &mut changes, &scope)? } else { Some(changes.undo(&scope, ui)?) };
    let Some(Undone { restored, merged, dropped, left }) = undone else {
        ui.notice(&format!(
            "{which} has no change to a file to ask about; `sbx undo {name}` covers commits and what is held"
        ));
        return Ok(0);
    };

    if restored + dropped > 0 {
        let paths = Vec::from_iter(scope.paths.iter().map(|path| path.to_string_lossy()));
        let event =
            Event::new(Kind::File, "undo").with("paths", paths).with("restored", restored).with("dropped", dropped);
        crate::audit_log::record(ui, Some(&sandbox.name), [event]);
        let held = if dropped > 0 { format!(", and dropped {}", count(dropped, "held one")) } else { String::new() };
        ui.line(format_args!("undid {} of {which}{held}", count(restored, "change")))?;
        if merged > 0 {
            ui.notice(&format!("your later edits to {} are still there", count(merged, "file")));
        }
        ui.notice(&format!("what was replaced is kept in `sbx history ls {name}`"));
    } else if left.is_empty() && args.patch {
        ui.notice("nothing was undone");
    } else if left.is_empty() {
        let earlier = run.and_then(|run| changes.last_run_with_changes(run, &scope.paths));
        ui.notice(&match earlier {
            Some(earlier) => format!(
                "nothing to undo: {which} changed nothing that is still there. To take back {}: sbx undo {name} --run {earlier}",
                describe(&changes, earlier)
            ),
            None if spec.clone.is_some() => "nothing to undo: the agent works in a clone, where git can undo its work".into(),
            None => "nothing to undo".into(),
        });
        if let Some(removed) = store.predecessor(&sandbox)?.filter(|it| earlier.is_none() && it.has_old_copies()) {
            let id = removed.id();
            ui.notice(&format!("an earlier {name} is in the trash. To take back its last run: sbx undo {id}"));
        }
    }
    if left.is_empty() {
        return Ok(0);
    }
    let again = format!("sbx undo {name}{}", run.map_or(" --all".into(), |run| format!(" --run {run}")));
    let hint = match &left {
        _ if left.iter().any(|(_, why)| matches!(why, Conflict::Failed(_))) => {
            format!("put that right, and then {again}")
        }
        _ if args.force => format!("sbx history ls {name}, for the versions that are kept"),
        _ if left.iter().any(|(_, why)| why.can_be_forced()) => {
            format!("{again} [PATH...] -f, or sbx history ls {name}")
        }
        _ => format!("{again} -f, to leave it at that"),
    };
    Err(hinted(format!("of {which}, {}", left_alone(&spec, &left)), hint))
}
