//! `sbx policy ls`.

use crate::{Ui, parse};
use anyhow::Result;
use sbx_base::progress::Progress;
use sbx_policy::Rule;
use sbx_sandbox::{Context, Name};

#[derive(clap::Args)]
pub struct Args {
    /// The sandbox whose rules to list [default: a new sandbox in this folder]
    #[arg(value_parser = parse::<Name>)]
    name: Option<Name>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn list(items: &[impl ToString]) -> String {
    if items.is_empty() { "any".into() } else { items.iter().map(ToString::to_string).collect::<Vec<_>>().join(",") }
}

pub fn run(ui: &Ui, ctx: &Context<'_>, args: Args) -> Result<()> {
    let policy = super::in_force(ctx, args.name.as_ref())?;
    let rules = policy.rules();
    if args.json {
        return ui.json(
            &serde_json::json!({ "rules": rules, "packages": policy.packages, "organisation": policy.org.rules() }),
        );
    }
    let row = |rule: &Rule| {
        let condition = rule.condition.iter().map(|condition| format!("for {condition}"));
        let terms = condition
            .chain(rule.handler.iter().map(|url| format!("through {url}")))
            .chain(rule.expires.map(|end| format!("until {end}")));
        [
            rule.effect.to_string(),
            rule.hosts.to_string(),
            rule.origin.clone(),
            list(&rule.methods),
            list(&rule.paths),
            Vec::from_iter(terms).join(", "),
        ]
    };
    ui.table(["EFFECT", "RESOURCE", "ORIGIN", "METHODS", "PATHS", "TERMS"], rules.iter().map(row))?;
    for line in policy.packages.describe() {
        ui.line(line)?;
    }
    if policy.org.is_set() {
        ui.notice("your organisation's rules bound these: `sbx policy org`");
    }
    Ok(())
}
