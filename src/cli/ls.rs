use super::Ui;
use super::inspect::Description;
use crate::error::causes;
use crate::progress::Progress;
use anyhow::Result;

/// List the sandboxes
#[derive(clap::Args)]
pub struct Args {
    /// Print only their names
    #[arg(short, long, conflicts_with = "json")]
    quiet: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(ui: &Ui, args: Args) -> Result<u8> {
    let store = super::store()?;
    store.sweep();
    let sandboxes = store.list()?;
    if args.quiet {
        return sandboxes.iter().try_for_each(|sandbox| ui.line(&sandbox.name)).map(|()| 0);
    }
    let mut all = Vec::new();
    for sandbox in &sandboxes {
        match Description::of(sandbox, None) {
            Ok(description) => all.push(description),
            Err(_) if !sandbox.folder.exists() => {}
            Err(error) => ui.notice(&format!("cannot list {}: {}", sandbox.name, causes(&error))),
        }
    }
    if args.json {
        ui.json(&all)?;
    } else if sandboxes.is_empty() {
        ui.notice("no sandboxes yet: start one with `sbx run claude`");
    } else {
        let row = |it: Description| {
            [it.name.to_string(), it.agent, it.status.into(), it.mode.into(), it.workspaces.join(", ")]
        };
        ui.table(["SANDBOX", "AGENT", "STATUS", "MODE", "WORKSPACE"], all.into_iter().map(row))?;
    }
    Ok(0)
}
