//! `sbx policy approval`.

use crate::{Ui, parse};
use anyhow::Result;
use sbx_base::error::{causes, hinted};
use sbx_packages::PackageName;
use sbx_sandbox::{Approval, Choice, Context, Name, Sandbox, Scope, client};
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
    /// Approve or deny a refused request. If the request still waits, the decision applies to it
    Respond {
        /// The request's id, its host, or its package
        id: String,
        /// The decision
        #[arg(ignore_case = true, required_unless_present = "option")]
        answer: Option<Choice>,
        /// The decision, as a flag
        #[arg(long, value_name = "ANSWER", ignore_case = true, conflicts_with = "answer", hide_possible_values = true)]
        option: Option<Choice>,
        #[command(flatten)]
        scope: ScopeFlags,
    },
}

#[derive(clap::Args)]
#[group(multiple = false)]
struct ScopeFlags {
    /// Allow only reading the host: GET, HEAD and git's fetch [default: all that was asked]
    #[arg(long)]
    read_only: bool,
    /// Allow the group that covers the request, such as @docs
    #[arg(long)]
    group: bool,
    /// Like --read-only, if the request only reads
    #[arg(long)]
    as_needed: bool,
}

impl ScopeFlags {
    fn of(&self, approval: &Approval) -> Scope {
        match self {
            Self { read_only: true, .. } => Scope::Reading,
            Self { group: true, .. } => Scope::Group,
            Self { as_needed: true, .. } => approval.needed_scope(),
            _ => Scope::Everything,
        }
    }
}

/// What the `WANTS` column does not say.
fn notes(approval: &Approval) -> String {
    let request = approval.request().filter(|_| approval.waiting.wanted.is_for_host());
    let notes = [
        approval.is_waiting().then(|| "waiting now".into()),
        request.map(ToString::to_string),
        approval.group().map(|group| format!("in {group}, which --group allows")),
    ];
    Vec::from_iter(notes.into_iter().flatten()).join("; ")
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
            let row = |approval: Approval| {
                let first_request = approval.request().map(|it| {
                    json!({ "method": it.method, "path": it.path, "websocket": it.is_websocket, "reading": it.is_reading })
                });
                let group = approval.group().cloned();
                let Approval { id, sandbox, waiting, .. } = approval;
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
                    "waiting": waiting.is_held,
                    "first_request": first_request,
                    "group": group,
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
            let row = |approval: Approval| {
                let notes = notes(&approval);
                let Approval { id, sandbox, waiting, .. } = approval;
                [
                    id,
                    sandbox.name.to_string(),
                    waiting.wanted.to_string(),
                    waiting.count.to_string(),
                    waiting.last_seen.to_string(),
                    notes,
                ]
            };
            ui.table(
                ["ID", "SANDBOX", "WANTS", "COUNT", "LAST SEEN", "NOTES"],
                waiting(ctx, name)?.into_iter().map(row),
            )
        }
        Command::Respond { id, answer, option, scope } => {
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
            let scope = scope.of(approval);
            client::answer_approval(ctx, approval, choice, scope)?;
            let mut wanted = approval.waiting.wanted.clone();
            let name = &approval.sandbox.name;
            if matches!(choice, Choice::Sandbox | Choice::Project | Choice::Always | Choice::Deny) {
                wanted.detail = wanted.detail.map(|_| "with any arguments".into());
            }
            let allowed = match (scope, approval.group()) {
                (Scope::Group, Some(group)) => group.to_string(),
                (Scope::Reading, _) if wanted.is_for_host() => format!("reading {wanted}"),
                _ => wanted.to_string(),
            };
            ui.line(match choice {
                Choice::Once => format!("allow {allowed} once for {name}"),
                Choice::Sandbox => format!("allow {allowed} for {name}"),
                Choice::Project => format!("allow {allowed} for the project of {name}"),
                Choice::Always => format!("allow {allowed} for all sandboxes"),
                Choice::Deny => format!("deny {wanted} for {name}"),
                Choice::Dismiss => format!("dismissed {wanted}"),
            })
        }
    }
}
