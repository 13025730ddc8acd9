//! `sbx packages`.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::Ui;
use crate::parse;
use sbx_audit::{Decision, Filter, Kind};
use sbx_base::progress::Progress;
use sbx_sandbox::Name;

/// List the packages that a sandbox has downloaded from npm, PyPI, cargo and apt
#[derive(clap::Args)]
pub struct Args {
    /// The sandbox, which may have been removed [default: this folder's]
    #[arg(value_parser = parse::<Name>)]
    name: Option<Name>,
    /// List those that it was refused instead
    #[arg(long)]
    refused: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize, Deserialize)]
struct Row {
    ecosystem: String,
    name: String,
    #[serde(rename(deserialize = "release"))]
    version: Option<String>,
    sha256: Option<String>,
    install_scripts: Option<bool>,
    /// Whether its hash matches the one that its registry lists.
    verified: Option<bool>,
    cached: Option<bool>,
    size: Option<u64>,
    published: Option<String>,
    file: Option<String>,
    host: String,
    time: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
}

pub fn run(ui: &Ui, args: Args) -> Result<u8> {
    let store = crate::store()?;
    let name = crate::default_name::or_here(ui, args.name.clone())?;
    let mut rows = BTreeMap::new();
    super::audit::prepare(&store, Some(&name))?;
    let filter =
        Filter { sandbox: Some(name.to_string()), kinds: vec![Kind::Lifecycle, Kind::Package], ..Filter::default() };
    store.audit.reader(filter).read(|record| {
        match serde_json::from_str::<Row>(&record.line) {
            // What came before was another sandbox of this name.
            _ if record.kind == Kind::Lifecycle && record.action == "create" => rows.clear(),
            Ok(row) if (record.decision != Decision::Allow) == args.refused => {
                rows.insert((row.ecosystem.clone(), row.name.clone(), row.version.clone(), row.sha256.clone()), row);
            }
            _ => {}
        }
        Ok(())
    })?;
    let is_empty = rows.is_empty();
    let rows = rows.into_values();
    let word = |known: Option<bool>| known.map_or("unknown", |is_so| if is_so { "yes" } else { "no" }).into();
    match args {
        Args { json: true, .. } => ui.json(&Vec::from_iter(rows))?,
        Args { refused, .. } if is_empty => {
            ui.notice(&format!("{name} has {} no package", if refused { "been refused" } else { "downloaded" }))
        }
        Args { refused: true, .. } => {
            let cells =
                |row: Row| [row.ecosystem, row.name, row.version.unwrap_or_default(), row.reason.unwrap_or_default()];
            ui.table(["ECOSYSTEM", "NAME", "VERSION", "REASON"], rows.map(cells))?
        }
        _ => {
            let cells = |row: Row| {
                let hash = row.sha256.unwrap_or_default().chars().take(12).collect();
                [
                    row.ecosystem,
                    row.name,
                    row.version.unwrap_or_default(),
                    word(row.install_scripts),
                    hash,
                    word(row.verified),
                    word(row.cached),
                ]
            };
            ui.table(["ECOSYSTEM", "NAME", "VERSION", "SCRIPTS", "SHA-256", "VERIFIED", "CACHED"], rows.map(cells))?
        }
    }
    Ok(0)
}
