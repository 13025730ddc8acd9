//! Reaches a permitted destination: resolves once, checks the address, and dials that address.

use super::Access;
use super::refusal::Failure;
use crate::policy::{Destination, Host, Permit, Reach};
use crate::protocol::channel::Port;
use anyhow::{Context, Result, bail, ensure};
use http_body_util::Empty;
use hyper::header::{HOST, PROXY_AUTHORIZATION};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;
use rustls::pki_types::{CertificateDer, ServerName};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio_rustls::TlsConnector;

const TIMEOUT: Duration = Duration::from_secs(30);
/// The head start that each address has over the next.
const STAGGER: Duration = Duration::from_millis(250);

pub struct Dialler {
    tls: TlsConnector,
    upstream_proxy: Matcher,
}

pub struct Upstream {
    pub stream: Box<dyn Port>,
    /// The kind of address that answered.
    pub reach: Reach,
}

impl Dialler {
    pub fn new(roots: &[CertificateDer<'static>]) -> Result<Self> {
        let mut store = rustls::RootCertStore::empty();
        store.add_parsable_certificates(roots.iter().cloned());
        let mut config = rustls::ClientConfig::builder_with_provider(crate::roots::provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(store)
            .with_no_client_auth();
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        Ok(Self { tls: Arc::new(config).into(), upstream_proxy: Matcher::from_env() })
    }

    pub async fn dial(&self, permit: &Permit, access: &Access) -> Result<Upstream, Failure> {
        in_time(self.route(permit, access)).await?
    }

    async fn route(&self, permit: &Permit, access: &Access) -> Result<Upstream, Failure> {
        let destination = permit.destination();
        if let Some(redirect) = access.redirects.iter().rfind(|redirect| redirect.host == destination.host) {
            return connect(vec![redirect.to]).await;
        }
        if let Some(proxy) = self.proxy_for(destination) {
            let stream = through(&proxy, destination).await.context("the host's HTTP proxy").map_err(unreachable)?;
            return Ok(Upstream { stream, reach: Reach::Public });
        }
        let found = match &destination.host {
            Host::Address(address) => vec![SocketAddr::new(*address, destination.port)],
            Host::Name(name) => {
                tokio::net::lookup_host((name.as_str(), destination.port)).await.map_err(unreachable)?.collect()
            }
        };
        let check =
            |address: &SocketAddr| access.policy.check_address(permit, address.ip(), is_this_computer(address.ip()));
        let allowed: Vec<SocketAddr> = found.iter().copied().filter(|address| check(address).is_ok()).collect();
        match found.first().map(check) {
            Some(Err(denial)) if allowed.is_empty() => Err(Failure::Denied(denial)),
            _ => connect(allowed).await,
        }
    }

    fn proxy_for(&self, destination: &Destination) -> Option<Intercept> {
        let is_local = destination.host.is_localhost()
            || matches!(destination.host, Host::Address(address) if Reach::of(address) == Reach::Local);
        let scheme = if destination.port == 80 { "http" } else { "https" };
        self.upstream_proxy.intercept(&format!("{scheme}://{destination}/").parse().ok().filter(|_| !is_local)?)
    }

    /// Starts TLS, and verifies that the server is `host`.
    pub async fn encrypt(&self, upstream: Upstream, host: &Host) -> Result<Upstream, Failure> {
        let name = ServerName::try_from(host.bare()).map_err(unreachable)?;
        let stream = in_time(self.tls.connect(name, upstream.stream)).await?.map_err(unreachable)?;
        Ok(Upstream { stream: Box::new(stream), ..upstream })
    }
}

pub fn unreachable(error: impl Into<anyhow::Error>) -> Failure {
    Failure::Unreachable(format!("{:#}", error.into()))
}

async fn in_time<T>(work: impl Future<Output = T>) -> Result<T, Failure> {
    tokio::time::timeout(TIMEOUT, work).await.map_err(|_| Failure::Unreachable("no answer in 30 s".into()))
}

/// Whether the address is on one of the host's own interfaces, for only those can be bound.
/// A host set to bind anything, as it shows with an address kept for examples, is asked for its
/// route instead. Neither sends a packet.
fn is_this_computer(address: IpAddr) -> bool {
    let (any, example): (IpAddr, IpAddr) = match address {
        IpAddr::V4(_) => ([0; 4].into(), [192, 0, 2, 1].into()),
        IpAddr::V6(_) => ([0; 16].into(), [0x2001, 0xdb8, 0, 0, 0, 0, 0, 1].into()),
    };
    let source = || UdpSocket::bind((any, 0)).and_then(|socket| socket.connect((address, 9)).and(socket.local_addr()));
    match UdpSocket::bind((address, 0)) {
        Ok(_) => UdpSocket::bind((example, 0)).is_err() || source().is_ok_and(|source| source.ip() == address),
        Err(error) => error.kind() != std::io::ErrorKind::AddrNotAvailable,
    }
}

async fn connect(addresses: Vec<SocketAddr>) -> Result<Upstream, Failure> {
    let (mut attempts, mut waiting) = (JoinSet::new(), addresses.into_iter());
    let mut failure = Failure::Unreachable("the name has no address".into());
    loop {
        if let Some(address) = waiting.next() {
            attempts.spawn(async move { Ok::<_, std::io::Error>((TcpStream::connect(address).await?, address)) });
        }
        let ended = tokio::select! {
            ended = attempts.join_next() => ended,
            () = tokio::time::sleep(STAGGER), if waiting.len() > 0 => continue,
        };
        match ended {
            Some(Ok(Ok((stream, address)))) => {
                let _ = stream.set_nodelay(true);
                return Ok(Upstream { stream: Box::new(stream), reach: Reach::of(address.ip()) });
            }
            Some(Ok(Err(error))) => failure = unreachable(error),
            _ => return Err(failure),
        }
    }
}

/// A tunnel through the proxy in `HTTPS_PROXY`, which resolves the name itself.
async fn through(proxy: &Intercept, destination: &Destination) -> Result<Box<dyn Port>> {
    let (Some("http"), Some(host)) = (proxy.uri().scheme_str(), proxy.uri().host()) else {
        bail!("only http:// proxies are supported");
    };
    let stream = TcpStream::connect(format!("{host}:{}", proxy.uri().port_u16().unwrap_or(80))).await?;
    stream.set_nodelay(true)?;
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection.with_upgrades());
    let mut request = hyper::Request::connect(destination.to_string()).header(HOST, destination.to_string());
    if let Some(login) = proxy.basic_auth() {
        request = request.header(PROXY_AUTHORIZATION, login);
    }
    let response = sender.send_request(request.body(Empty::<bytes::Bytes>::new())?).await?;
    ensure!(response.status().is_success(), "it answered {}", response.status());
    Ok(Box::new(TokioIo::new(hyper::upgrade::on(response).await?)))
}
