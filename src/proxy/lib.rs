//! The only way out of a guest. Each connection is decided, then tunnelled, opened or refused.

mod approval;
mod audit;
mod body;
mod ca;
mod client;
mod connection;
mod counters;
mod diagnostics;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
pub mod http;
mod mcp;
mod packages;
mod refusal;
mod revocation;
mod session;
mod sniff;
mod ssh_agent;
#[cfg(test)]
mod tests;
pub mod upstream;

pub use approval::ApprovalRequest;
pub use ca::CertAuthority;
pub use counters::{Log, Summary, Tally, Waiting};
pub use mcp::Gate;
pub use upstream::meter::Meter;

use anyhow::Result;
use rustls::pki_types::CertificateDer;
use sbx_audit::Recorder;
use sbx_base::sync::lock;
use sbx_net::HostOverride;
use sbx_net::{Destination, Host, Pattern};
use sbx_packages::{Cache, DownloadGrants, PackageName, Registries};
use sbx_policy::Policy;
use sbx_protocol::channel::{Incoming, Port};
use sbx_secrets::{Broker, CommandEnv, Values};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use tokio::sync::Semaphore;

/// A guest's init keeps to fewer, and has the rest wait. The slack covers those that are closing.
const MAX_CONNECTIONS: usize = 1152;
/// In flight at once, over all connections.
const MAX_REQUESTS: usize = 2048;

/// All that a sandbox is allowed, at one moment.
#[derive(Clone, Default)]
pub struct Access {
    pub policy: Policy,
    /// Open the TLS of every host, and not only where a rule or a secret needs that.
    pub opens_all: bool,
    pub refuses_credentials: bool,
    /// Those that the agent's kit names.
    pub agent_hosts: Vec<Pattern>,
    /// That of the tokens of the agent's own login, if it has one.
    pub login_shape: Option<regex::bytes::Regex>,
    pub broker: Broker,
    /// What a secret's command runs in.
    pub surroundings: Arc<CommandEnv>,
    /// Requests that sbx answers itself, with JSON: where they go, their path, and the answer.
    pub canned: Vec<(Destination, String, String)>,
    pub redirects: Vec<HostOverride>,
    /// The downloads that they point to are allowed. Those of npm, PyPI, cargo and apt are behind the package gateway.
    pub registries: Registries,
    pub ssh_agent: Option<PathBuf>,
    /// The MCP servers that run outside the guest, by name.
    pub mcp: BTreeMap<String, Gate>,
}

impl Access {
    /// Of several for one host, the last counts.
    fn redirect(&self, host: &Host) -> Option<&HostOverride> {
        self.redirects.iter().rfind(|redirect| redirect.host == *host)
    }

    fn is_agent_host(&self, destination: &Destination) -> bool {
        self.agent_hosts.iter().any(|hosts| hosts.matches(destination))
    }
}

/// Asked afresh for every connection and request, so that a change applies at once.
pub type AccessSource = Box<dyn Fn() -> Arc<Access> + Send + Sync>;

/// It may wait for the disk.
pub type IsLocked = Arc<dyn Fn(&PackageName) -> bool + Send + Sync>;

/// What a sandbox's proxy keeps and looks up on the host. One that only builds an image has none of it.
#[derive(Default)]
pub struct Records {
    pub log: Log,
    pub audit: Arc<Recorder>,
    pub cache: Option<Cache>,
    /// Whether a lock file of the project's has this package.
    pub is_locked: Option<IsLocked>,
}

pub struct Proxy {
    /// For the command that a refusal suggests.
    sandbox: Option<String>,
    access: AccessSource,
    authority: CertAuthority,
    dialer: upstream::dial::Dialer,
    links: Mutex<DownloadGrants>,
    values: Values,
    leases: revocation::Leases,
    passes: approval::Passes,
    gateway: mcp::Gateway,
    packages: packages::PackageGateway,
    /// A listing is held whole while it is read, so only a few are at once.
    index_readers: Semaphore,
    /// A permit for each byte of the requests' bodies that are held.
    body_bytes: Arc<Semaphore>,
    requests: Arc<Semaphore>,
    pub log: Log,
    pub audit: Arc<Recorder>,
}

impl Proxy {
    pub fn new(
        sandbox: Option<String>,
        access: AccessSource,
        authority: CertAuthority,
        roots: &[CertificateDer<'static>],
        Records { log, audit, cache, is_locked }: Records,
    ) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            sandbox,
            access,
            authority,
            dialer: upstream::dial::Dialer::new(roots)?,
            links: Mutex::default(),
            values: Values::default(),
            leases: revocation::Leases::default(),
            passes: approval::Passes::default(),
            gateway: mcp::Gateway::default(),
            index_readers: Semaphore::new(4),
            body_bytes: Semaphore::new(body::MAX_HELD).into(),
            requests: Semaphore::new(MAX_REQUESTS).into(),
            packages: packages::PackageGateway::new(cache, is_locked, roots)?,
            log,
            audit,
        }))
    }

    /// For what sbx itself sends, or for a guest whose access never changes.
    pub fn fixed(access: Access, authority: CertAuthority, roots: &[CertificateDer<'static>]) -> Result<Arc<Self>> {
        let access = Arc::new(access);
        Self::new(None, Box::new(move || access.clone()), authority, roots, Records::default())
    }

    /// Serves the guest's connections until the channel closes.
    pub async fn serve(self: Arc<Self>, mut incoming: Incoming) {
        let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Some(stream) = incoming.recv().await {
            if let Ok(place) = places.clone().try_acquire_owned() {
                let serving = connection::serve(self.clone(), stream);
                tokio::spawn(async move { (serving.await, drop(place)) });
            } else {
                tracing::warn!("dropped a connection: the guest already has {MAX_CONNECTIONS} open");
            }
        }
    }

    /// Serves one stream of the guest's channel.
    pub async fn serve_connection(self: Arc<Self>, stream: impl Port) {
        connection::serve(self, stream).await
    }

    pub fn meter(&self) -> &Meter {
        &self.dialer.meter
    }

    fn links(&self) -> MutexGuard<'_, DownloadGrants> {
        lock(&self.links)
    }
}
