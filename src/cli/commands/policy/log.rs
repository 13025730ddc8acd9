//! `sbx policy log`.

use crate::{Ui, parse};
use anyhow::Result;
use sbx_proxy::Tally;
use sbx_sandbox::{Context, Name, client};
use serde::Serialize;

#[derive(clap::Args)]
pub struct Args {
    /// Only this sandbox [default: all, and those removed lately]
    #[arg(value_parser = parse::<Name>)]
    name: Option<Name>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Row {
    sandbox: Name,
    #[serde(flatten)]
    tally: Tally,
}

pub fn run(ui: &Ui, ctx: &Context<'_>, args: Args) -> Result<()> {
    let mut allowed = Vec::new();
    let mut blocked = Vec::new();
    for name in args.name.map_or_else(|| ctx.store.logged_names(), |name| Ok(vec![name]))? {
        if let Some(status) = ctx.store.find(&name).and_then(|sandbox| client::status(&sandbox)) {
            status.warn(&name, ui);
        }
        let log = client::read_network_log(&ctx.store, &name)?;
        let row = |tally| Row { sandbox: name.clone(), tally };
        allowed.extend(log.allowed.into_iter().map(row));
        blocked.extend(log.blocked.into_iter().map(row));
    }
    for rows in [&mut allowed, &mut blocked] {
        rows.sort_by(|a, b| b.tally.last_seen.cmp(&a.tally.last_seen));
    }
    if args.json {
        return ui.json(&serde_json::json!({ "allowed": allowed, "blocked": blocked }));
    }
    for (title, rows) in [("Blocked requests:", blocked), ("\nAllowed requests:", allowed)] {
        ui.line(title)?;
        let cells = |Row { sandbox, tally }| {
            [
                sandbox.to_string(),
                if tally.port == 0 { tally.host } else { format!("{}:{}", tally.host, tally.port) },
                tally.count.to_string(),
                tally.last_seen,
                tally.reason,
            ]
        };
        if rows.is_empty() {
            ui.line("none")?;
        } else {
            ui.table(["SANDBOX", "HOST", "COUNT", "LAST SEEN", "REASON"], rows.into_iter().map(cells))?;
        }
    }
    Ok(())
}
