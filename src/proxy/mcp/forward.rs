//! Takes a message that has been allowed to its server.

use super::response::{json, refusal, reply};
use crate::counters::Cause;
use crate::http::exchange::Exchange;
use crate::http::pipeline;
use crate::session::{Session, State};
use crate::state::Proxy;
use anyhow::{Context, Result};
use futures_util::stream;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use hyper::header::{CONTENT_LENGTH, CONTENT_TYPE, HOST, HeaderValue, USER_AGENT};
use hyper::http::request::Parts;
use hyper::{HeaderMap, Method, Response, StatusCode};
use sbx_base::error::causes;
use sbx_mcp::{Bridge, Message, Program};
use sbx_net::Destination;
use sbx_net::body::{Body, header_text, whole};
use tokio::sync::broadcast::error::RecvError;
use url::{Position, Url};

/// Those of the protocol, and `others`. No cookie, login or redirect passes either way.
fn passed(headers: &HeaderMap, others: &[&str]) -> HeaderMap {
    let kept = headers.iter().filter(|(name, _)| name.as_str().starts_with("mcp-") || others.contains(&name.as_str()));
    kept.map(|(name, value)| (name.clone(), value.clone())).collect()
}

fn addressed(url: &Url, request: &Parts, body: Option<&str>) -> Result<Parts> {
    let mut new =
        hyper::Request::builder().method(&request.method).uri(&url[Position::BeforePath..Position::AfterQuery]);
    new = new.header(HOST, &url[Position::BeforeHost..Position::AfterPort]).header(USER_AGENT, "sbx");
    if let Some(body) = body {
        new = new.header(CONTENT_TYPE, "application/json").header(CONTENT_LENGTH, body.len());
    }
    let (mut head, ()) = new.body(())?.into_parts();
    head.headers.extend(passed(&request.headers, &["accept", "last-event-id"]));
    Ok(head)
}

pub async fn to_remote(
    guest: &Session,
    name: &str,
    url: &Url,
    request: &Parts,
    message: Option<Message>,
) -> Response<Body> {
    let text = message.map(|message| message.text());
    let (Some(to), Ok(head)) = (Destination::of_host_url(url), addressed(url, request, text.as_deref())) else {
        return refusal(StatusCode::BAD_GATEWAY, "The server's address cannot be used.");
    };
    let session = guest.sibling(to, url.scheme() == "https", State::McpServer(name.into()));
    let mut exchange = Exchange::new(&session, head, text.map(whole).unwrap_or_default());
    match pipeline::run(&mut exchange).await {
        // On a 401, the agent would try to log in by itself.
        Ok(response) if response.status() == StatusCode::UNAUTHORIZED => {
            tracing::warn!("the MCP server {name} at {} wants a login", session.destination);
            let text = format!("{name} wants a login. The user can add it again, with --oauth or --token-stdin.");
            refusal(StatusCode::BAD_GATEWAY, &text)
        }
        Ok(mut response) => {
            *response.headers_mut() = passed(response.headers(), &["content-type", "content-encoding"]);
            response
        }
        Err(failure) => {
            crate::diagnostics::log_failure(&session.destination, &failure);
            let cause = failure.cause();
            if failure.reason().is_some() {
                guest.proxy.log.block(sbx_mcp::secret_name(name), 0, cause.clone(), Cause::Other);
            }
            refusal(StatusCode::BAD_GATEWAY, &format!("sbx did not reach {name}: {cause}."))
        }
    }
}

fn events(bridge: &Bridge) -> Option<Response<Body>> {
    let frames = stream::unfold(bridge.unasked()?, async |mut unasked| {
        let event = match unasked.recv().await {
            Ok(message) => format!("data: {message}\n\n"),
            Err(RecvError::Lagged(_)) => ":\n\n".into(),
            Err(RecvError::Closed) => return None,
        };
        Some((Ok(Frame::data(event.into())), unasked))
    });
    Some(reply(StatusCode::OK, "text/event-stream", String::new()).map(|_| StreamBody::new(frames).boxed_unsync()))
}

pub async fn to_host(
    proxy: &Proxy,
    name: &str,
    program: &Program,
    request: &Parts,
    message: Option<Message>,
) -> Response<Body> {
    let bridges = &proxy.mcp_bridges;
    let session = header_text(&request.headers, "mcp-session-id");
    let access = proxy.access();
    let forward = async {
        let start = |session| bridges.start(name, program, session, &access.command_env);
        let bridge = match (bridges.find(name, session), &message) {
            (_, Some(message)) if message.method() == Some("initialize") => start(sbx_base::random::hex::<16>()?)?,
            (Some(bridge), _) => bridge,
            (None, Some(_)) if session.is_empty() => start(String::new())?,
            // The client then begins anew.
            (None, _) => return Ok(refusal(StatusCode::NOT_FOUND, "That session has ended.")),
        };
        let mut response = match &message {
            Some(message) => {
                bridge.send(message).await?.map_or(reply(StatusCode::ACCEPTED, "text/plain", String::new()), json)
            }
            None if request.method == Method::GET => events(&bridge).context("it has ended")?,
            None => {
                bridge.end();
                Response::default()
            }
        };
        if !bridge.session.is_empty() {
            response.headers_mut().insert("mcp-session-id", HeaderValue::try_from(&bridge.session)?);
        }
        anyhow::Ok(response)
    };
    forward.await.unwrap_or_else(|error| {
        let cause = causes(&error);
        tracing::warn!("the MCP server {name} on the host failed: {cause}");
        refusal(StatusCode::BAD_GATEWAY, &format!("sbx did not reach {name}: {cause}."))
    })
}
