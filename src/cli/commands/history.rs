//! `sbx history`.

use crate::name_and_paths::NameAndPaths;
use crate::{Ui, default_name, parse};
use anyhow::Result;
use sbx_audit::{Event, Kind};
use sbx_base::error::hinted;
use sbx_base::progress::Progress;
use sbx_base::time::Timestamp;
use sbx_sandbox::model::changes;
use sbx_sandbox::{Name, Spec, shares};
use sbx_workspace::changes::{KeptVersion, ReplacedBy};
use serde::Serialize;
use std::path::{Path, PathBuf};

/// List and bring back the versions of your files that the agent, `undo` or `apply` replaced
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the versions that are kept
    #[command(alias = "list")]
    Ls {
        #[command(flatten)]
        target: NameAndPaths,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Put a version back. What it replaces is kept as a version too
    #[command(allow_missing_positional = true)]
    Restore {
        /// The sandbox, which may have been removed [default: this folder's]
        #[arg(value_parser = parse::<Name>)]
        name: Option<Name>,
        /// The version, as `sbx history ls` lists it
        id: String,
        /// Write it to this new file instead
        #[arg(long, value_name = "FILE")]
        to: Option<PathBuf>,
    },
}

#[derive(Serialize)]
struct Row {
    id: String,
    path: String,
    run: u64,
    replaced: Timestamp,
    by: ReplacedBy,
    bytes: u64,
    /// Set if only the end of the file is kept, from there on.
    offset: Option<u64>,
    /// Of a git ref.
    value: Option<String>,
}

impl Row {
    fn of(spec: &Spec, version: &KeptVersion) -> Self {
        Self {
            id: version.id.clone(),
            path: spec.shorten(&version.path).to_string_lossy().into(),
            run: version.run,
            replaced: version.time,
            by: version.replaced_by,
            bytes: version.bytes,
            offset: version.offset,
            value: version.ref_value().map(Into::into),
        }
    }

    fn cells(self) -> [String; 6] {
        let by = match self.by {
            ReplacedBy::Agent => "the agent",
            ReplacedBy::Command => "undo or restore",
            ReplacedBy::Dropped => "(it was held)",
        };
        let note = match (self.value, self.offset) {
            (Some(value), _) => format!(" = {value}"),
            (_, Some(offset)) => format!(" (from byte {offset} on)"),
            _ => String::new(),
        };
        [self.id, self.run.to_string(), self.replaced.to_string(), by.into(), self.bytes.to_string(), self.path + &note]
    }
}

fn list(ui: &Ui, target: &NameAndPaths, json: bool) -> Result<()> {
    let sandbox = target.sandbox(ui, "history ls")?;
    let name = &sandbox.name;
    let spec = sandbox.spec()?;
    let changes = changes::open(&sandbox)?;
    let paths = target.locate_known(&spec, |path| !changes.versions(&[path.into()]).is_empty());
    let paths = paths.map_err(|path| {
        hinted(format!("{name} keeps no version of {}", path.display()), format!("sbx history ls {name}"))
    })?;
    let rows = Vec::from_iter(changes.versions(&paths).iter().map(|version| Row::of(&spec, version)));
    if json {
        return ui.json(&rows);
    }
    ui.table(["ID", "RUN", "REPLACED", "BY", "BYTES", "PATH"], rows.into_iter().map(Row::cells))
}

fn restore(ui: &Ui, name: &Name, id: &str, to: Option<&Path>) -> Result<()> {
    let sandbox = crate::store()?.get_or_removed(name)?;
    let spec = sandbox.spec()?;
    if to.is_none() {
        crate::moved_folders::check_history(ui, &sandbox)?;
    }
    let mut changes = if to.is_some() { changes::open(&sandbox)? } else { shares::changes_to_edit(&sandbox, ui)? };
    let version = changes.versions(&[]).into_iter().find(|version| version.id.eq_ignore_ascii_case(id.trim()));
    let version =
        version.ok_or_else(|| hinted(format!("{name} keeps no version {id:?}"), format!("sbx history ls {name}")))?;
    if let Some(file) = to {
        return changes.export(&version, file, ui);
    }
    let shown = spec.shorten(&version.path);
    if let Some(conflict) = changes.restore(&version, ui)? {
        return Err(hinted(
            format!("cannot restore {shown:?}: {conflict}"),
            format!("sbx history restore {name} {} --to FILE", version.id),
        ));
    }
    crate::audit_log::record(
        ui,
        Some(&sandbox.name),
        [Event::new(Kind::File, "restore").with("path", version.path.to_string_lossy())],
    );
    ui.notice(&format!("restored {shown:?}"));
    Ok(())
}

pub fn run(ui: &Ui, args: Args) -> Result<u8> {
    match args.command {
        Command::Ls { target, json } => list(ui, &target, json)?,
        Command::Restore { name, id, to } => restore(ui, &default_name::or_here(ui, name)?, &id, to.as_deref())?,
    }
    Ok(0)
}
