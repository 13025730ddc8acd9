//! Connections to a host that no rule allows, which close without a request.
//!
//! Such a connection is a refusal to report: its client speaks another protocol, or does not trust the CA. But a client
//! that downloads in parallel dials several at once, and drops the spare ones. So where connections to a host overlap and
//! one of them carries a request, the verdict on that request is the only one.

use crate::state::Proxy;
use sbx_base::sync::lock;
use sbx_net::Destination;
use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

/// How long a refusal waits for a request on a connection that is still open.
const GRACE: Duration = Duration::from_secs(5);

/// The hosts to which such connections are open.
#[derive(Default)]
pub struct NoRuleHosts(Mutex<HashMap<Destination, Weak<Overlapping>>>);

/// What the overlapping connections to one host share.
struct Overlapping {
    proxy: Arc<Proxy>,
    destination: Destination,
    is_accounted_for: AtomicBool,
    /// Those that have closed, and are not yet recorded.
    closed: AtomicUsize,
}

pub struct NoRuleConnection(Arc<Overlapping>);

impl NoRuleConnection {
    pub fn open(proxy: &Arc<Proxy>, destination: &Destination) -> Self {
        let mut hosts = lock(&proxy.no_rule_hosts.0);
        let overlapping = hosts.get(destination).and_then(Weak::upgrade).unwrap_or_else(|| {
            Arc::new(Overlapping {
                proxy: proxy.clone(),
                destination: destination.clone(),
                is_accounted_for: false.into(),
                closed: 0.into(),
            })
        });
        hosts.insert(destination.clone(), Arc::downgrade(&overlapping));
        Self(overlapping)
    }

    /// It has come to a request or a failure, which gets a verdict of its own.
    pub fn mark_accounted_for(&self) {
        self.0.is_accounted_for.store(true, Relaxed);
    }
}

impl Drop for NoRuleConnection {
    fn drop(&mut self) {
        let is_first = self.0.closed.fetch_add(1, Relaxed) == 0;
        if is_first
            && Arc::strong_count(&self.0) > 1
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let overlapping = Arc::downgrade(&self.0);
            runtime.spawn(async move {
                tokio::time::sleep(GRACE).await;
                if let Some(overlapping) = overlapping.upgrade() {
                    overlapping.record_closed();
                }
            });
        }
    }
}

impl Overlapping {
    fn record_closed(&self) {
        let closed = self.closed.swap(0, Relaxed);
        if !self.is_accounted_for.load(Relaxed) {
            for _ in 0..closed {
                self.proxy.record_unused_connection(&self.destination);
            }
        }
    }
}

impl Drop for Overlapping {
    fn drop(&mut self) {
        self.record_closed();
        let mut hosts = lock(&self.proxy.no_rule_hosts.0);
        // A new connection may have taken its place.
        if hosts.get(&self.destination).is_some_and(|known| known.strong_count() == 0) {
            hosts.remove(&self.destination);
        }
    }
}
