use super::inspect::Description;
use crate::Ui;
use anyhow::Result;
use sbx_base::error::causes;
use sbx_base::progress::Progress;
use sbx_sandbox::removal;

/// List the sandboxes
#[derive(clap::Args)]
pub struct Args {
    /// Print only their names
    #[arg(short, long, conflicts_with = "json")]
    quiet: bool,
    /// Only those with this label
    #[arg(long, value_name = "KEY[=VALUE]", value_parser = label)]
    label: Vec<(String, String)>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn label(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').unwrap_or((text, ""));
    let is_usable = !key.trim().is_empty() && text.len() <= 1024;
    is_usable.then(|| (key.trim().into(), value.into())).ok_or("a label is KEY=VALUE, of up to 1024 bytes".into())
}

/// What someone who left it running wants to know.
fn news(it: &Description) -> String {
    let run =
        it.detached.as_ref().map(|_| it.exit_status.map_or("at work".into(), |status| format!("exited {status}")));
    let limits = it.limits_reached.iter().map(|limit| format!("reached its {limit:?} limit").to_lowercase());
    let approvals = (it.approvals_waiting > 0)
        .then(|| format!("{} waiting", sbx_base::text::count(it.approvals_waiting, "approval")));
    let crash = it.unclean_stop.as_ref().map(|_| "stopped uncleanly".to_owned());
    let moved = (!it.moved.is_empty()).then(|| "folder moved or replaced".to_owned());
    Vec::from_iter(moved.into_iter().chain(crash).chain(run).chain(limits).chain(approvals)).join(", ")
}

pub fn run(ui: &Ui, args: Args) -> Result<u8> {
    let store = crate::store()?;
    removal::sweep(&store);
    let (mut sandboxes, ctx) = (store.list()?, sbx_sandbox::Context::load(crate::env(), ui).ok());
    for (key, wanted) in &args.label {
        sandboxes.retain(|sandbox| {
            sandbox
                .spec()
                .is_ok_and(|spec| spec.labels.get(key).is_some_and(|value| wanted.is_empty() || value == wanted))
        });
    }
    if args.quiet {
        return sandboxes.iter().try_for_each(|sandbox| ui.line(&sandbox.name)).map(|()| 0);
    }
    let mut all = Vec::new();
    for sandbox in &sandboxes {
        match Description::of(sandbox, None, ctx.as_ref()) {
            Ok(description) => all.push(description),
            Err(_) if !sandbox.folder.exists() => {}
            Err(error) => ui.notice(&format!("cannot list {}: {}", sandbox.name, causes(&error))),
        }
    }
    if args.json {
        ui.json(&all)?;
    } else if sandboxes.is_empty() && args.label.is_empty() {
        ui.notice("no sandboxes yet: start one with `sbx run claude`");
    } else {
        let row = |it: Description| {
            [
                it.name.to_string(),
                it.agent.clone(),
                it.status.into(),
                it.mode.into(),
                it.workspaces.join(", "),
                news(&it),
            ]
        };
        ui.table(["SANDBOX", "AGENT", "STATUS", "MODE", "WORKSPACE", "NEWS"], all.into_iter().map(row))?;
    }
    Ok(0)
}
