//! Decides where a request is dialled: at an override, through the host's proxy, or at an address that was checked.

use crate::{Destination, Host, HostOverride, Reach};
use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use ureq::config::Config;
use ureq::http::Uri;
use ureq::unversioned::resolver::{DefaultResolver, ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{
    ConnectProxyConnector, ConnectionDetails, Connector, NextTimeout, RustlsConnector, SocksConnector, TcpConnector,
    Transport,
};
use url::Url;

/// Says whether a request may go on. Its error becomes the request's.
pub type Check = Box<dyn Fn(&Destination, Stage) -> Result<()> + Send + Sync>;

/// How far a request has come when it is checked.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    /// Nothing has been looked up yet.
    Named,
    /// The user chose this address for the name.
    Overridden(SocketAddr),
    /// The URL has this address, or its name resolved to it. A name that the host's proxy resolves never gets here.
    Resolved(SocketAddr),
}

/// A sandbox's view of the network. In it, a guest's names for the host mean `localhost`.
#[derive(Default)]
pub struct Routing {
    /// Of two for one host, the later counts.
    pub overrides: Vec<HostOverride>,
    pub check: Option<Check>,
}

impl Routing {
    fn override_for(&self, destination: &Destination) -> Option<SocketAddr> {
        self.overrides.iter().rfind(|entry| entry.host == destination.host).map(|entry| entry.to)
    }

    fn check(&self, destination: &Destination, stage: Stage) -> Result<()> {
        self.check.as_ref().map_or(Ok(()), |check| check(destination, stage))
    }

    /// Checks what is known without a lookup. Returns the override, if there is one.
    fn admit(&self, destination: &Destination) -> Result<Option<SocketAddr>> {
        self.check(destination, Stage::Named)?;
        let chosen = self.override_for(destination);
        match (chosen, &destination.host) {
            (Some(address), _) => self.check(destination, Stage::Overridden(address))?,
            (None, Host::Address(ip)) => self.check(destination, Stage::Resolved((*ip, destination.port).into()))?,
            (None, Host::Name(_)) => {}
        }
        Ok(chosen)
    }
}

#[derive(Clone)]
pub(super) struct Router {
    pub routing: Option<Arc<Routing>>,
    pub proxies: Arc<Matcher>,
}

/// A proxy's URL may hold a password.
impl fmt::Debug for Router {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Router")
    }
}

impl Router {
    pub fn agent(&self, config: Config) -> ureq::Agent {
        let connector = self.clone().chain(TcpConnector::default()).chain(RustlsConnector::default());
        ureq::Agent::with_parts(config, connector, self.clone())
    }

    /// The host's proxy, if a request for `url` goes through it. Fails if the request may not be made.
    pub fn proxy_for(&self, url: &Url) -> Result<Option<ureq::Proxy>> {
        let destination = Destination::of_url(url).context("it is not an HTTP or HTTPS URL")?;
        let chosen = match &self.routing {
            Some(routing) => routing.admit(&destination)?,
            None => None,
        };
        let is_local = |ip| Reach::of(ip) == Reach::Local;
        if destination.host.is_localhost()
            || matches!(destination.host, Host::Address(ip) if is_local(ip))
            || chosen.is_some_and(|address| is_local(address.ip()))
        {
            return Ok(None);
        }
        let by_scheme = |scheme| self.proxies.intercept(&format!("{scheme}://{destination}/").parse().ok()?);
        let mut proxy = by_scheme(url.scheme());
        if proxy.is_none() && self.routing.is_none() {
            // Many set only one of the two environment variables, and a Debian mirror is plain HTTP.
            proxy = by_scheme("https").or_else(|| by_scheme("http"));
        }
        proxy.map(|proxy| to_ureq(&proxy).context("the host's proxy is not valid")).transpose()
    }
}

fn to_ureq(proxy: &Intercept) -> Option<ureq::Proxy> {
    let uri = proxy.uri();
    let mut builder = ureq::Proxy::builder(uri.scheme_str()?.try_into().ok()?).host(uri.host()?);
    if let Some(port) = uri.port_u16() {
        builder = builder.port(port);
    }
    if let Some((user, password)) = proxy.raw_auth() {
        builder = builder.username(user).password(password);
    }
    if let Some(header) = proxy.basic_auth() {
        let login = BASE64_STANDARD.decode(header.as_bytes().strip_prefix(b"Basic ")?).ok()?;
        let (user, password) = str::from_utf8(&login).ok()?.split_once(':')?;
        builder = builder.username(user).password(password);
    }
    builder.build().ok()
}

fn destination_of(uri: &Uri) -> Result<Destination, ureq::Error> {
    let destination = Url::parse(&uri.to_string()).ok().as_ref().and_then(Destination::of_url);
    destination.ok_or(ureq::Error::HostNotFound)
}

fn uri_of(authority: impl fmt::Display) -> Result<Uri, ureq::Error> {
    Ok(Uri::builder().scheme("http").authority(authority.to_string()).path_and_query("/").build()?)
}

/// A check's error, on its way through ureq.
#[derive(Debug)]
struct Refusal(anyhow::Error);

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for Refusal {}

pub(super) fn unwrap_refusal(error: ureq::Error) -> anyhow::Error {
    match error {
        ureq::Error::Other(other) => other.downcast::<Refusal>().map_or_else(anyhow::Error::from_boxed, |it| it.0),
        error => error.into(),
    }
}

/// Resolves once, and hands on only the addresses that pass the check, so those are what is dialled.
impl Resolver for Router {
    fn resolve(&self, uri: &Uri, config: &Config, timeout: NextTimeout) -> Result<ResolvedSocketAddrs, ureq::Error> {
        let look_up = |uri: &Uri| DefaultResolver::default().resolve(uri, config, timeout);
        let is_proxy = config.proxy().is_some_and(|proxy| proxy.uri() == uri);
        let Some(routing) = self.routing.as_ref().filter(|_| !is_proxy) else { return look_up(uri) };
        let destination = destination_of(uri)?;
        let mut allowed = self.empty();
        if let Some(address) = routing.override_for(&destination) {
            allowed.push(address);
            return Ok(allowed);
        }
        let mut first_refusal = None;
        for &address in &look_up(&uri_of(&destination)?)? {
            match routing.check(&destination, Stage::Resolved(address)) {
                Ok(()) => allowed.push(address),
                Err(error) => first_refusal = first_refusal.or(Some(error)),
            }
        }
        match first_refusal {
            Some(error) if allowed.is_empty() => Err(ureq::Error::Other(Box::new(Refusal(error)))),
            _ => Ok(allowed),
        }
    }
}

/// Opens the tunnel through the host's proxy, if there is one. It asks for an override's address in place of the name.
impl Connector for Router {
    type Out = Box<dyn Transport>;

    fn connect(&self, details: &ConnectionDetails, _: Option<()>) -> Result<Option<Self::Out>, ureq::Error> {
        if details.config.proxy().is_none() {
            return Ok(None);
        }
        let chosen = match &self.routing {
            Some(routing) => routing.override_for(&destination_of(details.uri)?).map(uri_of).transpose()?,
            None => None,
        };
        let details = ConnectionDetails {
            uri: chosen.as_ref().unwrap_or(details.uri),
            addrs: details.addrs.clone(),
            current_time: details.current_time.clone(),
            run_connector: details.run_connector.clone(),
            register_shutdown: details.register_shutdown.clone(),
            ..*details
        };
        let tunnels = ().chain(SocksConnector::default()).chain(ConnectProxyConnector::default());
        Ok(tunnels.connect(&details, None)?.map(Transport::boxed))
    }
}
