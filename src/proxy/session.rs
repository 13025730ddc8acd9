//! An opened connection: it speaks HTTP with the guest, and puts each refusal into words.

use crate::approval::with_passes;
use crate::body::{self, Body, whole};
use crate::http::exchange::Exchange;
use crate::http::half_close::{HalfClose, InFlight};
use crate::http::normalize;
use crate::http::request_scanner::RequestScanner;
use crate::refusal::{Failure, Subject};
use crate::revocation::Lease;
use crate::upstream::dial::Upstream;
use crate::upstream::pool::Pool;
use crate::{Access, ApprovalRequest, Proxy, mcp};
use anyhow::Result;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::http::request::Parts;
use hyper::server::conn::{http1, http2};
use hyper::{Response, header};
use hyper_util::rt::{TokioExecutor, TokioIo};
use sbx_base::sync::lock;
use sbx_net::Destination;
use sbx_packages::DownloadGrants;
use sbx_policy::{Denial, Effect, Request, Rule};
use sbx_protocol::channel::Port;
use std::sync::{Arc, Mutex};
use tokio_util::sync::CancellationToken;

/// The most that a request's or a response's head may take.
pub const MAX_HEAD: usize = 128 << 10;
const MAX_HEADERS: usize = 100;
const MAX_STREAMS: u32 = 100;
/// What a guest may have sent on one HTTP/2 connection that no server has taken yet.
const WINDOW: u32 = 512 << 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Version {
    One,
    Two,
}

pub struct Session {
    pub proxy: Arc<Proxy>,
    pub destination: Destination,
    pub is_encrypted: bool,
    /// What the guest speaks, and so what the server is offered.
    pub version: Version,
    /// Ends the connection.
    pub cut: CancellationToken,
    pub pool: Pool,
    /// What the user approved for this connection alone.
    passes: Mutex<Vec<Rule>>,
    /// Set if it is the gateway's own, to the MCP server of this name.
    server: Option<String>,
    /// Set if the connection as a whole failed. Every request then gets this answer.
    failure: Option<Failure>,
    /// To be logged if the connection ends without a request.
    unheard: Mutex<Option<Denial>>,
}

impl Version {
    /// What a TLS handshake agreed on.
    pub fn of_alpn(protocol: Option<&[u8]>) -> Self {
        if protocol == Some(b"h2") { Self::Two } else { Self::One }
    }
}

fn narrowed(access: Arc<Access>, server: Option<&str>) -> Arc<Access> {
    server.map_or(access.clone(), |name| access.mcp.get(name).map(|gate| gate.access.clone()).unwrap_or_default())
}

impl Session {
    pub fn new(proxy: Arc<Proxy>, destination: Destination) -> Self {
        Self {
            proxy,
            destination,
            is_encrypted: false,
            version: Version::One,
            cut: CancellationToken::new(),
            pool: Pool::default(),
            passes: Mutex::default(),
            server: None,
            failure: None,
            unheard: Mutex::default(),
        }
    }

    /// One that ends with this one, and has only what that MCP server does.
    pub fn towards(&self, server: &str, destination: Destination, is_encrypted: bool) -> Self {
        let mut session = Self::new(self.proxy.clone(), destination);
        (session.server, session.is_encrypted, session.cut) = (Some(server.into()), is_encrypted, self.cut.clone());
        session
    }

    /// One for a request of the proxy's own to `url`, which ends with this one.
    pub fn beside(&self, url: &url::Url) -> Option<Self> {
        let mut session = Self::new(self.proxy.clone(), Destination::of_url(url)?);
        (session.is_encrypted, session.cut) = (url.scheme() == "https", self.cut.clone());
        Some(session)
    }

    pub fn url(&self, target: &hyper::Uri) -> Option<url::Url> {
        format!("{}://{}{target}", if self.is_encrypted { "https" } else { "http" }, self.destination).parse().ok()
    }

    pub fn encrypted(mut self) -> Self {
        self.is_encrypted = true;
        self
    }

    pub fn dialled(mut self, upstream: Upstream) -> Self {
        self.pool = Pool::with(upstream);
        self
    }

    /// Logs the failure now, whether or not the client stays to hear it. The first one stands.
    pub fn refused(mut self, failure: Failure) -> Self {
        if self.failure.is_none() {
            lock(&self.unheard).take();
            self.log(&failure, None);
            self.failure = Some(failure);
        }
        self
    }

    pub fn unless_heard(self, denial: Denial) -> Self {
        *lock(&self.unheard) = Some(denial);
        self
    }

    pub fn is_refused(&self) -> bool {
        self.failure.is_some() || lock(&self.unheard).is_some()
    }

    pub fn access(&self) -> Arc<Access> {
        with_passes(narrowed((self.proxy.access)(), self.server.as_deref()), &lock(&self.passes))
    }

    /// Whether there was one.
    pub fn take_pass(&self, wanted: &ApprovalRequest) -> bool {
        let has_pass = self.proxy.take_pass(wanted);
        has_pass
            .then(|| lock(&self.passes).extend(wanted.entry(Effect::Allow).rules("approved once", &|_| Vec::new())));
        has_pass
    }

    pub fn lease(&self, holds: impl Fn(&Access, &DownloadGrants) -> bool + Send + 'static) -> Lease {
        let (passes, server) = (lock(&self.passes).clone(), self.server.clone());
        let seen = move |access| with_passes(narrowed(access, server.as_deref()), &passes);
        self.proxy.lease(&self.cut, move |access, links| holds(&seen(access), links))
    }

    fn log(&self, failure: &Failure, request: Option<&Request>) {
        self.proxy.refused(&self.destination, request, failure);
    }

    pub async fn serve(mut self, client: impl Port, version: Version) -> Result<()> {
        self.version = version;
        let (session, requests) = (Arc::new(self), InFlight::default());
        let (client, outer) = (TokioIo::new(HalfClose::new(client, &requests)), session.clone());
        let service = hyper::service::service_fn(move |request: hyper::Request<Incoming>| {
            let (is_head, in_flight) = (request.method() == hyper::Method::HEAD, requests.clone());
            let answer = session.clone().answer(request);
            // Over HTTP/2, hyper would send the body of an answer of our own, and the client would see a broken stream.
            let finish = move |body| body::keeping(if is_head { Body::default() } else { body }, in_flight);
            async move { answer.await.map(|response| response.map(finish)) }
        });
        if version == Version::One {
            let mut http = http1::Builder::new();
            // Past its own limits hyper answers, and cannot say why.
            http.preserve_header_case(true)
                .auto_date_header(false)
                .max_buf_size(MAX_HEAD)
                .max_headers(MAX_HEADERS * 10);
            let served = http.serve_connection(client, service).with_upgrades().await;
            if served.as_ref().is_err_and(hyper::Error::is_parse_too_large) {
                outer.log(&Failure::HeadTooLarge, None);
            }
            return Ok(served?);
        }
        let mut http = http2::Builder::new(TokioExecutor::new());
        http.auto_date_header(false).max_concurrent_streams(MAX_STREAMS).max_header_list_size(MAX_HEAD as u32);
        http.initial_connection_window_size(WINDOW).initial_stream_window_size(WINDOW / 2).max_send_buf_size(64 << 10);
        Ok(http.serve_connection(client, service).await?)
    }

    /// Checks the head. Returns the body as it may pass, whether a WebSocket is asked for, and what checks the rest.
    fn admit(&self, head: &mut Parts, body: Body) -> Result<(Body, bool, Option<RequestScanner>), Failure> {
        if head.headers.keys_len() > MAX_HEADERS {
            return Err(Failure::HeadTooLarge);
        }
        let is_websocket = normalize::normalise(head, &self.destination)?;
        match RequestScanner::of(self, head, is_websocket)? {
            Some(screen) => Ok((screen.wrap(body, &head.headers)?, is_websocket, Some(screen))),
            None => Ok((body, is_websocket, None)),
        }
    }

    async fn answer(self: Arc<Self>, mut request: hyper::Request<Incoming>) -> Result<Response<Body>> {
        lock(&self.unheard).take();
        let upgrade = hyper::upgrade::on(&mut request);
        let (mut parts, body) = request.into_parts();
        self.proxy.watch_placeholders(&self.access(), &self.destination, &parts);
        if let Some(failure) = &self.failure {
            return self.refusal(failure, None);
        }
        let (result, mut exchange, screen) = match self.admit(&mut parts, body.map_err(Into::into).boxed_unsync()) {
            Ok((body, _, screen)) if mcp::is_gateway(&self.destination) => {
                (Ok(mcp::answer(&self, parts, body).await), None, screen)
            }
            Ok((body, is_websocket, screen)) => {
                let mut exchange = Exchange::new(&self, parts, body, screen.clone());
                (exchange.run(is_websocket.then_some(upgrade)).await, Some(exchange), screen)
            }
            Err(failure) => (Err(failure), None, None),
        };
        match screen.and_then(|screen| screen.take_refusal()).map_or(result, Err) {
            Ok(response) => Ok(response),
            Err(failure) => {
                let request = exchange.as_ref().map(Exchange::request);
                self.log(&failure, request.as_ref());
                if let Some(exchange) = &mut exchange
                    && let Some(report) = exchange.refuse_push(&failure).await
                {
                    return Ok(report);
                }
                self.refusal(&failure, request.as_ref())
            }
        }
    }

    fn refusal(&self, failure: &Failure, request: Option<&Request>) -> Result<Response<Body>> {
        let (status, text) =
            failure.response(Subject { destination: &self.destination, request }, self.proxy.sandbox.as_deref());
        let response = Response::builder().status(status).header(header::CONTENT_TYPE, "text/plain; charset=utf-8");
        Ok(response.header(header::CONNECTION, "close").body(whole(text))?)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let unheard = lock(&self.unheard).take();
        unheard.into_iter().for_each(|denial| self.log(&Failure::Denied(denial), None));
    }
}
