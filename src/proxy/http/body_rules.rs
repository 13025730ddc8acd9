//! Reads a request's body for the rules that ask about it.

use super::exchange::Exchange;
use super::{normalize, own_request, request_body};
use crate::failure::Failure;
use hyper::header::{self, HeaderName, HeaderValue};
use sbx_net::body;
use sbx_packages::npm_audit;
use sbx_policy::git::{Commands, Start};
use sbx_policy::{Condition, Content};

/// The refs of one push may take this much: some ten thousand of them.
const MAX_COMMANDS: usize = 1 << 20;

/// Those of `conditions` that the body meets. An audit is replaced with the part of it that was checked.
pub async fn conditions_met(
    exchange: &mut Exchange<'_>,
    mut conditions: Vec<Condition>,
) -> Result<Vec<Condition>, Failure> {
    if conditions.iter().all(|condition| matches!(condition, Condition::PushesBeyond(_))) {
        read_push_commands(exchange).await?;
    } else {
        exchange.read_body().await?;
    }
    let encodings = body::encodings(&exchange.head.headers);
    let decoded = if encodings.is_empty() {
        None
    } else {
        request_body::decode(exchange.body.as_ref().to_vec(), &encodings).await
    };
    let is_only_json = normalize::is_only_json(&exchange.head) && encodings.is_empty();
    let mut ids = Vec::new();
    if (Content { bytes: Some(exchange.body.as_ref()), is_only_json, repository_id: None }).opens_pull() {
        for condition in &conditions {
            if let Condition::OpensPull(repository) = condition {
                ids.push((condition.clone(), repository_id(exchange, repository).await));
            }
        }
    }
    let bytes = if exchange.is_websocket() {
        // What is sent over a WebSocket cannot be read.
        None
    } else if encodings.is_empty() {
        Some(exchange.body.as_ref())
    } else {
        decoded.as_deref()
    };
    conditions.retain(|condition| {
        let repository_id = ids.iter().find(|(known, _)| known == condition).and_then(|(_, id)| id.as_deref());
        condition.is_met(&Content { bytes, is_only_json, repository_id })
    });
    if conditions.contains(&Condition::NpmAudit) {
        let reduced = bytes.and_then(npm_audit::reduce).ok_or(Failure::Rejected("its body is not an audit"))?;
        replace_with_json(exchange, reduced);
    }
    Ok(conditions)
}

fn replace_with_json(exchange: &mut Exchange<'_>, json: Vec<u8>) {
    let headers = &mut exchange.head.headers;
    for name in [header::CONTENT_ENCODING, header::TRANSFER_ENCODING, header::TRAILER] {
        headers.remove(name);
    }
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    headers.insert(header::CONTENT_LENGTH, json.len().into());
    exchange.body.replace(json);
}

/// GraphQL names a repository by an id, so GitHub is asked for that of the granted one. With none, the rule is not met.
async fn repository_id(exchange: &mut Exchange<'_>, repository: &str) -> Option<String> {
    let (mut head, ()) = hyper::Request::get(format!("/repos/{repository}")).body(()).ok()?.into_parts();
    for name in ["host", "authorization", "user-agent", "x-github-next-global-id"] {
        if let Some(value) = exchange.head.headers.get(name) {
            head.headers.insert(HeaderName::from_static(name), value.clone());
        }
    }
    let response = own_request::get(exchange.session, head).await.ok()?.into_response();
    let json = body::collect(response.into_body(), 1 << 20).await.ok()?;
    serde_json::from_slice::<serde_json::Value>(&json).ok()?.get("node_id")?.as_str().map(Into::into)
}

/// Reads the list of refs that a git push starts with.
pub async fn read_push_commands(exchange: &mut Exchange<'_>) -> Result<(), Failure> {
    let mut searched = 0_usize;
    // Parsing again only when the list could have ended keeps a trickle of bytes from costing much.
    let is_enough = |start: &[u8]| {
        let could_end = start[searched.saturating_sub(3)..].windows(4).any(|four| four == b"0000");
        searched = start.len();
        start.len() > MAX_COMMANDS || (could_end && Commands::parse(start) != Start::Unfinished)
    };
    exchange.read_body_until(is_enough).await
}
