//! Remembers why each connection and request was allowed, so that it can be cut once that no longer holds.

use crate::{Access, Proxy};
use sbx_base::sync::lock;
use sbx_packages::DownloadGrants;
use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use tokio_util::sync::CancellationToken;

type Test = Box<dyn Fn(Arc<Access>, &DownloadGrants) -> bool + Send>;

#[derive(Default)]
pub struct Leases {
    held: Mutex<HashMap<u64, (CancellationToken, Test)>>,
    next: AtomicU64,
}

/// It ends when it is dropped.
pub struct Lease(Arc<Proxy>, u64);

impl Proxy {
    /// `cut` is cancelled if `holds` ever fails.
    pub(crate) fn lease(
        self: &Arc<Self>,
        cut: &CancellationToken,
        holds: impl Fn(Arc<Access>, &DownloadGrants) -> bool + Send + 'static,
    ) -> Lease {
        let mut held = lock(&self.leases.held);
        // Things may have changed while it was dialled.
        if !holds((self.access)(), &self.links()) {
            cut.cancel();
        }
        let number = self.leases.next.fetch_add(1, Ordering::Relaxed);
        held.insert(number, (cut.clone(), Box::new(holds)));
        Lease(self.clone(), number)
    }

    /// Cuts the connections that are no longer allowed.
    pub fn enforce(&self) {
        let (held, access) = (lock(&self.leases.held), (self.access)());
        self.end_host_servers(Some(&access));
        let (is_unlogged, links) = (self.audit.problem().is_some(), self.links());
        held.values()
            .filter(|(_, holds)| is_unlogged || !holds(access.clone(), &links))
            .for_each(|(cut, _)| cut.cancel());
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        lock(&self.0.leases.held).remove(&self.1);
    }
}
