//! What one sandbox's gateway has, and what it has learned.

use crate::cache::Key;
use crate::{Cache, Ecosystem, LinkGrants, Package, PackageName, PackageRules};
use sbx_audit::Recorder;
use sbx_base::sync::lock;
use sbx_net::Destination;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use tokio::sync::{OnceCell, Semaphore};
use url::Url;

/// Of each thing that a guest or a registry can make the gateway remember.
pub const MAX_REMEMBERED: usize = 50_000;
/// A listing is held whole while it is read, so only a few are at once.
const MAX_LISTING_READERS: usize = 4;

/// Whether a lock file of the project's has this package. It may wait for the disk.
pub type IsLocked = Arc<dyn Fn(&PackageName) -> bool + Send + Sync>;

pub struct Gateway {
    /// For the command that a refusal suggests.
    pub(super) sandbox: Option<String>,
    pub(super) audit: Arc<Recorder>,
    pub(super) cache: Option<Cache>,
    /// In bytes.
    cached_since_trim: AtomicU64,
    /// Stands for the CAs that the host trusts, and is part of every cache key.
    pub(super) trust_key: Key,
    /// Stands for a login that no other sandbox is known to share.
    pub(super) nonce: String,
    pub(super) is_locked: Option<IsLocked>,
    pub(super) listing_readers: Semaphore,
    grants: Mutex<LinkGrants>,
    /// By the user, with all that those depend on.
    pub(super) approved: Mutex<HashSet<PackageName>>,
    /// The hosts that listings have linked to.
    pub(super) file_hosts: Mutex<HashSet<(Destination, Ecosystem)>>,
    /// Set once those that earlier sandboxes found have been added.
    pub(super) file_hosts_loaded: OnceCell<()>,
    /// Set once the registries have been asked for theirs.
    pub(super) file_hosts_probed: OnceCell<()>,
    /// The files whose URLs do not tell what they are, with their registries.
    pub(super) opaque_files: Mutex<HashMap<String, (Package, Url)>>,
    /// The suites that the guest uses in each of apt's archives, with the components whose lists have been asked for.
    pub(super) apt_suites: Mutex<BTreeMap<(Url, String), Vec<String>>>,
}

impl Gateway {
    /// `ca_certs` are those that the host trusts, in DER.
    pub fn new(
        sandbox: Option<String>,
        audit: Arc<Recorder>,
        cache: Option<Cache>,
        is_locked: Option<IsLocked>,
        ca_certs: &[impl AsRef<[u8]>],
    ) -> anyhow::Result<Self> {
        let mut ca_certs = Vec::from_iter(ca_certs.iter().map(AsRef::as_ref));
        ca_certs.sort_unstable();
        Ok(Self {
            sandbox,
            audit,
            cache,
            cached_since_trim: u64::MAX.into(),
            trust_key: Key::of(ca_certs),
            nonce: sbx_base::random::hex::<16>()?,
            is_locked,
            listing_readers: Semaphore::new(MAX_LISTING_READERS),
            grants: Mutex::default(),
            approved: Mutex::default(),
            file_hosts: Mutex::default(),
            file_hosts_loaded: OnceCell::new(),
            file_hosts_probed: OnceCell::new(),
            opaque_files: Mutex::default(),
            apt_suites: Mutex::default(),
        })
    }

    /// The downloads that registries have pointed to.
    pub fn grants(&self) -> MutexGuard<'_, LinkGrants> {
        lock(&self.grants)
    }

    /// Trims the cache after the first file, and then now and again.
    pub(super) fn cache_grew(&self, size: u64) {
        let total = self.cached_since_trim.load(Relaxed).saturating_add(size);
        match self.cache.clone() {
            Some(cache) if total >= cache.slack() => {
                self.cached_since_trim.store(0, Relaxed);
                tokio::task::spawn_blocking(move || cache.trim());
            }
            _ => self.cached_since_trim.store(total, Relaxed),
        }
    }

    /// Approving a package approves what it `needs`. A lock file's entry does not: a hijacked release may need anything.
    pub(super) fn approve_dependencies(&self, rules: &PackageRules, name: &PackageName, needs: &[PackageName]) {
        let mut approved = lock(&self.approved);
        if (rules.allows(name) || approved.contains(&name.folded())) && approved.len() < MAX_REMEMBERED {
            approved.extend(needs.iter().take(MAX_REMEMBERED).map(PackageName::folded));
        }
    }
}
