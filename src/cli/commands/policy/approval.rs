//! `sbx policy approval`.

use crate::{Ui, parse};
use anyhow::Result;
use sbx_base::error::{causes, hinted};
use sbx_packages::PackageName;
use sbx_sandbox::{Approval, Choice, Context, Name, Sandbox, client};
use serde_json::json;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List what was refused because no rule allows it
    #[command(alias = "list")]
    Ls {
        /// Only this sandbox [default: all]
        #[arg(value_parser = parse::<Name>)]
        name: Option<Name>,
        /// Print only the ids
        #[arg(short, long)]
        quiet: bool,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Approve or deny a refused request. The decision applies to the agent's next try
    Respond {
        /// The request's id, its host, or its package
        id: String,
        /// The decision
        #[arg(ignore_case = true, required_unless_present = "option")]
        answer: Option<Choice>,
        /// The decision, as a flag
        #[arg(long, value_name = "ANSWER", ignore_case = true, conflicts_with = "answer", hide_possible_values = true)]
        option: Option<Choice>,
    },
}

fn waiting(ctx: &Context<'_>, name: Option<Name>) -> Result<Vec<Approval>> {
    client::announce_change(&ctx.store);
    let sandboxes = name.map_or_else(|| ctx.store.list(), |name| Ok(vec![ctx.store.get(&name)?]))?;
    let of = |sandbox: &Sandbox| {
        let warn =
            |error: &anyhow::Error| ctx.progress.notice(&format!("{} is left out: {}", sandbox.name, causes(error)));
        client::approvals(ctx, sandbox).inspect_err(warn).unwrap_or_default()
    };
    Ok(sandboxes.iter().flat_map(of).collect())
}

pub fn run(ui: &Ui, ctx: &Context<'_>, args: Args) -> Result<()> {
    match args.command {
        Command::Ls { name, json: true, .. } => {
            let row = |Approval { id, sandbox, waiting }| {
                let to = waiting.wanted.destination;
                let (method, path) = waiting.wanted.request.unzip();
                let host = to.host.bare();
                let count = waiting.count;
                let last_seen = waiting.last_seen;
                json!({
                    "id": id,
                    "sandbox": sandbox.name,
                    "host": host,
                    "port": to.port,
                    "method": method,
                    "path": path,
                    "arguments": waiting.wanted.detail,
                    "package": waiting.wanted.package,
                    "count": count,
                    "last_seen": last_seen,
                })
            };
            ui.json(&Vec::from_iter(waiting(ctx, name)?.into_iter().map(row)))
        }
        Command::Ls { name, quiet: true, .. } => {
            waiting(ctx, name)?.iter().try_for_each(|approval| ui.line(&approval.id))
        }
        Command::Ls { name, .. } => {
            let row = |Approval { id, sandbox, waiting }| {
                [
                    id,
                    sandbox.name.to_string(),
                    waiting.wanted.to_string(),
                    waiting.count.to_string(),
                    waiting.last_seen.to_string(),
                ]
            };
            ui.table(["ID", "SANDBOX", "WANTS", "COUNT", "LAST SEEN"], waiting(ctx, name)?.into_iter().map(row))
        }
        Command::Respond { id, answer, option } => {
            let typed = id.trim().to_ascii_lowercase();
            let mut found = waiting(ctx, None)?;
            found.retain(|it| {
                if let Some(name) = &it.waiting.wanted.package {
                    return it.id == typed
                        || name.as_str() == typed
                        || typed.parse::<PackageName>().is_ok_and(|typed| typed.folded() == *name);
                }
                [it.id.clone(), it.waiting.wanted.destination.host.bare(), it.waiting.wanted.destination.to_string()]
                    .contains(&typed)
            });
            let ([approval], Some(choice)) = (&found[..], answer.or(option)) else {
                let problem = if found.is_empty() { "nothing waits" } else { "more than one request waits" };
                return Err(hinted(format!("{problem} as {id}"), "an id from `sbx policy approval ls`"));
            };
            client::answer_approval(ctx, approval, choice)?;
            let mut wanted = approval.waiting.wanted.clone();
            let name = &approval.sandbox.name;
            if matches!(choice, Choice::Sandbox | Choice::Always | Choice::Deny) {
                wanted.detail = wanted.detail.map(|_| "with any arguments".into());
            }
            ui.line(match choice {
                Choice::Once => format!("allow {wanted} once for {name}"),
                Choice::Sandbox => format!("allow {wanted} for {name}"),
                Choice::Always => format!("allow {wanted} for all sandboxes"),
                Choice::Deny => format!("deny {wanted} for {name}"),
                Choice::Dismiss => format!("dismissed {wanted}"),
            })
        }
    }
}
