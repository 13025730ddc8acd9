//! Reaches a permitted destination: resolves once, checks the address, and dials that address.

use super::host_proxy::Via;
use super::meter::{Meter, Metered, USED_UP};
use crate::Access;
use crate::refusal::{Failure, unreachable};
use crate::session::Version;
use anyhow::{Context, Result};
use hyper::header::HeaderValue;
use hyper_util::client::proxy::matcher::Matcher;
use rustls::pki_types::{CertificateDer, ServerName};
use sbx_net::{Destination, Host, Reach};
use sbx_policy::{Permit, Policy};
use sbx_protocol::channel::Port;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio_rustls::TlsConnector;

const TIMEOUT: Duration = Duration::from_secs(30);
/// The head start that each address has over the next.
const STAGGER: Duration = Duration::from_millis(250);
const READ_AHEAD: usize = 64 << 10;

pub struct Dialer {
    /// The second offers HTTP/2 as well.
    tls: [TlsConnector; 2],
    upstream_proxy: Matcher,
    pub meter: Arc<Meter>,
}

/// What a connection is for.
#[derive(Clone, Copy, PartialEq)]
pub enum DialMode {
    Bytes,
    /// An HTTP proxy takes this as it is, and seldom allows a tunnel for it.
    PlainHttp,
}

pub struct Upstream {
    pub stream: Box<dyn Port>,
    pub place: Place,
}

/// Where a connection ended up.
#[derive(Clone)]
pub struct Place {
    /// The kind of address that answered.
    pub reach: Reach,
    pub address: Checked,
    /// Set if it ends at an HTTP proxy, with that one's login.
    pub proxy: Option<Option<HeaderValue>>,
}

/// The address, and whether it is this computer's. There is none to check where the user chose it, or a proxy did.
#[derive(Clone, Copy, Default)]
pub struct Checked(Option<(IpAddr, bool)>);

impl Checked {
    pub fn of(address: IpAddr) -> Self {
        Self(Some((address, is_this_host(address))))
    }

    pub fn address(self) -> Option<IpAddr> {
        self.0.map(|(address, _)| address)
    }

    pub fn is_allowed(self, policy: &Policy, permit: &Permit) -> bool {
        self.0.is_none_or(|(address, is_own)| policy.check_address(permit, address, is_own).is_ok())
    }
}

impl Place {
    fn at(address: IpAddr, is_checked: bool) -> Self {
        Self {
            reach: Reach::of(address),
            address: if is_checked { Checked::of(address) } else { Checked(None) },
            proxy: None,
        }
    }
}

impl Dialer {
    pub fn new(roots: &[CertificateDer<'static>]) -> Result<Self> {
        let mut store = rustls::RootCertStore::empty();
        store.add_parsable_certificates(roots.iter().cloned());
        let config = rustls::ClientConfig::builder_with_provider(sbx_net::ca_certs::provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(store)
            .with_no_client_auth();
        let offering = |protocols: &[&str]| {
            let mut config = config.clone();
            config.alpn_protocols = protocols.iter().map(|&name| name.into()).collect();
            Arc::new(config).into()
        };
        Ok(Self {
            tls: [offering(&["http/1.1"]), offering(&["h2", "http/1.1"])],
            upstream_proxy: Matcher::from_env(),
            meter: Meter::new().into(),
        })
    }

    pub async fn dial(&self, permit: &Permit, access: &Access, cargo: DialMode) -> Result<Upstream, Failure> {
        if self.meter.is_used_up() {
            return Err(Failure::Irregular(USED_UP));
        }
        let Upstream { stream, place } = in_time(self.route(permit, access, cargo)).await??;
        Ok(Upstream { stream: Box::new(Metered(stream, self.meter.clone())), place })
    }

    async fn route(&self, permit: &Permit, access: &Access, cargo: DialMode) -> Result<Upstream, Failure> {
        let named = permit.destination();
        let chosen = access.redirect(&named.host).map(|redirect| redirect.to);
        let via = self.proxy_for(named, cargo).filter(|_| chosen.is_none_or(|to| Reach::of(to.ip()) != Reach::Local));
        let addresses = match chosen {
            Some(address) => access.policy.may_dial(address).map(|()| vec![address]).map_err(Failure::Denied)?,
            None if via.as_ref().is_some_and(Via::resolves) && matches!(named.host, Host::Name(_)) => Vec::new(),
            None => resolve(permit, &access.policy).await?,
        };
        let Some(via) = via else {
            let (stream, address) = connect(addresses).await?;
            return Ok(Upstream { stream: Box::new(stream), place: Place::at(address.ip(), chosen.is_none()) });
        };
        let (to, mut place) = match addresses.first() {
            Some(to) => {
                (Destination { host: Host::Address(to.ip()), port: to.port() }, Place::at(to.ip(), chosen.is_none()))
            }
            None => (named.clone(), Place { reach: Reach::Public, address: Checked(None), proxy: None }),
        };
        let opened = async {
            let stream = via.connect(&self.tls[0]).await?;
            if cargo == DialMode::PlainHttp && chosen.is_none() && via.is_http() {
                place.proxy = Some(via.login());
                return Ok(stream);
            }
            via.tunnel(stream, &to).await
        };
        Ok(Upstream { stream: opened.await.context("the host's proxy").map_err(unreachable)?, place })
    }

    pub fn uses_proxy(&self, destination: &Destination) -> bool {
        self.proxy_for(destination, DialMode::Bytes).is_some()
    }

    fn proxy_for(&self, destination: &Destination, cargo: DialMode) -> Option<Via> {
        let is_local = destination.host.is_localhost()
            || matches!(destination.host, Host::Address(address) if Reach::of(address) == Reach::Local);
        let scheme = if cargo == DialMode::PlainHttp { "http" } else { "https" };
        self.upstream_proxy
            .intercept(&format!("{scheme}://{destination}/").parse().ok().filter(|_| !is_local)?)
            .map(Via)
    }

    /// Starts TLS, verifies that the server is `host`, and offers it HTTP up to `version`. Returns what it chose.
    pub async fn encrypt(
        &self,
        upstream: Upstream,
        host: &Host,
        version: Version,
    ) -> Result<(Upstream, Version), Failure> {
        let name = ServerName::try_from(host.bare()).map_err(unreachable)?;
        let connector = &self.tls[usize::from(version == Version::Two)];
        // rustls would ask the socket for 4 KiB at a time.
        let buffered = tokio::io::BufReader::with_capacity(READ_AHEAD, upstream.stream);
        let stream = in_time(connector.connect(name, buffered)).await?.map_err(unreachable)?;
        let chosen = Version::of_alpn(stream.get_ref().1.alpn_protocol());
        Ok((Upstream { stream: Box::new(stream), ..upstream }, chosen))
    }
}

/// The addresses of a permitted destination that policy allows. There is at least one.
async fn resolve(permit: &Permit, policy: &Policy) -> Result<Vec<SocketAddr>, Failure> {
    let destination = permit.destination();
    let found: Vec<SocketAddr> = match &destination.host {
        Host::Address(address) => vec![SocketAddr::new(*address, destination.port)],
        Host::Name(name) => {
            #[cfg(test)]
            sbx_base::sync::lock(&crate::tests::LOOKED_UP).push(name.as_str().into());
            tokio::net::lookup_host((name.as_str(), destination.port)).await.map_err(unreachable)?.collect()
        }
    };
    let check = |address: &SocketAddr| policy.check_address(permit, address.ip(), is_this_host(address.ip()));
    let allowed: Vec<SocketAddr> = found.iter().copied().filter(|address| check(address).is_ok()).collect();
    match found.first().map(check) {
        Some(Err(denial)) if allowed.is_empty() => Err(Failure::Denied(denial)),
        Some(_) => Ok(allowed),
        None => Err(Failure::Unreachable("the name has no address".into())),
    }
}

async fn in_time<T>(work: impl Future<Output = T>) -> Result<T, Failure> {
    tokio::time::timeout(TIMEOUT, work).await.map_err(|_| Failure::Unreachable("no answer in 30 s".into()))
}

/// Whether the address is on one of the host's own interfaces, for only those can be bound.
/// A host set to bind anything, as it shows with an address kept for examples, is asked for its
/// route instead. Neither sends a packet.
fn is_this_host(address: IpAddr) -> bool {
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

/// A stream that is silent for minutes is kept, by whatever lies between, and a dead one is found.
pub fn tune(stream: &TcpStream) {
    use rustix::net::sockopt::{set_socket_keepalive, set_tcp_keepidle};
    let _ = (
        stream.set_nodelay(true),
        set_socket_keepalive(stream, true),
        set_tcp_keepidle(stream, Duration::from_secs(60)),
    );
}

async fn connect(addresses: Vec<SocketAddr>) -> Result<(TcpStream, SocketAddr), Failure> {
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
                tune(&stream);
                return Ok((stream, address));
            }
            Some(Ok(Err(error))) => failure = unreachable(error),
            _ => return Err(failure),
        }
    }
}
