//! The state that requests share. Sandboxes are not part of it: they are in the store, and so outlive the server.

use crate::problem::{ApiResult, Code, Problem};
use crate::server_progress::ServerProgress;
use crate::{Address, Tls, Tokens};
use axum::http::StatusCode;
use sbx_base::progress::Progress;
use sbx_base::sync::lock;
use sbx_base::time::HumanDuration;
use sbx_net::Host;
use sbx_sandbox::client::exec_stream::Input;
use sbx_sandbox::create::api_scope::ApiScope;
use sbx_sandbox::model::lease;
use sbx_sandbox::{Context, Lease, Name, Sandbox, Store, driver, removal};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

const SWEEP_INTERVAL: Duration = Duration::from_secs(2);
/// The lease of a sandbox that is still being created. Its real one begins when it is ready.
pub const CREATION_TTL: HumanDuration = HumanDuration(Duration::from_secs(600));

pub struct Settings {
    pub name: Name,
    pub address: Address,
    pub tls: Option<Tls>,
    pub hosts: Vec<Host>,
    pub tokens: Tokens,
    pub scope: ApiScope,
    pub max_sandboxes: usize,
    pub ttl: HumanDuration,
    pub max_ttl: HumanDuration,
}

pub struct Server {
    pub settings: Settings,
    pub store: Store,
    pub progress: ServerProgress,
    /// The sandboxes that are being created.
    creating: Mutex<BTreeSet<Name>>,
    /// The streamed commands, by sandbox and id.
    inputs: Mutex<BTreeMap<(Name, String), Input>>,
    response_counts: Mutex<BTreeMap<u16, u64>>,
}

/// A slot under `max_sandboxes`. Unless it is [kept](Self::keep), dropping it removes its sandbox: the caller has
/// disconnected, and would never learn the name.
pub struct Reservation {
    server: Arc<Server>,
    pub name: Name,
    is_kept: bool,
}

impl Server {
    pub fn new(settings: Settings, progress: Arc<dyn Progress + Send>) -> anyhow::Result<Self> {
        Ok(Self {
            store: Store::new(&sbx_base::home::Home::locate(&settings.scope.env)?),
            settings,
            progress: ServerProgress::new(progress),
            creating: Mutex::default(),
            inputs: Mutex::default(),
            response_counts: Mutex::default(),
        })
    }

    /// Applies this server's scope to the sandboxes of an earlier one, and pauses any that does not fit it.
    pub fn adopt_sandboxes(&self) -> anyhow::Result<()> {
        let scope = &self.settings.scope;
        let ctx = self.settings.scope.context(&self.progress)?;
        for sandbox in self.store.list()?.iter().filter(|sandbox| self.is_ours(sandbox)) {
            let imposed = scope.impose_on(&ctx, sandbox);
            if let Err(error) = imposed.and_then(|()| scope.covers(&sandbox.spec()?)) {
                self.progress.notice(&format!("pausing {}: {}", sandbox.name, sbx_base::error::causes(&error)));
                // Pausing also fails for a sandbox that is stopped, which is as good.
                if let Err(error) = driver::pause(sandbox)
                    && sandbox.is_running()
                {
                    self.progress.notice(&format!(
                        "cannot pause {}: {}",
                        sandbox.name,
                        sbx_base::error::causes(&error)
                    ));
                }
            }
        }
        Ok(())
    }

    /// Finds only a sandbox that this server created. The user's own are invisible to API callers.
    pub fn find(&self, name: &Name) -> Option<Sandbox> {
        self.store.find(name).filter(|sandbox| self.is_ours(sandbox) && !lock(&self.creating).contains(name))
    }

    fn is_ours(&self, sandbox: &Sandbox) -> bool {
        // A sandbox whose lease cannot be read stays invisible.
        let lease = lease::load(sandbox).ok().flatten();
        lease.is_some_and(|lease| lease.server == self.settings.name && !lease.expires.has_passed())
    }

    pub fn list(&self) -> ApiResult<Vec<Sandbox>> {
        Ok(self.store.list()?.iter().filter_map(|sandbox| self.find(&sandbox.name)).collect())
    }

    pub fn lease(&self, ttl: HumanDuration) -> Lease {
        Lease::from_now(&self.settings.name, ttl)
    }

    pub fn ttl(&self, seconds: Option<std::num::NonZeroU32>) -> ApiResult<HumanDuration> {
        let ttl = seconds.map(|seconds| HumanDuration(Duration::from_secs(seconds.get().into())));
        let limit = self.settings.max_ttl;
        if ttl.is_some_and(|ttl| ttl.0 > limit.0) {
            let message = format!("a sandbox of this server lives for at most {limit} at a time");
            return Err(Code::Forbidden.because(message, "renew it in time; or restart the server with --max-ttl"));
        }
        Ok(ttl.unwrap_or(self.settings.ttl))
    }

    pub fn reserve(self: &Arc<Self>) -> ApiResult<Reservation> {
        let name = Name::derive("api", &sbx_base::random::hex::<6>()?);
        let limit = self.settings.max_sandboxes;
        let mut creating = lock(&self.creating);
        let made = self.store.list()?.into_iter().filter(|it| !creating.contains(&it.name) && self.is_ours(it)).count();
        if made + creating.len() >= limit {
            let message = format!("the server already has as many sandboxes as it may, which is {limit}");
            return Err(Code::TooMany.because(message, "remove one; or restart the server with --max-sandboxes"));
        }
        creating.insert(name.clone());
        Ok(Reservation { server: self.clone(), name, is_kept: false })
    }

    /// Runs `work` on a blocking thread. It completes even if the caller disconnects.
    pub async fn work<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self, &Context<'_>) -> ApiResult<T> + Send + 'static,
    ) -> ApiResult<T> {
        let server = self.clone();
        tokio::task::spawn_blocking(move || work(&server, &server.settings.scope.context(&server.progress)?)).await?
    }

    /// Like [`Self::work`], for a sandbox that may be removed meanwhile.
    pub async fn work_on<T: Send + 'static>(
        self: &Arc<Self>,
        sandbox: &Sandbox,
        work: impl FnOnce(&Self, &Context<'_>, &Sandbox) -> ApiResult<T> + Send + 'static,
    ) -> ApiResult<T> {
        let own = sandbox.clone();
        let done = self.work(move |server, ctx| work(server, ctx, &own)).await;
        done.map_err(|problem| self.unless_gone(&sandbox.name, problem))
    }

    /// Replaces `problem` with a 404 if the sandbox has been removed, since that is then the cause.
    pub fn unless_gone(&self, name: &Name, problem: Problem) -> Problem {
        if self.find(name).is_none() { missing(name.as_str()) } else { problem }
    }

    pub fn inputs(&self) -> MutexGuard<'_, BTreeMap<(Name, String), Input>> {
        lock(&self.inputs)
    }

    pub fn count(&self, status: StatusCode) {
        *lock(&self.response_counts).entry(status.as_u16()).or_default() += 1;
    }

    pub fn response_counts(&self) -> BTreeMap<u16, u64> {
        lock(&self.response_counts).clone()
    }

    /// Removes expired sandboxes that are paused or stopped. A running one is removed by its supervisor.
    pub async fn sweep_forever(self: &Arc<Self>) {
        loop {
            let server = self.clone();
            if tokio::task::spawn_blocking(move || removal::sweep(&server.store)).await.is_err() {
                tracing::warn!("a sweep of expired sandboxes did not finish");
            }
            tokio::time::sleep(SWEEP_INTERVAL).await;
        }
    }
}

pub fn missing(name: &str) -> Problem {
    Code::NotFound.because(format!("there is no sandbox {name:?}; its time may have run out"), "GET /v1/sandboxes")
}

impl Reservation {
    pub fn keep(mut self) {
        self.is_kept = true;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let server = self.server.clone();
        let name = self.name.clone();
        let Some(abandoned) = server.store.find(&name).filter(|_| !self.is_kept) else {
            lock(&server.creating).remove(&name);
            return;
        };
        std::thread::spawn(move || {
            if let Err(error) = removal::discard(&server.store, &abandoned) {
                tracing::warn!("cannot remove the abandoned sandbox {name}: {}", sbx_base::error::causes(&error));
            }
            lock(&server.creating).remove(&name);
        });
    }
}
