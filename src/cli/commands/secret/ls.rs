//! `sbx secret ls`.

use crate::{Ui, parse};
use anyhow::Result;
use sbx_base::time::Timestamp;
use sbx_net::{Method, PathGlob, Pattern};
use sbx_sandbox::{Context, Name};
use sbx_secrets::{Service, Store};
use serde::Serialize;

#[derive(clap::Args)]
pub struct Args {
    /// Only this sandbox's own, and those for all
    #[arg(long, value_name = "NAME", value_parser = parse::<Name>)]
    sandbox: Option<Name>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Row {
    name: String,
    /// Absent for a custom secret, which has the next two instead.
    service: Option<String>,
    env: Option<String>,
    placeholder: Option<String>,
    sandbox: Option<Name>,
    hosts: Vec<Pattern>,
    methods: Vec<Method>,
    paths: Vec<PathGlob>,
    stored_in: &'static str,
    expires_at: Option<Timestamp>,
    max_requests: Option<u64>,
    requests: Option<u64>,
}

fn words(items: &[impl ToString]) -> String {
    Vec::from_iter(items.iter().map(ToString::to_string)).join(",")
}

pub fn run(ui: &Ui, ctx: &Context<'_>, args: Args) -> Result<()> {
    let sandboxes = args.sandbox.map_or_else(|| ctx.store.list(), |name| Ok(vec![ctx.store.get(&name)?]))?;
    let own = sandboxes.into_iter().map(|sandbox| (Some(sandbox.name), sandbox.folder));
    let mut rows = Vec::new();
    for (sandbox, folder) in [(None, ctx.home.state.clone())].into_iter().chain(own) {
        for (name, record) in Store::open(&folder)?.secrets {
            let custom = record.custom.as_ref();
            let usual = Service::find(&name).map(|service| service.hosts.clone());
            rows.push(Row {
                service: custom.is_none().then(|| name.clone()),
                env: custom.map(|custom| custom.env.clone()),
                placeholder: custom.map(|custom| custom.placeholder.clone()),
                sandbox: sandbox.clone(),
                hosts: custom.map_or(usual.unwrap_or_default(), |custom| custom.hosts.clone()),
                stored_in: record.value.place(),
                expires_at: record.expires,
                max_requests: record.max_requests,
                requests: record.budget(&folder).map(|budget| budget.spent()).transpose()?,
                methods: record.methods,
                paths: record.paths,
                name,
            });
        }
    }
    if args.json {
        return ui.json(&rows);
    }
    let cells = |row: Row| {
        let time = row.expires_at.map(|end| if end.has_passed() { "expired".into() } else { format!("until {end}") });
        let budget = row.requests.zip(row.max_requests).map(|(spent, most)| format!("{spent} of {most} requests used"));
        let limits = [words(&row.methods), words(&row.paths)]
            .into_iter()
            .chain(time)
            .chain(budget)
            .filter(|limit| !limit.is_empty());
        let scope = row.sandbox.map_or("(global)".into(), |name| name.to_string());
        [row.name, scope, row.stored_in.into(), words(&row.hosts), Vec::from_iter(limits).join(", ")]
    };
    ui.table(["NAME", "SCOPE", "FROM", "HOSTS", "LIMITS"], rows.into_iter().map(cells))
}
