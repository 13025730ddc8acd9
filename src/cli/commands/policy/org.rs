//! `sbx policy org`.

use std::path::PathBuf;

use anyhow::Result;

use crate::Ui;
use sbx_base::progress::Progress;
use sbx_policy::OrgPolicy;

#[derive(clap::Args)]
pub struct Args {
    /// Check and list this file instead, before it is installed
    file: Option<PathBuf>,
    /// Print the Cedar schema
    #[arg(long, conflicts_with_all = ["file", "json"])]
    schema: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(ui: &Ui, args: Args) -> Result<()> {
    if args.schema {
        return ui.line(OrgPolicy::SCHEMA.trim_end());
    }
    let org = args.file.as_deref().map_or_else(OrgPolicy::of_this_host, OrgPolicy::read)?;
    let rules = org.rules();
    if args.json {
        return ui.json(&serde_json::json!({ "in_force": org.is_set() && args.file.is_none(), "rules": rules }));
    } else if !org.is_set() {
        return ui.line(format_args!("no organisation governs sbx here: there is no {}", OrgPolicy::PATH));
    } else if rules.iter().all(|rule| rule.effect != "permit") {
        ui.notice(
            "it has no `permit`, so it refuses everything; begin it with `permit (principal, action, resource);`",
        );
    }
    ui.table(
        ["RULE", "EFFECT", "REASON"],
        rules.into_iter().map(|rule| [rule.id, rule.effect, rule.reason.unwrap_or_default()]),
    )
}
