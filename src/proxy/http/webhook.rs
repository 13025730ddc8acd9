//! Shows a request to the user's own server, which answers or changes it. `docs/network.md` has the format.

use super::exchange::Exchange;
use super::normalize;
use crate::body::{Body, MAX_READ, whole};
use crate::refusal::Failure;
use anyhow::{Context, Result, anyhow, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper::header::{CONTENT_LENGTH, HOST, HeaderName, HeaderValue, TRANSFER_ENCODING, UPGRADE};
use hyper::{HeaderMap, Response};
use sbx_base::error::causes;
use sbx_net::Destination;
use sbx_policy::Handler;
use serde::Deserialize;
use serde_json::json;
use std::collections::BTreeMap;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Answer {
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

impl Answer {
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

fn question(exchange: &Exchange<'_>) -> String {
    let (session, request, body) = (exchange.session, &exchange.head, exchange.body.as_ref());
    let joined = |name| {
        Vec::from_iter(request.headers.get_all(name).iter().map(|value| String::from_utf8_lossy(value.as_bytes())))
            .join(", ")
    };
    let scheme = if session.is_encrypted { "https" } else { "http" };
    let (key, body) = str::from_utf8(body)
        .map_or_else(|_| ("body_base64", BASE64_STANDARD.encode(body)), |text| ("body", text.into()));
    let question = json!({
        "version": 1,
        "sandbox": session.proxy.sandbox,
        "method": request.method.as_str(),
        "url": format!("{scheme}://{}{}", normalize::text(&request.headers, HOST), request.uri),
        "host": session.destination.host,
        "port": session.destination.port,
        "path": request.uri.to_string(),
        "headers": BTreeMap::from_iter(request.headers.keys().map(|name| (name.as_str(), joined(name)))),
        key: body,
    });
    question.to_string()
}

fn carry_out(exchange: &mut Exchange<'_>, json: &[u8]) -> Result<Option<Response<Body>>> {
    // The guest reads the error, and what a handler says is not for the guest.
    let answer: Answer = serde_json::from_slice(json).ok().context("its answer is not the JSON that sbx expects")?;
    if let Action::Respond = answer.action {
        let status = Some(answer.status.unwrap_or(200))
            .filter(|status| (200..600).contains(status))
            .context("its status is not valid")?;
        let mut response = Response::builder().status(status).body(whole(answer.body()?.unwrap_or_default()))?;
        return answer.edit(response.headers_mut()).map(|()| Some(response));
    }
    let request = &mut exchange.head;
    answer.edit(&mut request.headers)?;
    if let Some(method) = &answer.method {
        request.method = method.parse()?;
    }
    if let Some(path) = &answer.path {
        ensure!(path.starts_with('/'), "its path does not start with a slash");
        request.uri = path.parse()?;
    }
    if let Some(body) = answer.body()? {
        request.headers.remove(TRANSFER_ENCODING);
        request.headers.insert(CONTENT_LENGTH, body.len().into());
        exchange.body.replace(body);
    }
    Ok(None)
}

/// `None` if the request is to go on, perhaps changed. It holds placeholders: the handler sees no secret.
pub async fn consult(exchange: &mut Exchange<'_>, handler: &Handler) -> Result<Option<Response<Body>>, Failure> {
    exchange.read_body().await?;
    let (proxy, question) = (&exchange.session.proxy, question(exchange));
    let to = &exchange.session.destination;
    let answered = proxy.request(&handler.0, Some(("application/json", question.into())), 2 * MAX_READ).await;
    let fail = |summary: &str, error: anyhow::Error| {
        let webhook = Destination::of_url(&handler.0).map(|to| to.to_string()).unwrap_or_default();
        tracing::warn!("the webhook at {webhook} failed for a request to {to}: {summary}");
        Failure::Handler(causes(&error))
    };
    let response = answered.map_err(|error| fail("it cannot be reached, or did not respond in time", error))?;
    let status = response.status().as_u16();
    if status != 200 {
        return Err(fail(&format!("it responded with status {status}"), anyhow!("it answered {status}")));
    }
    carry_out(exchange, response.body()).map_err(|error| fail("its response is not valid", error))
}
