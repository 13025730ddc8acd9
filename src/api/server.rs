//! What all requests share. Sandboxes are not part of that: they are in the store, and so outlive the server.

use crate::problem::{Answer, Code, Problem};
use crate::unattended::Unattended;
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
/// The lease of one that is still being made. Its real one begins when it is ready.
pub const WHILE_MADE: HumanDuration = HumanDuration(Duration::from_secs(600));

pub struct Settings {
    pub name: Name,
    pub address: Address,
    pub tls: Option<Tls>,
    pub hosts: Vec<Host>,
    pub tokens: Tokens,
    pub offer: ApiScope,
    pub max_sandboxes: usize,
    pub ttl: HumanDuration,
    pub max_ttl: HumanDuration,
}

pub struct Server {
    pub settings: Settings,
    pub store: Store,
    pub progress: Unattended,
    /// The sandboxes that are being made.
    coming: Mutex<BTreeSet<Name>>,
    /// The streamed commands, by sandbox and id.
    inputs: Mutex<BTreeMap<(Name, String), Input>>,
    answers: Mutex<BTreeMap<u16, u64>>,
}

/// One place under the cap. Unless it is [kept](Self::keep), its sandbox goes with it: the caller has left, and would never learn the name.
pub struct Place {
    server: Arc<Server>,
    pub name: Name,
    is_kept: bool,
}

impl Server {
    pub fn new(settings: Settings, progress: Arc<dyn Progress + Send>) -> anyhow::Result<Self> {
        Ok(Self {
            store: Store::new(&sbx_base::home::Home::locate(&settings.offer.env)?),
            settings,
            progress: Unattended::new(progress),
            coming: Mutex::default(),
            inputs: Mutex::default(),
            answers: Mutex::default(),
        })
    }

    /// Before any request, for the sandboxes of an earlier server. One that cannot be brought in line is paused.
    pub fn take_over(&self) -> anyhow::Result<()> {
        let (offer, ctx) = (&self.settings.offer, self.settings.offer.context(&self.progress)?);
        for sandbox in self.store.list()?.iter().filter(|sandbox| self.is_ours(sandbox)) {
            let imposed = offer.impose_on(&ctx, sandbox);
            if let Err(error) = imposed.and_then(|()| offer.covers(&sandbox.spec()?)) {
                self.progress.notice(&format!("pausing {}: {}", sandbox.name, sbx_base::error::causes(&error)));
                let _ = driver::pause(sandbox);
            }
        }
        Ok(())
    }

    /// Only one that this server made. The user's own are not there for a caller.
    pub fn find(&self, name: &Name) -> Option<Sandbox> {
        self.store.find(name).filter(|sandbox| self.is_ours(sandbox) && !lock(&self.coming).contains(name))
    }

    fn is_ours(&self, sandbox: &Sandbox) -> bool {
        let lease = lease::load(sandbox).ok().flatten();
        lease.is_some_and(|lease| lease.server == self.settings.name && !lease.expires.has_passed())
    }

    pub fn list(&self) -> Answer<Vec<Sandbox>> {
        Ok(self.store.list()?.iter().filter_map(|sandbox| self.find(&sandbox.name)).collect())
    }

    pub fn lease(&self, ttl: HumanDuration) -> Lease {
        Lease::from_now(&self.settings.name, ttl)
    }

    pub fn ttl(&self, seconds: Option<std::num::NonZeroU32>) -> Answer<HumanDuration> {
        let (ttl, most) =
            (seconds.map(|seconds| HumanDuration(Duration::from_secs(seconds.get().into()))), self.settings.max_ttl);
        if ttl.is_some_and(|ttl| ttl.0 > most.0) {
            let message = format!("a sandbox of this server lives for at most {most} at a time");
            return Err(Code::Forbidden.because(message, "renew it in time; or restart the server with --max-ttl"));
        }
        Ok(ttl.unwrap_or(self.settings.ttl))
    }

    pub fn reserve(self: &Arc<Self>) -> Answer<Place> {
        let (name, most) = (Name::derive("api", &sbx_base::random::hex::<6>()?), self.settings.max_sandboxes);
        let mut coming = lock(&self.coming);
        let made = self.store.list()?.into_iter().filter(|it| !coming.contains(&it.name) && self.is_ours(it)).count();
        if made + coming.len() >= most {
            let message = format!("the server already has as many sandboxes as it may, which is {most}");
            return Err(Code::TooMany.because(message, "remove one; or restart the server with --max-sandboxes"));
        }
        coming.insert(name.clone());
        Ok(Place { server: self.clone(), name, is_kept: false })
    }

    /// Does what the command line would, on a thread that may wait. It is finished even if the caller leaves.
    pub async fn work<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self, &Context<'_>) -> Answer<T> + Send + 'static,
    ) -> Answer<T> {
        let server = self.clone();
        tokio::task::spawn_blocking(move || work(&server, &server.settings.offer.context(&server.progress)?)).await?
    }

    /// The same, for a sandbox that may go meanwhile.
    pub async fn work_on<T: Send + 'static>(
        self: &Arc<Self>,
        sandbox: &Sandbox,
        work: impl FnOnce(&Self, &Context<'_>, &Sandbox) -> Answer<T> + Send + 'static,
    ) -> Answer<T> {
        let own = sandbox.clone();
        let done = self.work(move |server, ctx| work(server, ctx, &own)).await;
        done.map_err(|problem| self.unless_gone(&sandbox.name, problem))
    }

    /// Whatever fails for a sandbox that has gone meanwhile, that is the cause.
    pub fn unless_gone(&self, name: &Name, problem: Problem) -> Problem {
        if self.find(name).is_none() { missing(name.as_str()) } else { problem }
    }

    pub fn inputs(&self) -> MutexGuard<'_, BTreeMap<(Name, String), Input>> {
        lock(&self.inputs)
    }

    pub fn count(&self, status: StatusCode) {
        *lock(&self.answers).entry(status.as_u16()).or_default() += 1;
    }

    pub fn answers(&self) -> BTreeMap<u16, u64> {
        lock(&self.answers).clone()
    }

    /// For those that are paused or stopped when their time is up. A running one sees to that itself.
    pub async fn keep_sweeping(self: &Arc<Self>) {
        loop {
            let server = self.clone();
            let _ = tokio::task::spawn_blocking(move || removal::sweep(&server.store)).await;
            tokio::time::sleep(SWEEP_INTERVAL).await;
        }
    }
}

pub fn missing(name: &str) -> Problem {
    Code::NotFound.because(format!("there is no sandbox {name:?}; its time may have run out"), "GET /v1/sandboxes")
}

impl Place {
    pub fn keep(mut self) {
        self.is_kept = true;
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let (server, name) = (self.server.clone(), self.name.clone());
        match server.store.find(&name).filter(|_| !self.is_kept) {
            Some(sandbox) => drop(std::thread::spawn(move || {
                let _ = removal::discard(&server.store, &sandbox);
                lock(&server.coming).remove(&name);
            })),
            None => drop(lock(&server.coming).remove(&name)),
        }
    }
}
