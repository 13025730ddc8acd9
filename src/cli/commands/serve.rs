//! `sbx serve`.

use crate::{Ui, parse};
use anyhow::Result;
use sbx_api::{Address, Settings, Tls, Tokens};
use sbx_base::error::hinted;
use sbx_base::home::Home;
use sbx_base::progress::Progress;
use sbx_base::time::HumanDuration;
use sbx_net::Host;
use sbx_sandbox::Name;
use std::path::PathBuf;
use std::time::Duration;

const DEFAULT_TTL: Duration = Duration::from_secs(3600);
/// For a server that is reachable from a network, where the token could be brute-forced.
const MIN_TOKEN_LENGTH: usize = 16;

/// Serve the HTTP API, with which callers create and use sandboxes
#[derive(clap::Args)]
#[command(after_help = "Each request needs a bearer token: $SBX_API_TOKEN, or else one that sbx makes and stores.")]
pub struct Args {
    /// PORT, IP:PORT or unix:PATH. Beyond loopback it needs TLS [default: api.sock in sbx's state folder]
    #[arg(long, value_name = "ADDR", value_parser = parse::<Address>)]
    listen: Option<Address>,
    /// Serve HTTPS, with this PEM certificate chain
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// That certificate's PEM key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// A name that clients may use for the server, besides localhost and its address
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = parse::<Host>)]
    host: Vec<Host>,
    /// The server's name. It sees only the sandboxes that were made under it
    #[arg(long, default_value = "default", value_parser = parse::<Name>)]
    name: Name,
    /// The most sandboxes that it has at a time, paused ones included
    #[arg(long, value_name = "N", default_value = "16")]
    max_sandboxes: std::num::NonZeroU16,
    /// Remove a sandbox after this long, unless its caller says otherwise [default: 1h]
    #[arg(long, value_name = "TIME", value_parser = parse::<HumanDuration>)]
    ttl: Option<HumanDuration>,
    /// The longest that a caller may ask for at a time
    #[arg(long, value_name = "TIME", default_value = "24h", value_parser = parse::<HumanDuration>)]
    max_ttl: HumanDuration,
    /// Print the OpenAPI document instead
    #[arg(long, exclusive = true)]
    openapi: bool,
    #[command(flatten)]
    scope: crate::api_scope_args::Args,
}

pub fn run(ui: &Ui, args: Args) -> Result<u8> {
    if args.openapi {
        ui.json(&sbx_api::document())?;
        return Ok(0);
    }
    let home = Home::locate(crate::env())?;
    let max_ttl = args.max_ttl;
    let ttl = args.ttl.unwrap_or(HumanDuration(DEFAULT_TTL.min(max_ttl.0)));
    if ttl.0.is_zero() || ttl.0 > max_ttl.0 {
        return Err(hinted("--ttl must be more than zero, and at most --max-ttl", "--ttl 1h --max-ttl 24h"));
    }
    let address = args.listen.unwrap_or(Address::Unix(home.state.join("api.sock")));
    let tls = args.tls_cert.zip(args.tls_key).map(|(certificate, key)| Tls::load(&certificate, &key)).transpose()?;
    let token = crate::env()
        .variables
        .get(std::ffi::OsStr::new(Tokens::VARIABLE))
        .map(|token| token.to_string_lossy().trim().to_owned());
    if !address.is_local() && tls.is_none() {
        let problem = "that address is beyond loopback, and the token would cross the network unencrypted";
        return Err(hinted(problem, "add --tls-cert and --tls-key, or listen on 127.0.0.1"));
    } else if !address.is_local() && token.as_ref().is_some_and(|token| token.len() < MIN_TOKEN_LENGTH) {
        let problem = format!("beyond loopback, {} needs at least {MIN_TOKEN_LENGTH} characters", Tokens::VARIABLE);
        return Err(hinted(problem, "a long random word; or unset it, and sbx makes one"));
    }
    let scope = args.scope.into_scope(ui)?;
    let tokens = Tokens::open(&home, token.as_deref())?;
    scope.check_apart()?;
    if token.is_none() {
        ui.notice(&format!("the token is in {}", Tokens::path(&home).display()));
    }
    let name = args.name;
    let hosts = args.host;
    let max_sandboxes = args.max_sandboxes.get().into();
    let settings = Settings { name, address, tls, hosts, tokens, scope, max_sandboxes, ttl, max_ttl };
    sbx_api::serve(settings, std::sync::Arc::new(Ui::new()))?;
    Ok(0)
}
