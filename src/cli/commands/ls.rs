//! `sbx ls`.

use super::inspect::Description;
use crate::Ui;
use crate::overview::Overview;
use anyhow::Result;
use sbx_base::error::causes;
use sbx_base::progress::Progress;
use sbx_sandbox::model::activity::Heads;
use sbx_sandbox::{Sandbox, removal};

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
    if key.trim().is_empty() || text.len() > 1024 {
        return Err("a label is KEY=VALUE, of up to 1024 bytes".into());
    }
    Ok((key.trim().into(), value.into()))
}

/// What someone who left it running wants to know.
fn news(it: &Overview) -> String {
    let mut notes = vec![it.doing()];
    if !it.moved.is_empty() {
        notes.push("folder moved or replaced".to_owned());
    }
    if it.unclean_stop.is_some() {
        notes.push("stopped uncleanly".to_owned());
    }
    for service in &it.keys_rejected {
        notes.push(format!("{service} rejects its key"));
    }
    for limit in &it.limits_reached {
        notes.push(format!("reached its {limit:?} limit").to_lowercase());
    }
    if !it.approvals.is_empty() {
        notes.push(format!("{} waiting", sbx_base::text::count(it.approvals.len(), "approval")));
    }
    notes.join(", ")
}

/// A sandbox that cannot be read is reported and left out.
pub fn describe_each<T>(
    ui: &Ui,
    sandboxes: &[Sandbox],
    describe: impl Fn(&Sandbox, &mut Heads) -> Result<T>,
) -> Vec<T> {
    let (mut all, mut heads) = (Vec::new(), Heads::default());
    for sandbox in sandboxes {
        match describe(sandbox, &mut heads) {
            Ok(description) => all.push(description),
            Err(_) if !sandbox.folder.exists() => {}
            Err(error) => ui.notice(&format!("cannot list {}: {}", sandbox.name, causes(&error))),
        }
    }
    all
}

pub fn run(ui: &Ui, args: Args) -> Result<u8> {
    let store = crate::store()?;
    removal::sweep(&store);
    let mut sandboxes = store.list()?;
    // Broken settings only leave the approvals uncounted.
    let ctx = sbx_sandbox::Context::load(crate::env(), ui).ok();
    for (key, wanted) in &args.label {
        sandboxes.retain(|sandbox| {
            sandbox
                .spec()
                .is_ok_and(|spec| spec.labels.get(key).is_some_and(|value| wanted.is_empty() || value == wanted))
        });
    }
    if args.quiet {
        for sandbox in &sandboxes {
            ui.line(&sandbox.name)?;
        }
        return Ok(0);
    }
    if args.json {
        ui.json(&describe_each(ui, &sandboxes, |sandbox, heads| Description::of(sandbox, None, ctx.as_ref(), heads)))?;
    } else if sandboxes.is_empty() && args.label.is_empty() {
        ui.notice("no sandboxes yet: start one with `sbx run claude`");
    } else {
        let all = describe_each(ui, &sandboxes, |sandbox, heads| {
            Overview::of(sandbox, &sandbox.spec()?, ctx.as_ref(), heads)
        });
        let row = |it: Overview| {
            [
                it.name.to_string(),
                it.agent.clone(),
                it.status.into(),
                if it.is_untrusted { "untrusted" } else { it.mode }.into(),
                it.workspaces.join(", "),
                it.branch_with_commits(),
                news(&it),
                it.short_task(),
            ]
        };
        ui.table(
            ["SANDBOX", "AGENT", "STATUS", "MODE", "WORKSPACE", "BRANCH", "ACTIVITY", "TASK"],
            all.into_iter().map(row),
        )?;
    }
    Ok(0)
}
