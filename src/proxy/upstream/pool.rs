//! The connections to the server that serve one connection from the guest.

use super::dial::{DialMode, Place, Upstream};
use crate::Access;
use crate::body::Body;
use crate::http::normalize;
use crate::refusal::{Failure, unreachable};
use crate::session::{MAX_HEAD, Session, Version};
use http_body_util::BodyExt;
use hyper::client::conn::{http1, http2};
use hyper::header::{self, HeaderValue};
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::{TokioExecutor, TokioIo};
use sbx_base::sync::lock;
use sbx_policy::Permit;
use std::sync::Mutex;

/// What a server may have sent of one answer over HTTP/2 that has not been taken yet.
const STREAM_WINDOW: u32 = 512 << 10;
/// As large as it can be, or answers that wait would use it up, and stall those that they wait for.
/// Memory is bounded by the number of requests in flight.
const CONNECTION_WINDOW: u32 = i32::MAX as u32;

#[derive(Default)]
pub struct Pool {
    /// One that was made before the guest had said what it speaks. Only one request dials at a time.
    dialled: tokio::sync::Mutex<Option<Upstream>>,
    servers: Mutex<Vec<Server>>,
}

pub struct Server {
    sender: Sender,
    pub place: Place,
    pub is_reused: bool,
}

enum Sender {
    One(http1::SendRequest<Body>),
    Two(http2::SendRequest<Body>),
}

impl Server {
    /// Speaks HTTP on `upstream`.
    pub async fn start(upstream: Upstream, version: Version) -> Result<Self, Failure> {
        let stream = TokioIo::new(upstream.stream);
        let sender = if version == Version::One {
            let mut http = http1::Builder::new();
            http.preserve_header_case(true).max_headers(256).max_buf_size(MAX_HEAD);
            let (sender, connection) = http.handshake(stream).await.map_err(unreachable)?;
            tokio::spawn(connection.with_upgrades());
            Sender::One(sender)
        } else {
            let mut http = http2::Builder::new(TokioExecutor::new());
            http.max_header_list_size(MAX_HEAD as u32)
                .initial_connection_window_size(CONNECTION_WINDOW)
                .initial_stream_window_size(STREAM_WINDOW);
            let (sender, connection) = http.handshake(stream).await.map_err(unreachable)?;
            tokio::spawn(connection);
            Sender::Two(sender)
        };
        Ok(Self { sender, place: upstream.place, is_reused: false })
    }

    /// `request` has a `Host`, and a path for its URI.
    pub async fn send(&mut self, mut request: Request<Body>, is_encrypted: bool) -> Result<Response<Body>, Failure> {
        if self.place.proxy.is_some() || matches!(self.sender, Sender::Two(_)) {
            let (scheme, host) =
                (if is_encrypted { "https" } else { "http" }, normalize::text(request.headers(), header::HOST));
            let target = request.uri().path_and_query().map_or("/", |target| target.as_str());
            let absolute = format!("{scheme}://{host}{target}").parse().ok().filter(|_| target.starts_with('/'));
            *request.uri_mut() = absolute.ok_or(Failure::Irregular("its target is not a path"))?;
        }
        request
            .headers_mut()
            .extend(self.place.proxy.clone().flatten().map(|login| (header::PROXY_AUTHORIZATION, login)));
        let response = match &mut self.sender {
            Sender::One(sender) => {
                if *request.version_mut() == hyper::Version::HTTP_2 {
                    *request.version_mut() = hyper::Version::HTTP_11;
                    join_cookies(request.headers_mut());
                }
                sender.send_request(request).await
            }
            Sender::Two(sender) => {
                request.headers_mut().remove(header::HOST);
                sender.send_request(request).await
            }
        };
        let response = response.map_err(|error| Failure::Broken(error.into()))?;
        if self.place.proxy.is_some() && response.status() == StatusCode::PROXY_AUTHENTICATION_REQUIRED {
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

    /// One that is free, or `is_next`: busy only with the end of the guest's previous request.
    fn reuse(&self, permit: &Permit, access: &Access, is_next: bool) -> Option<Server> {
        let mut servers = lock(&self.servers);
        servers.retain(|server| match &server.sender {
            Sender::One(sender) => !sender.is_closed(),
            Sender::Two(sender) => !sender.is_closed(),
        });
        let usable = servers.iter().position(|server| {
            server.place.address.is_allowed(&access.policy, permit)
                && !matches!(&server.sender, Sender::One(sender) if !is_next && !sender.is_ready())
        })?;
        Some(match &servers[usable] {
            Server { sender: Sender::Two(shared), place, .. } => {
                Server { sender: Sender::Two(shared.clone()), place: place.clone(), is_reused: true }
            }
            _ => Server { is_reused: true, ..servers.swap_remove(usable) },
        })
    }

    pub async fn connect(&self, session: &Session, permit: &Permit, access: &Access) -> Result<Server, Failure> {
        let mut dialled = self.dialled.lock().await;
        if let Some(mut server) = self.reuse(permit, access, session.version == Version::One) {
            let is_closed =
                if let Sender::One(sender) = &mut server.sender { sender.ready().await.is_err() } else { false };
            if !is_closed {
                return Ok(server);
            }
        }
        let is_plain = !session.is_encrypted && session.version == Version::One;
        let (dialer, cargo) = (&session.proxy.dialer, if is_plain { DialMode::PlainHttp } else { DialMode::Bytes });
        let upstream = match dialled.take().filter(|upstream| upstream.place.address.is_allowed(&access.policy, permit))
        {
            Some(upstream) => upstream,
            None => dialer.dial(permit, access, cargo).await?,
        };
        let (upstream, version) = match session.is_encrypted {
            true => dialer.encrypt(upstream, &session.destination.host, session.version).await?,
            false => (upstream, session.version),
        };
        let server = Server::start(upstream, version).await?;
        if let Sender::Two(shared) = &server.sender {
            lock(&self.servers).push(Server {
                sender: Sender::Two(shared.clone()),
                place: server.place.clone(),
                is_reused: true,
            });
        }
        Ok(server)
    }

    pub async fn send(
        &self,
        session: &Session,
        mut server: Server,
        request: Request<Body>,
    ) -> Result<Response<Body>, Failure> {
        let (method, login) = (request.method().clone(), server.place.proxy.clone().flatten());
        let mut response = server.send(request, session.is_encrypted).await?;
        // A proxy's own error page may quote the request, with the login that we added.
        if let Some(login) = login.filter(|_| !response.status().is_success() || method == hyper::Method::TRACE) {
            let mut swaps = sbx_secrets::Redactions::default();
            swaps.hide(login.to_str().unwrap_or_default().trim_start_matches("Basic ").trim_end_matches('='));
            let upgrade = response.extensions_mut().remove::<hyper::upgrade::OnUpgrade>();
            response = crate::http::redact_response::scrub(response, &swaps, &method)?;
            upgrade.and_then(|upgrade| response.extensions_mut().insert(upgrade));
        }
        if let Sender::One(_) = server.sender {
            lock(&self.servers).push(server);
        }
        Ok(response)
    }
}
