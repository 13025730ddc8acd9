//! Logs in to an agent's service or an MCP server from the host, so that the tokens never enter a guest.

use crate::context::Context;
use anyhow::Context as _;
use anyhow::Result;
use http_body_util::Full;
use hyper_util::rt::TokioIo;
use sbx_base::error::{Hinted, hinted};
use sbx_base::runtime::block_on;
use sbx_base::sync::lock;
use sbx_kit::Kit;
use sbx_net::http_client::{HttpClient, Routing};
use sbx_secrets::oauth::{self, Attempt, Provider};
use sbx_secrets::{SecretBackend, Service, Value};
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use url::Url;

const LOGIN_TIMEOUT: Duration = Duration::from_secs(600);

fn provider_of(service: &Service) -> Result<Provider> {
    let all = Kit::agents().filter_map(|name| Kit::find(name).ok()?.auth).filter(|auth| auth.service == service.name);
    all.into_iter().find_map(|auth| Some(auth.oauth?.provider)).ok_or_else(|| {
        hinted(
            format!("sbx keeps no login for {}", service.name),
            "the same without --oauth, for a key; an agent that has a login of its own takes `--auth login`",
        )
    })
}

/// Serves the browser until it has come back about `attempt`.
async fn await_code(listener: TcpListener, attempt: Arc<Attempt>) -> Result<String> {
    let (found, mut codes) = mpsc::unbounded_channel();
    loop {
        let (browser, _) = tokio::select! {
            Some(code) = codes.recv() => return code,
            accepted = listener.accept() => accepted?,
        };
        let attempt = attempt.clone();
        let found = found.clone();
        tokio::spawn(async move {
            let code = std::sync::Mutex::new(None);
            let service = hyper::service::service_fn(async |request: hyper::Request<_>| {
                let received = attempt.code(request.uri().query().unwrap_or_default());
                let (status, text) = if received.is_some() { (200, "You can go back to sbx.\n") } else { (404, "") };
                *lock(&code) = received;
                hyper::Response::builder().status(status).body(Full::new(text.as_bytes()))
            });
            // The code counts even if the browser hangs up before the response.
            let _ = hyper::server::conn::http1::Builder::new()
                .keep_alive(false)
                .serve_connection(TokioIo::new(browser), service)
                .await;
            code.into_inner().ok().flatten().map(|code| found.send(code))
        });
    }
}

fn listen(port: u16) -> Result<std::net::TcpListener> {
    let listener = sbx_host::socket::listen((Ipv4Addr::LOCALHOST, port).into());
    listener.with_context(|| format!("cannot listen on port {port}")).hint("end the other login that is waiting there")
}

fn http_client(ctx: &Context<'_>) -> Result<HttpClient> {
    let routing = Routing { overrides: ctx.config.add_host.clone(), check: None };
    Ok(HttpClient::routed(&sbx_net::HostNetwork::load(ctx.env)?, routing))
}

fn await_login(
    ctx: &Context<'_>,
    provider: &Provider,
    listener: std::net::TcpListener,
    secret_backend: &SecretBackend,
    label: &str,
) -> Result<Value> {
    let attempt = Arc::new(Attempt::begin(provider)?);
    let client = http_client(ctx)?;
    ctx.progress.notice(&format!("to log in, open this in a browser on the host:\n{}", attempt.url()));
    let code = block_on(async {
        let listener = listener.set_nonblocking(true).and_then(|()| TcpListener::from_std(listener))?;
        let code = tokio::time::timeout(LOGIN_TIMEOUT, await_code(listener, attempt.clone())).await;
        code.map_err(|_| hinted("nobody logged in for ten minutes", "run the command again"))?
    })?;
    attempt.finish(&code, secret_backend, label, &|url, form, login| client.post_form(url, form, login))
}

pub fn log_in(ctx: &Context<'_>, service: &Service, secret_backend: &SecretBackend) -> Result<Value> {
    let provider = provider_of(service)?;
    let listener = listen(provider.redirect_url.port().unwrap_or(80))?;
    await_login(ctx, &provider, listener, secret_backend, &oauth::name_for(&service.name))
}

/// Logs in to the MCP server at `url`. The browser comes back to `port`, or with 0, to any.
pub fn log_in_to_server(
    ctx: &Context<'_>,
    label: &str,
    url: &Url,
    registered: Option<sbx_mcp::discovery::Client>,
    port: u16,
    secret_backend: &SecretBackend,
) -> Result<Value> {
    let listener = listen(port)?;
    let client = http_client(ctx)?;
    let ask = |url: &Url, json: Option<serde_json::Value>, accept: &str| client.call_json(url, json, accept);
    let redirect = format!("http://{}/callback", listener.local_addr()?).parse()?;
    await_login(ctx, &sbx_mcp::discovery::provider(url, redirect, registered, &ask)?, listener, secret_backend, label)
}
