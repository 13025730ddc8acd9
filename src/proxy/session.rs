//! What the requests of one connection share: where they go, how they are treated, and the connections to the server.

use crate::access::Access;
use crate::approval::{ApprovalRequest, Attempt, Extent, Wait};
use crate::connection::no_rule::NoRuleConnection;
use crate::failure::Failure;
use crate::revocation::{Check, WatchGuard};
use crate::state::Proxy;
use crate::upstream::pool::Pool;
use crate::upstream::version::HttpVersion;
use sbx_base::sync::lock;
use sbx_net::Destination;
use sbx_packages::LinkGrants;
use sbx_policy::{Effect, Rule};
use std::ops::Deref;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio_util::sync::CancellationToken;
use url::Url;

pub struct Session {
    pub proxy: Arc<Proxy>,
    pub destination: Destination,
    pub state: State,
    pub is_encrypted: bool,
    /// What the guest speaks, and so what the server is offered.
    pub version: HttpVersion,
    /// Ends the connection.
    pub cut: CancellationToken,
    pub pool: Pool,
    /// What the user approved for this connection alone.
    approved_once: Mutex<Vec<Rule>>,
}

pub enum State {
    /// Each request is decided by the policy.
    Open,
    /// No rule allows the host, but a request may yet turn out to be a download that a registry links to.
    NoRule(NoRuleConnection),
    /// The connection as a whole failed, and every request gets this for its response.
    Refused(Failure),
    /// From the guest to sbx's MCP gateway.
    McpGateway,
    /// From that gateway to the remote MCP server of this name, under that server's own access.
    McpServer(String),
}

/// One session's [`Access`] at one moment. A request is decided, given its secrets and sent under one of these.
#[derive(Clone)]
pub struct AccessSnapshot {
    /// The sandbox's own, which tells whether the settings have changed since.
    source: Arc<Access>,
    effective: Arc<Access>,
}

impl Deref for AccessSnapshot {
    type Target = Access;

    fn deref(&self) -> &Access {
        &self.effective
    }
}

fn effective(source: &Arc<Access>, mcp_server: Option<&str>, approved_once: &[Rule]) -> Arc<Access> {
    let access = match mcp_server {
        Some(name) => source.mcp.get(name).map(|server| server.access.clone()).unwrap_or_default(),
        None => source.clone(),
    };
    if approved_once.is_empty() {
        return access;
    }
    Arc::new(Access { policy: access.policy.with(approved_once), ..(*access).clone() })
}

impl Session {
    pub fn new(proxy: Arc<Proxy>, destination: Destination) -> Self {
        Self {
            proxy,
            destination,
            state: State::Open,
            is_encrypted: false,
            version: HttpVersion::Http1,
            cut: CancellationToken::new(),
            pool: Pool::default(),
            approved_once: Mutex::default(),
        }
    }

    /// One for the proxy's own requests on this one's behalf. They are cut together.
    pub fn sibling(&self, destination: Destination, is_encrypted: bool, state: State) -> Arc<Self> {
        let mut session = Self::new(self.proxy.clone(), destination);
        session.is_encrypted = is_encrypted;
        session.state = state;
        session.cut = self.cut.clone();
        Arc::new(session)
    }

    pub fn scheme(&self) -> &'static str {
        if self.is_encrypted { "https" } else { "http" }
    }

    /// `target` is a path and a query.
    pub fn url(&self, target: &str) -> Option<Url> {
        format!("{}://{}{target}", self.scheme(), self.destination).parse().ok()
    }

    /// It gets a verdict of its own, so that its end is not taken for a refusal.
    pub fn account_for(&self) {
        if let State::NoRule(connection) = &self.state {
            connection.mark_accounted_for();
        }
    }

    /// Records the failure now, whether or not the client stays to hear it. The first one stands.
    pub fn refuse(&mut self, failure: Failure) {
        self.account_for();
        if !matches!(self.state, State::Refused(_)) {
            self.proxy.record_failure(&self.destination, None, &failure);
            self.state = State::Refused(failure);
        }
    }

    pub fn is_refused(&self) -> bool {
        matches!(self.state, State::Refused(_) | State::NoRule(_))
    }

    pub fn mcp_server(&self) -> Option<&str> {
        match &self.state {
            State::McpServer(name) => Some(name),
            _ => None,
        }
    }

    pub fn snapshot(&self) -> AccessSnapshot {
        let source = self.proxy.access();
        AccessSnapshot { effective: effective(&source, self.mcp_server(), &lock(&self.approved_once)), source }
    }

    pub fn is_current(&self, snapshot: &AccessSnapshot) -> bool {
        Arc::ptr_eq(&snapshot.source, &self.proxy.access())
    }

    /// Queues it for the user, and returns the wait for their answer, if there is to be one.
    pub fn ask(&self, refused_under: &AccessSnapshot, wanted: &ApprovalRequest, attempt: Attempt) -> Option<Wait> {
        let wait = self.proxy.ask(wanted, attempt, Some(Duration::ZERO));
        // Another thread may have enforced a new rule just before it was in the queue.
        if !self.is_current(refused_under) {
            self.proxy.queue.settle(&self.proxy.access().policy);
        }
        wait
    }

    /// Uses up the user's one-time approval, if there is one. Later snapshots then allow it.
    pub fn take_approval(&self, wanted: &ApprovalRequest) {
        if let Some(extent) = self.proxy.approvals.take(wanted) {
            self.approve_once(wanted, &extent);
        }
    }

    pub fn approve_once(&self, wanted: &ApprovalRequest, extent: &Extent) {
        lock(&self.approved_once).extend(wanted.entry(Effect::Allow, extent).rules("approved once", &|_| Vec::new()));
    }

    /// Has the connection cut as soon as `is_allowed` no longer holds. That is checked now too, since the settings may
    /// have changed during the dial, unless it is known to hold under a snapshot that is still current.
    pub fn watch(
        &self,
        holds_under: Option<&AccessSnapshot>,
        is_allowed: impl Fn(&Access, &LinkGrants) -> bool + Send + Sync + 'static,
    ) -> Result<WatchGuard, Failure> {
        let approved_once = lock(&self.approved_once).clone();
        let mcp_server = self.mcp_server().map(str::to_owned);
        let check: Check = Arc::new(move |source, grants| {
            is_allowed(&effective(source, mcp_server.as_deref(), &approved_once), grants)
        });
        // It goes on the list first, so that no change can fall between the check and the list.
        let guard = self.proxy.watchlist.add(self.cut.clone(), check.clone());
        let current = self.proxy.access();
        let is_unchanged = holds_under.is_some_and(|snapshot| Arc::ptr_eq(&snapshot.source, &current));
        if !is_unchanged && !check(&current, &self.proxy.grants()) {
            self.cut.cancel();
            return Err(Failure::Rejected("the sandbox's settings changed before it could be sent"));
        }
        Ok(guard)
    }
}
