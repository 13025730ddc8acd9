use super::{Ui, parse, patch};
use crate::progress::Progress;
use crate::sandbox::{Environment, Name, Sandbox, Spec};
use crate::text::count;
use crate::workspace::changes::{Change, ChangeKind, Changes, Runs};
use crate::workspace::guard::Rules;
use anyhow::Result;
use serde::Serialize;

/// Show what the agent changed in its last run, and all that is held
#[derive(clap::Args)]
pub struct Args {
    #[arg(value_parser = parse::<Name>)]
    name: Name,
    /// Only list the files
    #[arg(long, conflicts_with = "json")]
    stat: bool,
    /// Cover every run that is still kept
    #[arg(long)]
    all: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
pub struct Row {
    pub path: String,
    change: ChangeKind,
    pub held: bool,
    pub flagged: bool,
}

impl Row {
    pub fn of(spec: &Spec, change: &Change) -> Self {
        Self {
            path: spec.shorten(&change.path).to_string_lossy().into(),
            change: change.kind,
            held: change.held,
            flagged: change.flagged,
        }
    }

    /// On one line, whatever the name holds.
    pub fn name(&self) -> String {
        if self.path.contains(char::is_control) { format!("{:?}", self.path) } else { self.path.clone() }
    }

    pub fn title(&self) -> String {
        let kind = match self.change {
            ChangeKind::Added => "added",
            ChangeKind::Modified => "modified",
            ChangeKind::Deleted => "deleted",
        };
        let mark = if self.held {
            "  [held]"
        } else if self.flagged {
            "  [flagged]"
        } else {
            ""
        };
        format!("{kind:9}{}{mark}", self.name())
    }
}

/// What differs in the guest's clone from the commit that it began with. The guest is the only witness to that.
pub fn clone_rows(sandbox: &Sandbox, spec: &Spec) -> Result<Vec<Row>> {
    let listing = sandbox.clone_changes(spec, &["--name-status", "-z"])?;
    let (fields, rules) =
        (Vec::from_iter(listing.split(|byte| *byte == 0).map(String::from_utf8_lossy)), Rules::of(spec.guard.clone()));
    let row = |[status, path]: &[std::borrow::Cow<'_, str>; 2]| {
        let change = [("A", ChangeKind::Added), ("D", ChangeKind::Deleted)]
            .iter()
            .find(|(letter, _)| status == letter)
            .map_or(ChangeKind::Modified, |(_, kind)| *kind);
        Row {
            path: path.to_string(),
            change,
            held: false,
            flagged: change != ChangeKind::Deleted && rules.flags_name(path),
        }
    };
    Ok(fields.as_chunks().0.iter().map(row).collect())
}

pub fn warn_if_repository_deleted(ui: &Ui, changes: &[Change]) {
    for change in
        changes.iter().filter(|change| change.kind == ChangeKind::Deleted && change.path.ends_with(".git/HEAD"))
    {
        ui.notice(&format!(
            "the git repository {} was deleted; `sbx undo` puts it back",
            change.path.with_file_name("").display()
        ));
    }
}

pub fn warn_if_full(ui: &Ui, changes: &Changes, name: &Name) {
    if changes.journal.ledger.is_full {
        let limit = changes.journal.rules.survey.settings.undo_limit;
        ui.notice(&format!("changes were refused (\"Disk quota exceeded\"), because undo keeps at most {limit} of a run; to raise that: sbx create {name} --undo-limit SIZE"));
    }
}

pub fn run(ui: &Ui, environment: &Environment<'_>, args: Args) -> Result<u8> {
    let sandbox = environment.store.get(&args.name)?;
    let (spec, is_brief, mut rows) = (sandbox.spec()?, args.stat || args.json, Vec::new());
    if spec.clone.is_some() {
        environment.while_running(&sandbox, || match is_brief {
            true => clone_rows(&sandbox, &spec).map(|found| rows = found),
            false => {
                String::from_utf8_lossy(&sandbox.clone_changes(&spec, &[])?).lines().try_for_each(|line| ui.line(line))
            }
        })?;
    }
    let changes = sandbox.changes()?;
    let (in_git, listed): (Vec<_>, Vec<_>) = changes
        .list(if args.all { Runs::All } else { Runs::Latest })?
        .into_iter()
        .partition(|change| change.is_in_git_folder);
    rows.extend(listed.iter().map(|change| Row::of(&spec, change)));
    warn_if_full(ui, &changes, &args.name);
    if args.json {
        return ui.json(&rows).map(|()| 0);
    }
    if args.stat {
        rows.iter().try_for_each(|row| ui.line(row.title()))?;
    } else {
        listed.iter().try_for_each(|change| patch::show(ui, &Row::of(&spec, change), &changes.contents(change)))?;
    }
    if !in_git.is_empty() {
        ui.notice(&format!("not listed: {} in git's own folders", count(in_git.len(), "changed file")));
        warn_if_repository_deleted(ui, &in_git);
    }
    Ok(0)
}
