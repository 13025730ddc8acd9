//! `sbx policy check`.

use crate::{Ui, parse};
use anyhow::Result;
use sbx_base::error::hinted;
use sbx_net::{Destination, Method};
use sbx_policy::Request;
use sbx_sandbox::{Context, Name};
use url::{Position, Url};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Subject {
    Network,
    Http,
    Package,
}

#[derive(clap::Args)]
pub struct Args {
    /// What to check
    subject: Subject,
    /// For network, HOST[:PORT], where the port defaults to 443. For http, a URL. For package, ECOSYSTEM:NAME[@VERSION]
    target: String,
    /// The request's method, for http
    #[arg(long, default_value = "GET", value_parser = parse::<Method>)]
    method: Method,
    /// For this sandbox [default: a new one in this folder]
    #[arg(long, value_name = "NAME", value_parser = parse::<Name>)]
    sandbox: Option<Name>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(ui: &Ui, ctx: &Context<'_>, args: Args) -> Result<u8> {
    let policy = super::in_force(ctx, args.sandbox.as_ref())?;
    let url = Url::parse(&args.target).ok().and_then(|url| Some((Destination::of_url(&url)?, url)));
    let (target, verdict) = match (args.subject, url) {
        (Subject::Network, url) => {
            let destination =
                url.map_or_else(|| Destination::parse(args.target.trim(), 443), |(destination, _)| Ok(destination))?;
            (destination.to_string(), policy.explain_connection(&destination))
        }
        (Subject::Http, Some((destination, url))) => {
            // As it was typed, since parsing a URL takes out the dot segments that the proxy would refuse.
            let typed = args
                .target
                .trim()
                .split('#')
                .next()
                .and_then(|url| url.split_once("://"))
                .and_then(|(_, rest)| Some(&rest[rest.find(['/', '?'])?..]));
            let method = args.method.to_string();
            let path =
                typed.filter(|path| path.starts_with('/')).unwrap_or(&url[Position::BeforePath..Position::AfterQuery]);
            let verdict = policy.explain_request(&Request::new(&destination, &method, path));
            (format!("{method} {destination}{path}"), verdict)
        }
        (Subject::Package, _) => {
            let package = args.target.parse()?;
            (format!("{package}"), super::package::check(&policy, &package))
        }
        (Subject::Http, None) => {
            return Err(hinted(format!("`{}` is not a URL", args.target), "one like https://example.com/path"));
        }
    };
    let allowed = verdict.is_ok();
    let (Ok(reason) | Err(reason)) = verdict;
    if args.json {
        ui.json(&serde_json::json!({ "allowed": allowed, "target": target, "reason": reason }))?;
    } else {
        ui.line(format_args!("{}: {target}\nReason: {reason}", if allowed { "Allowed" } else { "Denied" }))?;
    }
    Ok(u8::from(!allowed))
}
