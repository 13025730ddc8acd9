//! Sends a request that has been allowed, once it is in the audit log and can be revoked.

use super::exchange::Exchange;
use super::inject_secrets::InjectedSecrets;
use super::redact_response::redact_proxy_login;
use super::websocket;
use crate::audit::AuditSpan;
use crate::failure::{AUDIT_LOG_DOWN, Failure};
use crate::revocation::WatchGuard;
use crate::upstream::endpoint::Endpoint;
use crate::upstream::pool::ServerConnection;
use hyper::body::Body as _;
use hyper::{Response, StatusCode};
use sbx_net::body::{self, Body};
use sbx_policy::Permit;
use std::sync::Arc;
use tokio::sync::OwnedSemaphorePermit;

/// One of the requests that a sandbox may have in flight.
pub type Slot = Arc<OwnedSemaphorePermit>;

/// A request whose response has begun.
pub struct Sent {
    pub response: Response<Body>,
    pub endpoint: Endpoint,
    in_flight: Arc<InFlight>,
}

/// Lasts until both bodies, or the WebSocket, have ended.
struct InFlight {
    _watch: WatchGuard,
    _slot: Slot,
    span: AuditSpan,
}

impl Sent {
    pub fn into_response(self) -> Response<Body> {
        let Self { response, in_flight, .. } = self;
        response.map(|body| body::keeping(in_flight.span.count_received(body), in_flight))
    }
}

/// This comes before any secret is fetched, so that a request which cannot go spends no budget.
pub fn reserve_slot(exchange: &Exchange<'_>) -> Result<Slot, Failure> {
    let proxy = &exchange.session.proxy;
    if proxy.audit.problem().is_some() {
        return Err(AUDIT_LOG_DOWN);
    }
    let slot = proxy.limits.requests.clone().try_acquire_owned();
    slot.map(Arc::new).map_err(|_| Failure::Rejected("the sandbox has 2048 requests in flight"))
}

pub async fn send(
    exchange: &mut Exchange<'_>,
    permit: &Permit,
    secrets: &InjectedSecrets,
    slot: Slot,
) -> Result<Sent, Failure> {
    let session = exchange.session;
    let mut may_retry = exchange.head.method.is_idempotent();
    let mut sent = loop {
        let server = connect(exchange, permit).await?;
        let endpoint = server.endpoint.clone();
        let watch = watch(exchange, secrets, endpoint.clone())?;
        let grants = secrets.grants();
        let span = session.proxy.record_start(&exchange.access, permit, Some(&exchange.request), &grants).await?;
        let in_flight = Arc::new(InFlight { _watch: watch, _slot: slot.clone(), span });
        let mut body = exchange.body.take();
        if let Some(spending) = &exchange.spending {
            body = spending.count_request(&exchange.head.headers, body);
        }
        // A server may close an idle connection just as it is used again.
        may_retry &= server.is_reused && body.is_end_stream();
        let body = body::keeping(in_flight.span.count_sent(body), in_flight.clone());
        match send_on(exchange, server, body).await {
            Ok(response) => break Sent { response, endpoint, in_flight },
            Err(Failure::Broken(_)) if may_retry => may_retry = false,
            Err(failure) => {
                in_flight.span.fail(failure.cause());
                return Err(failure);
            }
        }
    };
    sent.in_flight.span.set_status(sent.response.status());
    secrets.note_status(&session.proxy, sent.response.status());
    if sent.response.status() == StatusCode::SWITCHING_PROTOCOLS {
        websocket::relay(exchange, &mut sent.response, secrets.redactions(), sent.in_flight.clone())?;
    }
    Ok(sent)
}

async fn connect(exchange: &mut Exchange<'_>, permit: &Permit) -> Result<ServerConnection, Failure> {
    let session = exchange.session;
    let dialer = &session.proxy.dialer;
    let connected = session.pool.connect(dialer, permit, &exchange.access, session.is_encrypted, session.version).await;
    if let Err(failure @ (Failure::Unreachable(_) | Failure::Broken(_))) = &connected {
        session.proxy.record_unreachable(permit, Some(&exchange.request), failure);
    }
    connected
}

/// The request is cut once its rule, its address or one of its secrets is no longer allowed.
fn watch(exchange: &Exchange<'_>, secrets: &InjectedSecrets, endpoint: Endpoint) -> Result<WatchGuard, Failure> {
    let request = exchange.request.clone();
    let secrets = secrets.grants();
    exchange.session.watch(Some(&exchange.access), move |access, grants| {
        access.policy.decide_request(&request, grants).is_ok_and(|permit| endpoint.is_allowed(&access.policy, &permit))
            && secrets.iter().all(|secret| access.broker.still_grants(secret, &request.destination))
    })
}

async fn send_on(
    exchange: &mut Exchange<'_>,
    mut server: ServerConnection,
    body: Body,
) -> Result<Response<Body>, Failure> {
    let request = hyper::Request::from_parts(exchange.head.clone(), body);
    let mut response = server.send(request, exchange.session.is_encrypted).await?;
    if let Some(login) = server.proxy_login() {
        response = redact_proxy_login(response, &login, &exchange.head.method)?;
    }
    exchange.session.pool.put_back(server);
    Ok(response)
}
