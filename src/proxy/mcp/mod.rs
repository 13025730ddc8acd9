//! `http://mcp.sbx.internal/NAME`: a guest's way to the MCP servers that run outside it.

mod authorize;
mod forward;

pub(crate) use authorize::ruling;

use crate::audit::UNLOGGED;
use crate::body::{self, Body, typed};
use crate::http::normalize;
use crate::session::Session;
use crate::{Access, Proxy};
use hyper::header::HeaderName;
use hyper::http::request::Parts;
use hyper::{Method, Response, StatusCode};
use sbx_audit::{Decision, Event, Kind};
use sbx_mcp::{Bridges, Message, Place};
use sbx_net::Destination;
use sbx_policy::{Question, Verdict};
use std::sync::Arc;
use tokio::sync::Semaphore;

/// Each holds a whole message.
const MAX_MESSAGES: usize = 64;
/// Besides the calls of tools. The rest is the protocol's own chatter.
const LOGGED: [&str; 2] = ["resources/read", "prompts/get"];

/// One server, as one sandbox has it.
#[derive(Clone)]
pub struct Gate {
    pub server: sbx_mcp::Server,
    /// What the requests to a remote one go out under. Only this has its token.
    pub access: Arc<Access>,
}

pub struct Gateway {
    bridges: Bridges,
    messages: Semaphore,
}

impl Default for Gateway {
    fn default() -> Self {
        Self { bridges: Bridges::default(), messages: Semaphore::new(MAX_MESSAGES) }
    }
}

pub fn is_gateway(destination: &Destination) -> bool {
    destination.port == 80 && destination.host.bare() == sbx_mcp::GATEWAY
}

fn reply(status: StatusCode, kind: &'static str, text: String) -> Response<Body> {
    let mut response = typed(text, kind);
    *response.status_mut() = status;
    response
}

fn refusal(status: StatusCode, text: &str) -> Response<Body> {
    reply(status, "text/plain; charset=utf-8", format!("{text}\n"))
}

fn json(text: String) -> Response<Body> {
    reply(StatusCode::OK, "application/json", text)
}

async fn read(request: &Parts, body: Body) -> Result<Message, &'static str> {
    let bytes = body::collect(body, Message::MAX_SIZE).await.map_err(|_| "it is larger than 4 MiB, or broke off")?;
    let message = Message::parse(&bytes)?;
    // A server may route by these.
    let agrees =
        |name, value: Option<&str>| request.headers.get_all(name).iter().all(|given| given.to_str().ok() == value);
    match agrees("mcp-method", message.method()) && (message.tool().is_none() || agrees("mcp-name", message.tool())) {
        true => Ok(message),
        false => Err("its headers name another call than its body"),
    }
}

pub async fn answer(session: &Session, request: Parts, body: Body) -> Response<Body> {
    let (proxy, name) = (&session.proxy, request.uri.path().trim_matches('/').to_owned());
    let access = session.access();
    let Some(gate) = access.mcp.get(&name) else {
        return refusal(StatusCode::NOT_FOUND, "This sandbox has no such MCP server, or its policy is deny-all.");
    };
    let event = |action| Event::new(Kind::Mcp, action).with("server", &name);
    let block = |status, reason: &str| {
        proxy.audit.record(event("request").denied(reason));
        proxy.log.block(sbx_mcp::secret_name(&name), 0, reason.into());
        refusal(status, &format!("Blocked by sbx: {reason}."))
    };
    if let Verdict::Denied(denial @ sbx_policy::Denial::Rule(_)) =
        access.policy.clone().under(&Default::default()).decide(&session.destination, &proxy.links())
    {
        return block(StatusCode::FORBIDDEN, &denial.to_string());
    }
    let Ok(_turn) = proxy.gateway.messages.try_acquire() else {
        return block(StatusCode::TOO_MANY_REQUESTS, "the sandbox has 64 messages in flight");
    };
    let message = match request.method {
        Method::GET | Method::DELETE => None,
        Method::POST => match read(&request, body).await {
            Ok(message) => Some(message),
            Err(reason) => return block(StatusCode::BAD_REQUEST, reason),
        },
        _ => return refusal(StatusCode::METHOD_NOT_ALLOWED, ""),
    };
    if let Some((message, tool)) = message.as_ref().and_then(|message| Some((message, message.tool()?))) {
        let leave = match access.policy.org.permits(|| Question::tool(tool, &name, gate.server.place.target())) {
            Ok(()) => authorize::get(session, &name, tool, message).await.map_err(String::from),
            Err(veto) => Err(format!("is denied: {veto}")),
        };
        let event = event("call").with("tool", tool);
        if let Err(reason) = leave {
            proxy.audit.record(event.denied(format!("it {reason}")));
            proxy.log.block(sbx_mcp::secret_name(&name), 0, format!("the tool {tool} {reason}"));
            return json(message.refusal(&format!("Blocked by sbx: the tool {tool} of {name} {reason}.")));
        }
        if proxy.audit.record(event.decided(Decision::Allow)).is_none() {
            return block(StatusCode::FORBIDDEN, &UNLOGGED.cause());
        }
        proxy.log.note(&sbx_mcp::secret_name(&name), &format!("the tool {tool}"));
    } else if let Some(method) = message.as_ref().and_then(Message::method).filter(|method| LOGGED.contains(method)) {
        if proxy.audit.record(event("request").with("method", method).decided(Decision::Allow)).is_none() {
            return block(StatusCode::FORBIDDEN, &UNLOGGED.cause());
        }
        proxy.log.note(&sbx_mcp::secret_name(&name), method);
    }
    match &gate.server.place {
        Place::Remote { url, .. } => forward::to_remote(session, &name, url, request, message).await,
        Place::Host { program } => forward::to_host(proxy, &name, program, &request, message).await,
        Place::Guest { .. } => refusal(StatusCode::NOT_FOUND, "That server runs in the guest."),
    }
}

fn session_of(request: &Parts) -> &str {
    normalize::text(&request.headers, HeaderName::from_static("mcp-session-id"))
}

impl Proxy {
    /// Those that `access` no longer has. With none, all.
    pub fn end_host_servers(&self, access: Option<&Access>) {
        self.gateway.bridges.keep(|name, running| {
            let place = access.and_then(|access| access.mcp.get(name)).map(|gate| &gate.server.place);
            matches!(place, Some(Place::Host { program }) if program == running)
        });
    }
}
