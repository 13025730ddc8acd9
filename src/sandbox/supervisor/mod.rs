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

use crate::driver::stop::SupervisorLock;
use crate::machine::boot::Controls;
use crate::machine::console::Console;
use crate::machine::guest_client::Guest;
use crate::machine::memory_snapshot::CompatKey;
use crate::model::system_log::log;
use crate::rpc::{Outcome, SupervisorConfig};
use crate::{Sandbox, Store, Usage, block_on};
use anyhow::{Context, Result, bail};
use rustix::fs::FlockOperation;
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

pub const SUBCOMMAND: &str = "__supervisor";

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
    feed: Mutex<sbx_workspace::changes::Feed>,
    locked: Arc<lockfile_packages::Locked>,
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
pub fn main() {
    if let Err(error) = supervise() {
        log(format_args!("failed: {}", causes(&error)));
        report(&Outcome::from(error));
    }
}

fn supervise() -> Result<()> {
    let order: SupervisorConfig = serde_json::from_str(&std::io::read_to_string(std::io::stdin())?)?;
    let store = Store::new(&order.home);
    let sandbox = store.get(&order.name)?;
    let Some(lock) = take_lock(&sandbox)? else {
        report(&Outcome::Taken);
        return Ok(());
    };
    sandbox.trim_system_log();
    // Each of the guest's connections takes one.
    sbx_host::confine::allow_many_descriptors();
    let (console, retention) = (Console::default(), order.audit);
    let mut was_signalled = false;
    let served = block_on(async {
        let mut signals = Signals::catch()?;
        let served = serve(&sandbox, order, &console, &mut signals).await;
        was_signalled = signals.has_arrived;
        served
    });
    if !matches!(served, Ok(Served::Fully)) {
        // A start that was cut short has killed its processes, but not waited for them.
        process::wait_for_all(&process::children_of(std::process::id()), Duration::from_secs(10));
    }
    if let Err(error) = std::fs::write(sandbox.console_path(), console.text()) {
        log(format_args!("cannot save the console: {error}"));
    }
    // Neither need be there, if the start failed.
    let _ = (std::fs::remove_file(sandbox.run_path()), sandbox.with_socket(|path| std::fs::remove_file(path)));
    drop(lock);
    // Whoever sent the signal is waiting for this process, and may be removing the sandbox.
    if !was_signalled {
        store.sweep_without_waiting();
    }
    let is_present = |name: &str| name.parse().is_ok_and(|name| store.find(&name).is_some());
    if let Err(error) = store.audit.expire(&retention, is_present) {
        log(format_args!("cannot expire audit records: {}", causes(&error)));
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
    drop(sandbox.hold_off_removal()?);
    Ok(Some(SupervisorLock::new(lock)?))
}

#[derive(PartialEq)]
enum Served {
    Fully,
    StoppedWhileStarting,
}

async fn serve(sandbox: &Sandbox, order: SupervisorConfig, console: &Console, signals: &mut Signals) -> Result<Served> {
    log(format_args!(
        "starting: sbx {}, {}, pid {}",
        env!("CARGO_PKG_VERSION"),
        order.engine.kind().name(),
        std::process::id()
    ));
    let crash = sandbox.last_crash();
    if let Some(cause) = &crash {
        log(format_args!("the last stop was unclean: {cause}"));
        // It may be known only from a `run.json`, which goes even if this start fails.
        sandbox.record_crash(cause)?;
    }
    let mut orphaned = std::pin::pin!(owner_ended(sandbox, order.follow_owner));
    let listener = sandbox.with_socket(|path| {
        // One is left only by a supervisor that was killed.
        let _ = std::fs::remove_file(path);
        UnixListener::bind(path)
    });
    let listener = listener.context("cannot create the supervisor's socket")?;
    let start::Running { server, mut processes, mut listening, mut notices } = tokio::select! {
        running = start::start(sandbox, order, console) => running?,
        _ = signals.next() => return Ok(Served::StoppedWhileStarting),
        () = &mut orphaned => return Ok(Served::StoppedWhileStarting),
    };
    sandbox.forget_crash()?;
    notices.extend(crash.map(|cause| sandbox.describe_crash(&cause)));
    log("running");
    report(&Outcome::Running(notices));
    let (mut orders, for_chores) = (server.ending.subscribe(), server.clone());
    let accepting = tokio::spawn(server.clone().accept(listener));
    tokio::spawn(async move { for_chores.do_chores().await });
    let ending = tokio::select! {
        ending = signals.next() => ending,
        () = orphaned => {
            log("the command that made it has ended");
            // A clone is kept, since its owner did not get to save its work.
            if sandbox.cloned_mark().exists() { Ending::Graceful } else { Ending::Now }
        }
        _ = processes.ended() => Ending::Crashed,
        _ = &mut listening => Ending::Crashed,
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
