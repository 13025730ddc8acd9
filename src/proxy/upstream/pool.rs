//! The connections to the server that serve one connection from the guest.

use super::dial::{DialMode, Dialer, Upstream};
use super::endpoint::Endpoint;
use super::version::HttpVersion;
use crate::access::Access;
use crate::failure::{Failure, unreachable};
use http_body_util::BodyExt;
use hyper::client::conn::{http1, http2};
use hyper::header::{self, HeaderValue};
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::{TokioExecutor, TokioIo};
use sbx_base::sync::lock;
use sbx_net::body::{Body, header_text};
use sbx_policy::Permit;
use std::sync::Mutex;

/// The most that a request's or a response's head may take.
pub const MAX_HEAD: usize = 128 << 10;
/// What a server may have sent of one response over HTTP/2 that has not been taken yet.
const STREAM_WINDOW: u32 = 512 << 10;
/// As large as it can be, or responses that wait would use it up, and stall those that they wait for.
/// Memory is bounded by the number of requests in flight.
const CONNECTION_WINDOW: u32 = i32::MAX as u32;

#[derive(Default)]
pub struct Pool {
    /// One that was made before the guest had said what it speaks. Only one request dials at a time.
    dialled: tokio::sync::Mutex<Option<Upstream>>,
    servers: Mutex<Vec<ServerConnection>>,
}

pub struct ServerConnection {
    sender: Sender,
    pub endpoint: Endpoint,
    pub is_reused: bool,
}

enum Sender {
    Http1(http1::SendRequest<Body>),
    Http2(http2::SendRequest<Body>),
}

impl ServerConnection {
    /// Speaks HTTP on `upstream`. The connection's own errors also fail the requests on it, and are logged there.
    pub async fn start(upstream: Upstream, version: HttpVersion) -> Result<Self, Failure> {
        let stream = TokioIo::new(upstream.stream);
        let sender = if version == HttpVersion::Http1 {
            let mut http = http1::Builder::new();
            http.preserve_header_case(true).max_headers(256).max_buf_size(MAX_HEAD);
            let (sender, connection) = http.handshake(stream).await.map_err(unreachable)?;
            tokio::spawn(connection.with_upgrades());
            Sender::Http1(sender)
        } else {
            let mut http = http2::Builder::new(TokioExecutor::new());
            http.max_header_list_size(MAX_HEAD as u32)
                .initial_connection_window_size(CONNECTION_WINDOW)
                .initial_stream_window_size(STREAM_WINDOW);
            let (sender, connection) = http.handshake(stream).await.map_err(unreachable)?;
            tokio::spawn(connection);
            Sender::Http2(sender)
        };
        Ok(Self { sender, endpoint: upstream.endpoint, is_reused: false })
    }

    /// Another handle to it, if it speaks HTTP/2.
    fn share(&self) -> Option<Self> {
        let Sender::Http2(sender) = &self.sender else { return None };
        Some(Self { sender: Sender::Http2(sender.clone()), endpoint: self.endpoint.clone(), is_reused: true })
    }

    /// That of the host's HTTP proxy, which is added to each request.
    pub fn proxy_login(&self) -> Option<HeaderValue> {
        self.endpoint.http_proxy.as_ref()?.login.clone()
    }

    /// `request` has a `Host`, and a path for its URI.
    pub async fn send(&mut self, mut request: Request<Body>, is_encrypted: bool) -> Result<Response<Body>, Failure> {
        if self.endpoint.http_proxy.is_some() || matches!(self.sender, Sender::Http2(_)) {
            let scheme = if is_encrypted { "https" } else { "http" };
            let host = header_text(request.headers(), header::HOST);
            let target = request.uri().path_and_query().map_or("/", |target| target.as_str());
            let absolute = format!("{scheme}://{host}{target}").parse().ok().filter(|_| target.starts_with('/'));
            *request.uri_mut() = absolute.ok_or(Failure::Rejected("its target is not a path"))?;
        }
        if let Some(login) = self.proxy_login() {
            request.headers_mut().insert(header::PROXY_AUTHORIZATION, login);
        }
        let response = match &mut self.sender {
            Sender::Http1(sender) => {
                if *request.version_mut() == hyper::Version::HTTP_2 {
                    *request.version_mut() = hyper::Version::HTTP_11;
                    join_cookies(request.headers_mut());
                }
                sender.send_request(request).await
            }
            Sender::Http2(sender) => {
                request.headers_mut().remove(header::HOST);
                sender.send_request(request).await
            }
        };
        let response = response.map_err(|error| Failure::Broken(error.into()))?;
        if self.endpoint.http_proxy.is_some() && response.status() == StatusCode::PROXY_AUTHENTICATION_REQUIRED {
            return Err(Failure::Unreachable("the host's proxy refused the login".into()));
        }
        Ok(response.map(|body| body.map_err(Into::into).boxed_unsync()))
    }
}

/// HTTP/2 may send each on its own, and HTTP/1.1 may not.
fn join_cookies(headers: &mut hyper::HeaderMap) {
    let all = Vec::from_iter(headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes));
    if let (2.., Ok(joined)) = (all.len(), HeaderValue::from_bytes(&all.join(&b"; "[..]))) {
        headers.insert(header::COOKIE, joined);
    }
}

impl Pool {
    pub fn with(upstream: Upstream) -> Self {
        Self { dialled: Some(upstream).into(), ..Self::default() }
    }

    /// An idle one. If the guest speaks HTTP/1, one that is busy is only finishing its previous request, and will do.
    fn reuse(&self, permit: &Permit, access: &Access, version: HttpVersion) -> Option<ServerConnection> {
        let mut servers = lock(&self.servers);
        servers.retain(|server| match &server.sender {
            Sender::Http1(sender) => !sender.is_closed(),
            Sender::Http2(sender) => !sender.is_closed(),
        });
        let usable = servers.iter().position(|server| {
            let is_busy = matches!(&server.sender, Sender::Http1(sender) if !sender.is_ready());
            server.endpoint.is_allowed(&access.policy, permit) && (!is_busy || version == HttpVersion::Http1)
        })?;
        servers[usable].share().or_else(|| Some(ServerConnection { is_reused: true, ..servers.swap_remove(usable) }))
    }

    /// `version` is what the guest speaks.
    pub async fn connect(
        &self,
        dialer: &Dialer,
        permit: &Permit,
        access: &Access,
        is_encrypted: bool,
        version: HttpVersion,
    ) -> Result<ServerConnection, Failure> {
        let mut dialled = self.dialled.lock().await;
        if let Some(mut server) = self.reuse(permit, access, version) {
            let is_ready = match &mut server.sender {
                Sender::Http1(sender) => sender.ready().await.is_ok(),
                Sender::Http2(_) => true,
            };
            if is_ready {
                return Ok(server);
            }
        }
        let mode = if !is_encrypted && version == HttpVersion::Http1 { DialMode::PlainHttp } else { DialMode::Bytes };
        let upstream = match dialled.take().filter(|upstream| upstream.endpoint.is_allowed(&access.policy, permit)) {
            Some(upstream) => upstream,
            None => dialer.dial(permit, access, mode).await?,
        };
        let (upstream, version) = if is_encrypted {
            dialer.encrypt(upstream, &permit.destination().host, version).await?
        } else {
            (upstream, version)
        };
        let server = ServerConnection::start(upstream, version).await?;
        lock(&self.servers).extend(server.share());
        Ok(server)
    }

    /// Takes back one whose response has begun. One that speaks HTTP/2 never left.
    pub fn put_back(&self, server: ServerConnection) {
        if let Sender::Http1(_) = server.sender {
            lock(&self.servers).push(server);
        }
    }
}
