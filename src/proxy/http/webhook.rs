//! Shows a request to the user's own server, which responds to it or changes it. `docs/network.md` has the format.

use super::exchange::{Exchange, describe};
use super::request_body::{MAX_READ, RequestBody};
use crate::failure::Failure;
use anyhow::{Context, Result, anyhow, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use hyper::header::{CONTENT_LENGTH, HOST, HeaderName, HeaderValue, TRANSFER_ENCODING, UPGRADE};
use hyper::{HeaderMap, Response};
use sbx_base::error::causes;
use sbx_net::Destination;
use sbx_net::body::{Body, header_text, whole};
use sbx_policy::{Handler, Permit};
use serde::Deserialize;
use serde_json::json;
use std::collections::BTreeMap;
use std::time::Duration;
use tokio::time::timeout;

/// With the wait for a thread.
const CALL_TIMEOUT: Duration = Duration::from_secs(30);

pub enum Outcome {
    Unchanged,
    /// The request has changed, or the settings did meanwhile, so it must be decided again.
    Changed,
    Responded(Response<Body>),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Reply {
    action: Action,
    status: Option<u16>,
    method: Option<String>,
    path: Option<String>,
    /// Each is set, or removed if it is null.
    #[serde(default)]
    headers: BTreeMap<String, Option<String>>,
    body: Option<String>,
    body_base64: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Action {
    Continue,
    Respond,
}

impl Reply {
    fn body(&self) -> Result<Option<Vec<u8>>> {
        let decoded = self.body_base64.as_ref().map(|text| BASE64_STANDARD.decode(text)).transpose();
        Ok(decoded.context("body_base64 is not Base64")?.or(self.body.clone().map(Into::into)))
    }

    fn edit(&self, headers: &mut HeaderMap) -> Result<()> {
        for (name, value) in &self.headers {
            let name = HeaderName::try_from(name).context("a header's name is not valid")?;
            // These are the proxy's to set.
            if ![HOST, CONTENT_LENGTH, TRANSFER_ENCODING, UPGRADE].contains(&name) {
                headers.remove(&name);
                headers.extend(value.as_ref().map(HeaderValue::try_from).transpose()?.map(|value| (name, value)));
            }
        }
        Ok(())
    }
}

fn payload(exchange: &Exchange<'_>) -> String {
    let Exchange { session, head: request, body, .. } = exchange;
    let body = body.as_ref();
    let joined = |name| {
        Vec::from_iter(request.headers.get_all(name).iter().map(|value| String::from_utf8_lossy(value.as_bytes())))
            .join(", ")
    };
    let scheme = session.scheme();
    let (key, body) = str::from_utf8(body)
        .map_or_else(|_| ("body_base64", BASE64_STANDARD.encode(body)), |text| ("body", text.into()));
    let payload = json!({
        "version": 1,
        "sandbox": session.proxy.sandbox,
        "method": request.method.as_str(),
        "url": format!("{scheme}://{}{}", header_text(&request.headers, HOST), request.uri),
        "host": session.destination.host,
        "port": session.destination.port,
        "path": request.uri.to_string(),
        "headers": BTreeMap::from_iter(request.headers.keys().map(|name| (name.as_str(), joined(name)))),
        key: body,
    });
    payload.to_string()
}

fn apply(exchange: &mut Exchange<'_>, json: &[u8]) -> Result<Outcome> {
    // The guest reads the error, and what a webhook says is not for the guest.
    let reply: Reply = serde_json::from_slice(json).ok().context("its answer is not the JSON that sbx expects")?;
    if let Action::Respond = reply.action {
        let status = Some(reply.status.unwrap_or(200))
            .filter(|status| (200..600).contains(status))
            .context("its status is not valid")?;
        let mut response = Response::builder().status(status).body(whole(reply.body()?.unwrap_or_default()))?;
        reply.edit(response.headers_mut())?;
        return Ok(Outcome::Responded(response));
    }
    let body = reply.body()?;
    if reply.headers.is_empty() && reply.method.is_none() && reply.path.is_none() && body.is_none() {
        return Ok(Outcome::Unchanged);
    }
    let request = &mut exchange.head;
    reply.edit(&mut request.headers)?;
    if let Some(method) = &reply.method {
        request.method = method.parse()?;
    }
    if let Some(path) = &reply.path {
        ensure!(path.starts_with('/'), "its path does not start with a slash");
        request.uri = path.parse()?;
    }
    if let Some(body) = body {
        request.headers.remove(TRANSFER_ENCODING);
        request.headers.insert(CONTENT_LENGTH, body.len().into());
        exchange.body.replace(body);
    }
    Ok(Outcome::Changed)
}

/// Calls each that the rules name for this request, in order. It still holds placeholders: a webhook sees no secret.
pub async fn call_all(exchange: &mut Exchange<'_>, permit: &Permit) -> Result<Outcome, Failure> {
    let session = exchange.session;
    let webhooks = exchange.access.policy.handlers(&exchange.request);
    let mut is_changed = false;
    for webhook in &webhooks {
        match call(exchange, webhook).await? {
            Outcome::Unchanged => {}
            Outcome::Changed => is_changed = true,
            Outcome::Responded(response) => {
                let span = session.proxy.record_start(&exchange.access, permit, Some(&exchange.request), &[]).await?;
                span.set_status(response.status());
                return Ok(Outcome::Responded(response));
            }
        }
    }
    if webhooks.is_empty() || (!is_changed && session.is_current(&exchange.access)) {
        return Ok(Outcome::Unchanged);
    }
    exchange.access = session.snapshot();
    exchange.request = describe(session, &exchange.head);
    Ok(Outcome::Changed)
}

async fn call(exchange: &mut Exchange<'_>, handler: &Handler) -> Result<Outcome, Failure> {
    exchange.read_body().await?;
    let to = &exchange.session.destination;
    let posted = timeout(CALL_TIMEOUT, post(exchange, handler)).await;
    let posted = posted.unwrap_or_else(|_| Err(anyhow!("no answer in 30 s")));
    let fail = |summary: &str, error: anyhow::Error| {
        let webhook = Destination::of_url(&handler.0).map(|to| to.to_string()).unwrap_or_default();
        tracing::warn!("the webhook at {webhook} failed for a request to {to}: {summary}");
        Failure::Webhook(causes(&error))
    };
    let response = posted.map_err(|error| fail("it cannot be reached, or did not respond in time", error))?;
    let status = response.status().as_u16();
    if status != 200 {
        return Err(fail(&format!("it responded with status {status}"), anyhow!("it answered {status}")));
    }
    apply(exchange, response.body()).map_err(|error| fail("its response is not valid", error))
}

async fn post(exchange: &mut Exchange<'_>, handler: &Handler) -> Result<Response<Bytes>> {
    let proxy = exchange.session.proxy.clone();
    let slot = proxy.limits.webhook_calls.clone().acquire_owned().await?;
    let access = exchange.access.clone();
    let url = handler.0.clone();
    let payload = payload(exchange);
    // The thread goes on if the guest hangs up. It takes the body along, so that its memory still counts as buffered.
    let body = std::mem::replace(&mut exchange.body, RequestBody::new(Body::default()));
    let (response, body) = tokio::task::spawn_blocking(move || {
        let _slot = slot;
        (proxy.api_client.post_json(&access, &url, &payload, 2 * MAX_READ), body)
    })
    .await?;
    exchange.body = body;
    response
}
