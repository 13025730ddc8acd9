use crate::cli::{Ui, parse};
use crate::policy::Rule;
use crate::sandbox::{Environment, Name};
use anyhow::Result;

#[derive(clap::Args)]
pub struct Args {
    /// [default: the rules that all sandboxes share]
    #[arg(value_parser = parse::<Name>)]
    name: Option<Name>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn list(items: &[impl ToString]) -> String {
    if items.is_empty() { "any".into() } else { items.iter().map(ToString::to_string).collect::<Vec<_>>().join(",") }
}

pub fn run(ui: &Ui, environment: &Environment<'_>, args: Args) -> Result<()> {
    let rules = super::in_force(environment, args.name.as_ref())?.rules;
    if args.json {
        return ui.json(&serde_json::json!({ "rules": rules }));
    }
    let row = |rule: Rule| {
        [rule.effect.to_string(), rule.hosts.to_string(), rule.origin, list(&rule.methods), list(&rule.paths)]
    };
    ui.table(["EFFECT", "RESOURCE", "ORIGIN", "METHODS", "PATHS"], rules.into_iter().map(row))
}
