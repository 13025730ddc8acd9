//! `sbx status`.

use super::ls::describe_each;
use crate::Ui;
use crate::change_report::held_names;
use crate::overview::Overview;
use anyhow::Result;
use sbx_base::progress::Progress;
use sbx_base::text::some_of;
use sbx_sandbox::create::here::sandboxes_here;
use sbx_sandbox::model::activity::Activity;
use sbx_sandbox::{Approval, Context, Sandbox};
use serde::Serialize;

/// Of the hosts or files in one line.
const MAX_NAMED: usize = 3;

/// Show this folder's sandboxes, and what waits for you
#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Status {
    #[serde(flatten)]
    overview: Overview,
    /// What waits for the user, the most urgent first.
    needs: Vec<Need>,
}

#[derive(Serialize)]
struct Need {
    what: String,
    command: String,
}

/// A write is named, since a yes to it allows more than reading.
fn wanted(approval: &Approval) -> String {
    let wanted = &approval.waiting.wanted;
    match approval.request().filter(|request| wanted.is_for_host() && !request.is_reading) {
        Some(request) => format!("{wanted} ({request})"),
        None => wanted.to_string(),
    }
}

fn needs(sandbox: &Sandbox, overview: &Overview) -> Vec<Need> {
    let name = &sandbox.name;
    let mut needs = Vec::new();
    let mut add = |what: String, command: String| needs.push(Need { what, command });
    let (waiting, refused): (Vec<_>, Vec<_>) = overview.approvals.iter().partition(|approval| approval.is_waiting());
    if overview.activity == Activity::Waiting && waiting.is_empty() {
        add("asks you something".into(), format!("sbx attach {name}"));
    }
    for (verb, approvals) in [("waits for", waiting), ("was refused", refused)] {
        let Some(hosts) = some_of(approvals.iter().copied().map(wanted), MAX_NAMED) else {
            continue;
        };
        let command = match approvals[..] {
            [only] => format!("sbx policy approval respond {} sandbox --as-needed", only.id),
            _ => format!("sbx policy approval ls {name}"),
        };
        add(format!("{verb} {hosts}"), command);
    }
    for service in &overview.keys_rejected {
        add(format!("has a key that {service} rejects"), format!("sbx secret set {service}"));
    }
    // A sandbox whose folder has gone is still listed.
    if let Some(names) = some_of(held_names(sandbox).unwrap_or_default(), MAX_NAMED) {
        add(format!("holds {names}"), format!("sbx apply {name}"));
    }
    if overview.mode == "clone" && overview.has_run && matches!(overview.activity, Activity::Idle | Activity::Exited) {
        let take = if overview.is_of_url { format!("sbx fetch {name}") } else { format!("sbx merge {name} --rm") };
        match overview.exit_status.filter(|status| *status != 0 && overview.activity == Activity::Exited) {
            Some(_) => add("has failed".into(), format!("sbx logs {name}")),
            None if overview.has_nothing_to_merge => add("has nothing to merge".into(), format!("sbx rm {name}")),
            None => add("is done".into(), take),
        }
    }
    needs
}

pub fn run(ui: &Ui, ctx: &Context<'_>, args: Args) -> Result<u8> {
    let mut all = describe_each(ui, &sandboxes_here(ctx)?, |sandbox, heads| {
        let overview = Overview::of(sandbox, &sandbox.spec()?, Some(ctx), heads)?;
        Ok(Status { needs: needs(sandbox, &overview), overview })
    });
    if args.json {
        ui.json(&all)?;
        return Ok(0);
    }
    if all.is_empty() {
        ui.notice("this folder has no sandbox: `sbx run claude` starts one, and `sbx ls` lists the others");
        return Ok(0);
    }
    let row = |Status { overview: it, .. }: &Status| {
        let commits = it.commits.map(|commits| commits.to_string()).unwrap_or_default();
        [
            it.name.to_string(),
            it.status.into(),
            it.doing(),
            it.branch.clone().unwrap_or_default(),
            commits,
            it.short_task(),
        ]
    };
    ui.table(["SANDBOX", "STATUS", "ACTIVITY", "BRANCH", "COMMITS", "TASK"], all.iter().map(row))?;
    all.sort_by_key(|status| status.overview.activity != Activity::Waiting);
    let needs = all.iter().flat_map(|status| status.needs.iter().map(|need| (&status.overview.name, need)));
    for (index, (name, Need { what, command })) in needs.enumerate() {
        let what = what.replace(['\n', '\t'], " ");
        ui.line(format!("{}{name} {what}: {command}", if index == 0 { "\n" } else { "" }))?;
    }
    Ok(0)
}
