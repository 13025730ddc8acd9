//! What all of one sandbox's connections share.

use crate::access::{Access, AccessSource};
use crate::approval::{ApprovalRequest, Attempt, Extent, OneTimeApprovals, Outcome, Queue, Wait};
use crate::ca::CertAuthority;
use crate::connection::no_rule::NoRuleHosts;
use crate::counters::Counters;
use crate::failure::Subject;
use crate::revocation::Watchlist;
use crate::threads::Threads;
use crate::token_meter::TokenMeter;
use crate::upstream::api_client::ApiClient;
use crate::upstream::dial::Dialer;
use crate::upstream::meter::Meter;
use anyhow::Result;
use sbx_audit::{Decision, Recorder};
use sbx_mcp::{Bridges, Place};
use sbx_net::HostNetwork;
use sbx_packages::gateway::{Gateway, IsLocked};
use sbx_packages::{Cache, LinkGrants};
use sbx_policy::{Denial, Permit, Request};
use sbx_secrets::SecretCache;
use std::sync::{Arc, MutexGuard};
use std::time::Duration;
use tokio::sync::Semaphore;
use tokio::time::timeout;

const MAX_REQUESTS: usize = 2048;
const MAX_BUFFERED_BYTES: usize = 256 << 20;
const MAX_WEBHOOK_CALLS: usize = 64;
const MAX_MCP_MESSAGES: usize = 64;
/// For a thread that is stuck, as on a disk that does not respond.
const THREAD_TIMEOUT: Duration = Duration::from_secs(1);

/// What a sandbox's proxy keeps and looks up on the host. One that only builds an image has none of it.
#[derive(Default)]
pub struct Records {
    pub log: Counters,
    pub tokens: TokenMeter,
    pub audit: Arc<Recorder>,
    pub cache: Option<Cache>,
    pub is_locked: Option<IsLocked>,
}

pub struct Proxy {
    /// For the command that a refusal suggests.
    pub(crate) sandbox: Option<String>,
    access: AccessSource,
    pub(crate) authority: CertAuthority,
    pub(crate) dialer: Dialer,
    pub(crate) api_client: ApiClient,
    pub(crate) secret_values: SecretCache,
    pub(crate) watchlist: Watchlist,
    pub(crate) approvals: OneTimeApprovals,
    pub(crate) no_rule_hosts: NoRuleHosts,
    pub(crate) packages: Arc<Gateway>,
    pub(crate) mcp_bridges: Bridges,
    pub(crate) limits: Limits,
    pub(crate) threads: Threads,
    pub queue: Arc<Queue>,
    pub log: Counters,
    pub tokens: TokenMeter,
    pub audit: Arc<Recorder>,
    #[cfg(test)]
    pub(crate) request_decisions: std::sync::atomic::AtomicUsize,
}

/// What a guest may have in flight, over all its connections. Past a limit a request is refused: were it to wait, its
/// unread bytes could stall the others of its connection.
pub struct Limits {
    pub requests: Arc<Semaphore>,
    /// A permit for each byte of the requests' bodies that are buffered.
    pub buffered_bytes: Arc<Semaphore>,
    /// Each is held whole.
    pub mcp_messages: Semaphore,
    /// Each takes a thread. These do wait, since their bodies have been read.
    pub webhook_calls: Arc<Semaphore>,
}

impl Proxy {
    pub fn new(
        sandbox: Option<String>,
        access: AccessSource,
        authority: CertAuthority,
        network: &HostNetwork,
        Records { log, tokens, audit, cache, is_locked }: Records,
    ) -> Result<Arc<Self>> {
        let dialer = Dialer::new(network)?;
        Ok(Arc::new(Self {
            packages: Gateway::new(sandbox.clone(), audit.clone(), cache, is_locked, &network.roots)?.into(),
            sandbox,
            access,
            authority,
            api_client: ApiClient { network: network.clone(), meter: dialer.meter.clone() },
            dialer,
            secret_values: SecretCache::default(),
            watchlist: Watchlist::default(),
            approvals: OneTimeApprovals::default(),
            no_rule_hosts: NoRuleHosts::default(),
            mcp_bridges: Bridges::default(),
            limits: Limits {
                requests: Semaphore::new(MAX_REQUESTS).into(),
                buffered_bytes: Semaphore::new(MAX_BUFFERED_BYTES).into(),
                mcp_messages: Semaphore::new(MAX_MCP_MESSAGES),
                webhook_calls: Semaphore::new(MAX_WEBHOOK_CALLS).into(),
            },
            threads: Threads::default(),
            queue: log.queue.clone(),
            log,
            tokens,
            audit,
            #[cfg(test)]
            request_decisions: 0.into(),
        }))
    }

    /// For a guest whose access never changes.
    pub fn fixed(access: Access, authority: CertAuthority, network: &HostNetwork) -> Result<Arc<Self>> {
        let access = Arc::new(access);
        Self::new(None, Box::new(move || access.clone()), authority, network, Records::default())
    }

    pub fn meter(&self) -> &Meter {
        &self.dialer.meter
    }

    /// The connections that wait for this host get it, or else the next one. Anything narrower is for one connection.
    pub fn allow_once(&self, wanted: &ApprovalRequest, extent: Extent) {
        if !wanted.is_for_host() {
            self.approvals.add(wanted.clone(), extent);
            self.queue.answer(wanted, Outcome::Answered, true);
        } else if !self.queue.answer(wanted, Outcome::AllowedOnce(extent.clone()), true) {
            self.approvals.add(wanted.clone(), extent);
        }
    }

    /// Takes it out of the queue. What waits for it is decided by the rules as they are now.
    pub fn dismiss(&self, wanted: &ApprovalRequest) {
        self.queue.answer(wanted, Outcome::Answered, false);
    }

    /// Cuts the connections that are no longer allowed, and ends the waits that a rule now decides.
    pub fn enforce(&self) {
        let access = self.access();
        self.queue.settle(&access.policy);
        self.end_host_servers(Some(&access));
        if self.audit.problem().is_some() {
            self.watchlist.cut_unless(|_| false);
        } else {
            // Fetched again with the list locked, so that nothing on it was decided under newer settings.
            let mut current = None;
            self.watchlist.cut_unless(|check| check(current.get_or_insert_with(|| self.access()), &self.grants()));
        }
    }

    /// Returns once what has arrived from the guest so far is in the logs.
    pub async fn catch_up(&self) {
        if timeout(THREAD_TIMEOUT, self.threads.catch_up()).await.is_err() {
            tracing::warn!("the proxy does not respond, so its log may be incomplete");
        }
    }

    /// Ends every connection and MCP server, and serves nothing more.
    pub async fn stop(&self) {
        if timeout(THREAD_TIMEOUT, self.threads.stop()).await.is_err() {
            tracing::warn!("the proxy did not stop in time");
        }
        self.end_host_servers(None);
    }

    /// Ends the MCP servers on the host that `access` no longer has. With none, all.
    pub fn end_host_servers(&self, access: Option<&Access>) {
        self.mcp_bridges.keep(|name, running| {
            let place = access.and_then(|access| access.mcp.get(name)).map(|it| &it.server.place);
            matches!(place, Some(Place::Host { program }) if program == running)
        });
    }

    /// The settings that are in force now.
    pub(crate) fn access(&self) -> Arc<Access> {
        (self.access)()
    }

    pub(crate) fn grants(&self) -> MutexGuard<'_, LinkGrants> {
        self.packages.grants()
    }

    pub(crate) fn decide_request(&self, access: &Access, request: &Request) -> Result<Permit, Denial> {
        #[cfg(test)]
        self.request_decisions.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        access.policy.decide_request(request, &self.grants())
    }

    pub(crate) fn is_noise(&self, subject: Subject<'_>) -> bool {
        self.access().policy.is_noise(subject.destination, subject.request)
    }

    /// Queues it for the user. `None` if it is not to wait, as is always so with no `at_least`.
    pub(crate) fn ask(&self, wanted: &ApprovalRequest, attempt: Attempt, at_least: Option<Duration>) -> Option<Wait> {
        // No answer could let a sandbox that is offline reach the host.
        let is_for_network = wanted.package.is_none() && wanted.detail.is_none();
        if is_for_network && self.access().policy.check_online(&wanted.destination).is_err() {
            return None;
        }
        let asked = self.queue.ask(wanted, attempt, at_least);
        if asked.is_new {
            self.audit.record(wanted.event("ask").decided(Decision::Hold));
        }
        asked.wait
    }
}
