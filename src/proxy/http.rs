//! An opened connection: each request is checked, given its key and passed on. Bodies stream.

use super::dial::{Upstream, unreachable};
use super::refusal::Failure;
use super::{Access, Proxy, index};
use crate::policy::{Destination, Permit, Reach};
use crate::protocol::channel::Port;
use crate::protocol::relay;
use anyhow::Result;
use bytes::Bytes;
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::SendRequest;
use hyper::header::{self, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, Request, Response, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use std::sync::Arc;
use tokio::sync::Mutex;

/// The most that a request's or a response's head may take.
const MAX_HEAD: usize = 128 << 10;

pub type Body = BoxBody<Bytes, hyper::Error>;

pub fn whole(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed()
}

pub struct Session {
    pub proxy: Arc<Proxy>,
    pub destination: Destination,
    encrypted: bool,
    /// Set if the connection as a whole failed. Every request then gets this answer.
    failure: Option<Failure>,
    server: Mutex<Server>,
}

/// The guest's connection has at most one to the server, made when a request is first allowed.
#[derive(Default)]
enum Server {
    #[default]
    None,
    Dialled(Upstream),
    Ready(SendRequest<Incoming>, Reach),
}

impl Session {
    pub fn new(proxy: Arc<Proxy>, destination: Destination) -> Self {
        Self { proxy, destination, encrypted: false, failure: None, server: Mutex::default() }
    }

    pub fn encrypted(self) -> Self {
        Self { encrypted: true, ..self }
    }

    pub fn dialled(self, upstream: Upstream) -> Self {
        Self { server: Mutex::new(Server::Dialled(upstream)), ..self }
    }

    /// Logs the failure now, whether or not the client stays to hear it. The first one stands.
    pub fn refused(mut self, failure: Failure) -> Self {
        if self.failure.is_none() {
            self.log(&failure);
            self.failure = Some(failure);
        }
        self
    }

    pub fn is_refused(&self) -> bool {
        self.failure.is_some()
    }

    fn log(&self, failure: &Failure) {
        if let Some(reason) = failure.reason() {
            self.proxy.log.block(self.destination.host.bare(), self.destination.port, reason);
        }
    }

    pub async fn serve(self, client: impl Port) -> Result<()> {
        let session = Arc::new(self);
        let service = hyper::service::service_fn(move |request| session.clone().answer(request));
        let mut http = hyper::server::conn::http1::Builder::new();
        http.preserve_header_case(true).auto_date_header(false).half_close(true).max_buf_size(MAX_HEAD);
        Ok(http.serve_connection(TokioIo::new(client), service).with_upgrades().await?)
    }

    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Result<Response<Body>> {
        let (status, text) = match &self.failure {
            Some(failure) => failure.response(&self.destination, self.proxy.sandbox.as_deref()),
            None => match self.forward(request).await {
                Ok(response) => return response,
                Err(failure) => {
                    self.log(&failure);
                    failure.response(&self.destination, self.proxy.sandbox.as_deref())
                }
            },
        };
        let response = Response::builder().status(status).header(header::CONTENT_TYPE, "text/plain; charset=utf-8");
        Ok(response.header(header::CONNECTION, "close").body(whole(text))?)
    }

    /// The inner error means that the server broke off. The client then sees the same, and
    /// knows better than we do whether to try again.
    async fn forward(&self, mut request: Request<Incoming>) -> Result<Result<Response<Body>>, Failure> {
        let upgrade = hyper::upgrade::on(&mut request);
        let (mut parts, body) = request.into_parts();
        let is_websocket = normalise(&mut parts, &self.destination)?;
        let access = (self.proxy.access)();
        let target = parts.uri.path_and_query().map_or("/", |target| target.as_str());
        let permit =
            access.policy.decide_request(&self.destination, parts.method.as_str(), target, &self.proxy.links());
        let permit = permit.map_err(Failure::Denied)?;
        access.broker.inject(&self.destination.host, self.encrypted, &mut parts).map_err(Failure::Credential)?;
        let index = index::Page::requested(&access.registries, &self.destination, self.encrypted, &mut parts);

        let mut server = self.server.lock().await;
        let connected = self.connect(std::mem::take(&mut *server), &permit, &access).await;
        if !matches!(connected, Err(Failure::Denied(_))) {
            self.proxy.log.allow(&self.destination, permit.rule());
        }
        let (mut sender, reach) = connected?;
        let response = sender.send_request(Request::from_parts(parts, body)).await;
        *server = Server::Ready(sender, reach);
        let mut response = match response {
            Ok(response) => response,
            Err(error) => return Ok(Err(error.into())),
        };
        if response.status() == StatusCode::SWITCHING_PROTOCOLS && is_websocket {
            let server = hyper::upgrade::on(&mut response);
            tokio::spawn(async move {
                let (client, server) = tokio::try_join!(upgrade, server)?;
                anyhow::Ok(relay::join(TokioIo::new(client), TokioIo::new(server)).await?)
            });
        }
        match index {
            Some(page) => page.read(&self.proxy, response, reach).await.map(Ok),
            None => Ok(Ok(response.map(BodyExt::boxed))),
        }
    }

    async fn connect(
        &self,
        server: Server,
        permit: &Permit,
        access: &Access,
    ) -> Result<(SendRequest<Incoming>, Reach), Failure> {
        let dialler = &self.proxy.dialler;
        let mut upstream = match server {
            Server::Ready(mut sender, reach) => match sender.ready().await {
                Ok(()) => return Ok((sender, reach)),
                Err(_) => dialler.dial(permit, access).await?,
            },
            Server::Dialled(upstream) => upstream,
            Server::None => dialler.dial(permit, access).await?,
        };
        if self.encrypted {
            upstream = dialler.encrypt(upstream, &self.destination.host).await?;
        }
        let mut http = hyper::client::conn::http1::Builder::new();
        http.preserve_header_case(true).max_headers(256).max_buf_size(MAX_HEAD);
        let (sender, connection) = http.handshake(TokioIo::new(upstream.stream)).await.map_err(unreachable)?;
        tokio::spawn(connection.with_upgrades());
        Ok((sender, upstream.reach))
    }
}

/// Makes sure that the request is for the host that was dialled, and leaves no way to slip
/// later requests past the proxy. Returns whether it asks for a WebSocket.
fn normalise(request: &mut Parts, destination: &Destination) -> Result<bool, Failure> {
    if request.method == Method::CONNECT {
        return Err(Failure::Irregular("CONNECT is not needed here: unset the proxy variables"));
    }
    let is_ours = |name: &str| Destination::parse(name, destination.port).is_ok_and(|named| named == *destination);
    let headers = request.headers.get_all(header::HOST).iter().map(|value| value.to_str().unwrap_or_default());
    if !headers.chain(request.uri.authority().map(|authority| authority.as_str())).all(is_ours) {
        return Err(Failure::Irregular("its Host is not the host that was dialled"));
    }
    if let Ok(name) = HeaderValue::try_from(destination.to_string()) {
        request.headers.entry(header::HOST).or_insert(name);
    }
    request.uri = request.uri.path_and_query().cloned().map(Uri::from).unwrap_or_default();
    for name in ["proxy-authorization", "proxy-connection", "http2-settings"] {
        request.headers.remove(name);
    }
    // After an upgrade to h2c, say, requests would pass unread.
    let upgrades: Vec<_> = request.headers.get_all(header::UPGRADE).iter().collect();
    let is_websocket = matches!(upgrades[..], [only] if only.as_bytes().eq_ignore_ascii_case(b"websocket"));
    if !is_websocket {
        request.headers.remove(header::UPGRADE);
    }
    Ok(is_websocket)
}
