//! The process that runs one sandbox. It holds the policy, the keys and the proxy, and is the
//! parent of the VM and the file server, which die with it.

mod activity;
mod audit;
mod background_tasks;
mod disk_reserve;
mod host_sync;
mod jobs;
pub mod lockfile_packages;
mod moved_folders;
mod port_forward;
mod rpc_server;
mod saving;
pub mod settings;
mod shutdown;
mod start;
pub mod watched_file;

use crate::machine::boot::Controls;
use crate::machine::console::Console;
use crate::machine::guest_client::Guest;
use crate::machine::memory_snapshot::CompatKey;
use crate::model::limits::Usage;
use crate::model::sandbox::{Sandbox, SupervisorLock};
use crate::model::store::Store;
use crate::model::{crash_record, removal_lock, system_log};
use crate::removal;
use crate::rpc::{Outcome, SupervisorConfig};
use anyhow::{Context as _, Result, bail};
use rustix::fs::FlockOperation;
use sbx_base::env::Env;
use sbx_base::error::causes;
use sbx_base::sync;
use sbx_host::process;
use sbx_protocol::FileEdit;
use sbx_proxy::{Proxy, Summary};
use settings::LiveSettings;
use shutdown::{Ending, Signals};
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use tokio::net::UnixListener;
use tokio::sync::{oneshot, watch};

/// A running sandbox, as its calls and chores share it.
struct Supervisor {
    sandbox: Sandbox,
    live: Arc<LiveSettings>,
    proxy: Arc<Proxy>,
    guest: Guest,
    console: Console,
    controls: tokio::sync::Mutex<Controls>,
    fit: CompatKey,
    /// Held for writing while the guest is saved, and for ever once it is paused.
    gate: tokio::sync::RwLock<()>,
    ending: watch::Sender<Option<Ending>>,
    /// It ends with the command that made it.
    is_owned: bool,
    activity: Arc<activity::Activity>,
    tracker: Arc<jobs::JobTracker>,
    /// The edits that the guest has had.
    written: tokio::sync::Mutex<Vec<FileEdit>>,
    listeners: tokio::sync::Mutex<port_forward::PortForwarder>,
    saved_log: Mutex<Summary>,
    feed: Mutex<sbx_workspace::changes::EventTail>,
    locked: Arc<sbx_packages::lockfiles::LockedPackages>,
    moves: Arc<moved_folders::Moves>,
    used_before: Usage,
    run_began: Mutex<Instant>,
    is_timed_out: AtomicBool,
    store: Store,
    room: disk_reserve::Room,
}

impl Supervisor {
    fn begin_run(&self) {
        *sync::lock(&self.run_began) = Instant::now();
    }

    fn run_time(&self) -> Duration {
        sync::lock(&self.run_began).elapsed()
    }
}

/// Reads its [`SupervisorConfig`], reports the [`Outcome`], and serves until it is stopped.
pub fn main(env: &Env) {
    if let Err(error) = supervise(env) {
        tracing::warn!("failed: {}", causes(&error));
        report(&Outcome::from(error));
    }
}

fn supervise(env: &Env) -> Result<()> {
    let order: SupervisorConfig = serde_json::from_str(&std::io::read_to_string(std::io::stdin())?)?;
    let store = Store::new(&order.home);
    let sandbox = store.get(&order.name)?;
    let Some(lock) = take_lock(&sandbox)? else {
        report(&Outcome::Taken);
        return Ok(());
    };
    system_log::trim_log(&sandbox);
    // Each of the guest's connections takes one.
    sbx_host::confine::allow_many_descriptors();
    let (console, retention) = (Console::default(), order.audit);
    let mut was_signalled = false;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let served = runtime.block_on(async {
        let mut signals = Signals::catch()?;
        let served = serve(env, &sandbox, order, &console, &mut signals).await;
        was_signalled = signals.has_arrived;
        served
    });
    // This closes the published ports before the next supervisor can start. A DNS lookup may never return.
    runtime.shutdown_background();
    if !matches!(served, Ok(Served::Fully)) {
        // A start that was cut short has killed its processes, but not waited for them.
        process::wait_for_all(&process::children_of(std::process::id()), Duration::from_secs(10));
    }
    if let Err(error) = std::fs::write(sandbox.console_path(), console.text()) {
        tracing::warn!("cannot save the console: {error}");
    }
    // Neither need be there, if the start failed.
    let _ = (std::fs::remove_file(sandbox.run_path()), sandbox.with_socket(|path| std::fs::remove_file(path)));
    drop(lock);
    // Whoever sent the signal is waiting for this process, and may be removing the sandbox.
    if !was_signalled {
        removal::sweep_without_waiting(&store);
    }
    let is_present = |name: &str| name.parse().is_ok_and(|name| store.find(&name).is_some());
    if let Err(error) = store.audit.expire(&retention, is_present) {
        tracing::warn!("cannot expire audit records: {}", causes(&error));
    }
    if served? == Served::StoppedWhileStarting {
        report(&Outcome::Stopped);
    }
    Ok(())
}

/// The command that started us may be gone.
fn report(outcome: &Outcome) {
    if let Ok(line) = serde_json::to_string(outcome) {
        let _ = writeln!(std::io::stdout(), "{line}");
    }
}

fn take_lock(sandbox: &Sandbox) -> Result<Option<SupervisorLock>> {
    let path = sandbox.lock_path();
    let lock = File::create(&path).with_context(|| format!("cannot create {}", path.display()))?;
    match rustix::fs::fcntl_lock(&lock, FlockOperation::NonBlockingLockExclusive) {
        Err(rustix::io::Errno::AGAIN | rustix::io::Errno::ACCESS) => return Ok(None),
        other => other.with_context(|| format!("cannot lock {}", path.display()))?,
    }
    if path.metadata().map(|found| found.ino()).ok() != Some(lock.metadata()?.ino()) {
        bail!("{} was removed", sandbox.name);
    }
    // A removal that begins after this finds the lock held, and stops this supervisor.
    drop(removal_lock::try_shared(sandbox)?);
    Ok(Some(SupervisorLock::new(lock)?))
}

#[derive(PartialEq)]
enum Served {
    Fully,
    StoppedWhileStarting,
}

async fn serve(
    env: &Env,
    sandbox: &Sandbox,
    order: SupervisorConfig,
    console: &Console,
    signals: &mut Signals,
) -> Result<Served> {
    tracing::info!(
        "starting: sbx {}, {}, pid {}",
        env!("CARGO_PKG_VERSION"),
        order.engine.kind().name(),
        std::process::id()
    );
    for (number, cause) in (1..).zip(&order.failed_boots) {
        tracing::warn!("this is a retry: boot {number} failed, since {cause}");
    }
    let crash = crash_record::last_crash(sandbox);
    if let Some(cause) = &crash {
        tracing::warn!("the last stop was unclean: {cause}");
        // It may be known only from a `run.json`, which goes even if this start fails.
        crash_record::record(sandbox, cause)?;
    }
    let mut orphaned = std::pin::pin!(owner_ended(sandbox, order.follow_owner));
    let listener = sandbox.with_socket(|path| {
        // One is left only by a supervisor that was killed.
        let _ = std::fs::remove_file(path);
        UnixListener::bind(path)
    });
    let listener = listener.context("cannot create the supervisor's socket")?;
    let start::Running { server, mut processes, mut listening, mut notices } = tokio::select! {
        running = start::start(env, sandbox, order, console) => running?,
        _ = signals.next() => return Ok(Served::StoppedWhileStarting),
        () = &mut orphaned => return Ok(Served::StoppedWhileStarting),
    };
    crash_record::forget(sandbox)?;
    notices.extend(crash.map(|cause| crash_record::describe(sandbox, &cause)));
    for notice in &notices {
        tracing::info!("{notice}");
    }
    tracing::info!("running");
    report(&Outcome::Running(notices));
    let (mut orders, for_chores) = (server.ending.subscribe(), server.clone());
    let accepting = tokio::spawn(server.clone().accept(listener));
    let background_tasks = tokio::spawn(async move { for_chores.run_background_tasks().await });
    let ending = tokio::select! {
        ending = signals.next() => ending,
        () = orphaned => {
            tracing::info!("the command that made it has ended");
            // A clone is kept, since its owner did not get to save its work.
            if sandbox.cloned_mark().exists() { Ending::Graceful } else { Ending::Now }
        }
        ended = processes.ended() => {
            tracing::warn!("{ended}");
            Ending::Crashed
        }
        _ = &mut listening => {
            tracing::warn!("the channel to the guest has closed");
            Ending::Crashed
        }
        // They enforce the limits, so the guest must not run on without them.
        Err(_) = background_tasks => Ending::Panicked,
        ordered = orders.wait_for(Option::is_some) => ordered.ok().and_then(|ending| *ending).unwrap_or(Ending::Now),
    };
    accepting.abort();
    server.shut_down(ending, &mut processes, signals).await?;
    Ok(Served::Fully)
}

async fn owner_ended(sandbox: &Sandbox, follow: bool) {
    if !follow {
        return std::future::pending().await;
    }
    let ((ended, wait), path) = (oneshot::channel::<()>(), sandbox.owner_path());
    std::thread::spawn(move || {
        let _ = File::open(path).and_then(|owner| owner.lock_shared());
        drop(ended);
    });
    let _ = wait.await;
}
