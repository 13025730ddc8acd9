//! The process that runs one sandbox. It holds the policy, the keys and the proxy, and is the
//! parent of the VM and the file server, which die with it.
//!
//! Its main thread starts those two, since a child dies with the thread that spawned it. That thread also reads the channel, and serves
//! commands and terminals. The proxy has threads of its own.

mod activity;
mod agent_watch;
mod asking;
mod audit;
mod background_tasks;
mod clone_head;
mod commands;
mod disk_reserve;
mod guest_commands;
mod host_sync;
mod job_log;
mod job_screens;
mod jobs;
mod lockfile_packages;
mod metering;
mod moved_folders;
mod port_forward;
mod rpc_server;
mod saving;
pub(crate) mod settings;
mod shutdown;
mod start;
mod watched_file;

use crate::file_ops::delete_or_warn;
use crate::machine::boot::Controls;
use crate::machine::console::Console;
use crate::machine::guest_client::Guest;
use crate::machine::memory_snapshot::CompatKey;
use crate::model::limits::Usage;
use crate::model::sandbox::{Sandbox, SupervisorLock};
use crate::model::store::Store;
use crate::model::{crash_record, removal_lock, system_log};
use crate::provision::git_config::HostGit;
use crate::removal;
use crate::rpc::{Outcome, SupervisorConfig};
use anyhow::{Context as _, Result, bail};
use rustix::fs::FlockOperation;
use sbx_base::env::Env;
use sbx_base::error::causes;
use sbx_base::sync;
use sbx_host::process;
use sbx_packages::lockfiles::LockedPackages;
use sbx_protocol::FileEdit;
use sbx_proxy::{Proxy, Summary};
use sbx_workspace::changes::EventTail;
use settings::LiveSettings;
use shutdown::{ShutdownKind, Signals};
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use tokio::net::UnixListener;
use tokio::sync::{oneshot, watch};

/// A running sandbox, as its RPCs and background tasks share it.
struct Supervisor {
    sandbox: Sandbox,
    live: Arc<LiveSettings>,
    git: HostGit,
    proxy: Arc<Proxy>,
    guest: Guest,
    console: Console,
    controls: tokio::sync::Mutex<Controls>,
    compat_key: CompatKey,
    /// Held for writing while the guest is saved, and for ever once it is paused.
    gate: tokio::sync::RwLock<()>,
    shutdown: watch::Sender<Option<ShutdownKind>>,
    /// The sandbox ends with the command that made it.
    is_owned: bool,
    /// Why, if the host has failed its check of that.
    cannot_restore: Option<String>,
    activity: Arc<activity::Activity>,
    tracker: Arc<jobs::JobTracker>,
    /// The edits that the guest has had.
    guest_edits: tokio::sync::Mutex<Vec<FileEdit>>,
    port_forwarder: tokio::sync::Mutex<port_forward::PortForwarder>,
    saved_network_log: Mutex<Summary>,
    file_events: Mutex<EventTail>,
    locked: Arc<LockedPackages>,
    folder_tracker: Arc<moved_folders::FolderTracker>,
    used_before: Usage,
    tokens_before_run: Mutex<sbx_policy::Tokens>,
    run_began: Mutex<Instant>,
    is_timed_out: AtomicBool,
    store: Store,
    reserve_guard: disk_reserve::ReserveGuard,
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
        let error = error.downcast().map_or_else(|other| other, |start::InvalidSettings(cause)| cause);
        report(&Outcome::from(error));
    }
}

fn supervise(env: &Env) -> Result<()> {
    let config: SupervisorConfig = serde_json::from_str(&std::io::read_to_string(std::io::stdin())?)?;
    let store = Store::new(&config.home);
    let sandbox = store.get(&config.name)?;
    let Some(lock) = take_lock(&sandbox)? else {
        report(&Outcome::Taken);
        return Ok(());
    };
    system_log::trim_log(&sandbox);
    // Each of the guest's connections takes one.
    sbx_host::confine::allow_many_descriptors();
    let console = Console::default();
    let retention = config.audit;
    let mut was_signalled = false;
    // Not that of `sbx_base::runtime`, which is never shut down.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let served = runtime.block_on(async {
        let mut signals = Signals::catch()?;
        let served = serve(env, &sandbox, config, &console, &mut signals).await;
        was_signalled = signals.has_arrived;
        served
    });
    // This closes the published ports before the next supervisor can start. A DNS lookup may never return.
    runtime.shutdown_background();
    if !matches!(served, Ok(Served::Fully)) {
        // A start that was cut short has killed its processes, but not waited for them.
        process::wait_for_all(&process::children_of(std::process::id()), Duration::from_secs(10));
    }
    save_console(&sandbox, &console);
    delete_or_warn(&sandbox.run_path());
    delete_or_warn(&sandbox.socket_path());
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

fn report(outcome: &Outcome) {
    if let Ok(line) = serde_json::to_string(outcome) {
        // The command that started this process may be gone.
        let _ = writeln!(std::io::stdout(), "{line}");
    }
}

fn save_console(sandbox: &Sandbox, console: &Console) {
    if let Err(error) = std::fs::write(sandbox.console_path(), console.text()) {
        tracing::warn!("cannot save the console: {error}");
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
    config: SupervisorConfig,
    console: &Console,
    signals: &mut Signals,
) -> Result<Served> {
    tracing::info!(
        "starting: sbx {}, {}, pid {}",
        env!("CARGO_PKG_VERSION"),
        config.engine.kind().name(),
        std::process::id()
    );
    for (number, cause) in (1..).zip(&config.failed_boots) {
        tracing::warn!("this is a retry: boot {number} failed, since {cause}");
    }
    let crash = crash_record::last_crash(sandbox);
    if let Some(cause) = &crash {
        tracing::warn!("the last stop was unclean: {cause}");
        // It may be known only from a `run.json`, which goes even if this start fails.
        crash_record::record(sandbox, cause)?;
    }
    let mut orphaned = std::pin::pin!(owner_ended(sandbox, config.follow_owner));
    // One is left only by a supervisor that was killed.
    delete_or_warn(&sandbox.socket_path());
    let listener = sandbox.with_socket(|path| UnixListener::bind(path));
    let listener = listener.context("cannot create the supervisor's socket")?;
    let start::Running { supervisor, mut processes, mut listening, mut notices } = tokio::select! {
        running = start::start(env, sandbox, config, console) => running?,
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
    sbx_host::footprint::release_start_up_pages();
    sbx_host::scheduling::prefer_low_latency();
    let mut shutdown_requests = supervisor.shutdown.subscribe();
    let accepting = tokio::spawn(supervisor.clone().accept(listener));
    let background_tasks = tokio::spawn({
        let supervisor = supervisor.clone();
        async move { supervisor.run_background_tasks().await }
    });
    let shutdown = tokio::select! {
        shutdown = signals.next() => shutdown,
        () = orphaned => {
            tracing::info!("the command that made it has ended");
            // A clone is kept, since its owner did not get to save its work.
            if sandbox.cloned_mark().exists() { ShutdownKind::Graceful } else { ShutdownKind::Now }
        }
        ended = processes.ended() => {
            tracing::warn!("{ended}");
            ShutdownKind::Crashed
        }
        _ = &mut listening => {
            tracing::warn!("the channel to the guest has closed");
            ShutdownKind::Crashed
        }
        // They enforce the limits, so the guest must not run on without them.
        Err(_) = background_tasks => ShutdownKind::Panicked,
        requested = shutdown_requests.wait_for(Option::is_some) => {
            requested.ok().and_then(|shutdown| *shutdown).unwrap_or(ShutdownKind::Now)
        }
    };
    accepting.abort();
    supervisor.shut_down(shutdown, &mut processes, signals).await?;
    Ok(Served::Fully)
}

async fn owner_ended(sandbox: &Sandbox, follow: bool) {
    if !follow {
        return std::future::pending().await;
    }
    let (ended, wait) = oneshot::channel::<()>();
    let path = sandbox.owner_path();
    std::thread::spawn(move || {
        // An owner whose lock cannot be waited for counts as gone.
        if let Err(error) = File::open(path).and_then(|owner| owner.lock_shared()) {
            tracing::warn!("cannot wait for the command that made it: {error}");
        }
        drop(ended);
    });
    // Nothing is sent: the sender's drop is the signal.
    let _ = wait.await;
}
