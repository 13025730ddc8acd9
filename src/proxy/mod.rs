//! The only way out of a guest. Each connection is decided, then tunnelled, opened or refused.

mod ca;
mod connection;
mod dial;
#[cfg(any(test, feature = "fuzz"))]
pub mod hostile;
mod http;
mod index;
mod log;
mod redirect;
mod refusal;
mod sniff;
#[cfg(test)]
mod tests;

pub use ca::Authority;
pub use log::{Log, Summary, Tally};
pub use redirect::Redirect;

use crate::policy::{Links, Policy};
use crate::protocol::channel::Incoming;
use crate::registry::Registries;
use crate::secret::Broker;
use anyhow::Result;
use rustls::pki_types::CertificateDer;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use tokio::sync::Semaphore;

/// All that a sandbox is allowed, at one moment.
#[derive(Default)]
pub struct Access {
    pub policy: Policy,
    pub broker: Broker,
    pub redirects: Vec<Redirect>,
    /// Those whose indexes are read for download links.
    pub registries: Registries,
}

/// Asked afresh for every connection and request, so that a change applies at once.
pub type AccessSource = Box<dyn Fn() -> Arc<Access> + Send + Sync>;

pub struct Proxy {
    /// For the command that a refusal suggests.
    sandbox: Option<String>,
    access: AccessSource,
    authority: Authority,
    dialler: dial::Dialler,
    links: Mutex<Links>,
    /// An index is held whole while it is read, so only a few are at once.
    index_readers: Semaphore,
    pub log: Log,
}

impl Proxy {
    pub fn new(
        sandbox: Option<String>,
        access: AccessSource,
        authority: Authority,
        roots: &[CertificateDer<'static>],
        log: Log,
    ) -> Result<Arc<Self>> {
        let dialler = dial::Dialler::new(roots)?;
        Ok(Arc::new(Self {
            sandbox,
            access,
            authority,
            dialler,
            links: Mutex::default(),
            index_readers: Semaphore::new(4),
            log,
        }))
    }

    /// Serves the guest's connections until the channel closes.
    pub async fn serve(self: Arc<Self>, mut incoming: Incoming) {
        while let Some(stream) = incoming.recv().await {
            tokio::spawn(connection::serve(self.clone(), stream));
        }
    }

    fn links(&self) -> MutexGuard<'_, Links> {
        self.links.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
