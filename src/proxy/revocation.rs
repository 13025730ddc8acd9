//! Remembers why each connection and request was allowed, so that it can be cut once that no longer holds.

use crate::access::Access;
use sbx_base::sync::lock;
use sbx_packages::LinkGrants;
use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use tokio_util::sync::CancellationToken;

/// Whether something is still allowed, under these settings.
pub type Check = Arc<dyn Fn(&Arc<Access>, &LinkGrants) -> bool + Send + Sync>;

type Entries = Arc<Mutex<HashMap<u64, Entry>>>;

#[derive(Default)]
pub struct Watchlist {
    entries: Entries,
    next_id: AtomicU64,
}

struct Entry {
    cut: CancellationToken,
    check: Check,
}

/// Its entry leaves the list when this is dropped.
pub struct WatchGuard {
    entries: Entries,
    id: u64,
}

impl Watchlist {
    pub fn add(&self, cut: CancellationToken, check: Check) -> WatchGuard {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        lock(&self.entries).insert(id, Entry { cut, check });
        WatchGuard { entries: self.entries.clone(), id }
    }

    pub fn cut_unless(&self, mut passes: impl FnMut(&Check) -> bool) {
        for entry in lock(&self.entries).values() {
            if !passes(&entry.check) {
                entry.cut.cancel();
            }
        }
    }
}

impl Drop for WatchGuard {
    fn drop(&mut self) {
        lock(&self.entries).remove(&self.id);
    }
}
