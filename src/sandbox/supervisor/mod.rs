//! The process that runs one sandbox. It holds the policy, the keys and the proxy, and is the
//! parent of the VM and the file server, which die with it.

mod activity;
mod calls;
mod chores;
mod listeners;
mod room;
mod saving;
mod sharing;
mod start;
mod tracker;
mod witness;

use super::console::Console;
use super::control::{Order, Outcome};
use super::guest::Guest;
use super::live::Live;
use super::machine::Controls;
use super::memory::Fit;
use super::{Sandbox, Store, Usage, block_on};
use crate::protocol::FileEdit;
use crate::proxy::{Proxy, Summary};
use crate::sync;
use anyhow::{Context, Result, bail};
use rustix::fs::FlockOperation;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{oneshot, watch};

pub const SUBCOMMAND: &str = "__supervisor";

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    /// The guest gets to flush its disk.
    Gently,
    Now,
}

/// A running sandbox, as its calls and chores share it.
struct Server {
    sandbox: Sandbox,
    live: Arc<Live>,
    proxy: Arc<Proxy>,
    guest: Guest,
    console: Console,
    controls: tokio::sync::Mutex<Controls>,
    fit: Fit,
    /// Held for writing while the guest is saved, and for ever once it is paused.
    gate: tokio::sync::RwLock<()>,
    ending: watch::Sender<Option<Ending>>,
    /// It ends with the command that made it.
    is_owned: bool,
    activity: Arc<activity::Activity>,
    tracker: Arc<tracker::Tracker>,
    /// The edits that the guest has had.
    written: tokio::sync::Mutex<Vec<FileEdit>>,
    listeners: tokio::sync::Mutex<listeners::Listeners>,
    saved_log: Mutex<Summary>,
    feed: Mutex<crate::workspace::changes::Feed>,
    locked: Arc<super::locked::Locked>,
    used_before: Usage,
    run_began: Mutex<Instant>,
    is_timed_out: AtomicBool,
    store: Store,
    room: room::Room,
}

impl Server {
    fn end(&self, ending: Ending) {
        self.ending.send_replace(Some(ending));
    }

    fn begin_run(&self) {
        *sync::lock(&self.run_began) = Instant::now();
    }

    fn run_time(&self) -> Duration {
        sync::lock(&self.run_began).elapsed()
    }
}

/// Reads its [`Order`], reports the [`Outcome`], and serves until it is stopped.
pub fn main() {
    let supervise = || {
        let order: Order = serde_json::from_str(&std::io::read_to_string(std::io::stdin())?)?;
        let store = Store::new(&order.home);
        let sandbox = store.get(&order.name)?;
        let Some(lock) = take_lock(&sandbox)? else { return Ok(Some(Outcome::Taken)) };
        // Each of the guest's connections takes one.
        crate::confine::allow_many_descriptors();
        let (console, retention) = (Console::default(), order.audit);
        let served = block_on(serve(&sandbox, order, &console));
        let _ = std::fs::write(sandbox.console_path(), console.text());
        let _ = (std::fs::remove_file(sandbox.run_path()), sandbox.with_socket(|path| std::fs::remove_file(path)));
        drop(lock);
        store.sweep_without_waiting();
        let _ = store.audit.expire(&retention, |name| name.parse().is_ok_and(|name| store.find(&name).is_some()));
        served.map(|()| None)
    };
    if let Some(outcome) = supervise().unwrap_or_else(|error: anyhow::Error| Some(Outcome::from(error))) {
        report(&outcome);
    }
}

/// The command that started us may be gone.
fn report(outcome: &Outcome) {
    if let Ok(line) = serde_json::to_string(outcome) {
        let _ = writeln!(std::io::stdout(), "{line}");
    }
}

fn take_lock(sandbox: &Sandbox) -> Result<Option<File>> {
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
    Ok(Some(lock))
}

async fn serve(sandbox: &Sandbox, order: Order, console: &Console) -> Result<()> {
    let (mut terminate, mut quit) = (signal(SignalKind::terminate())?, signal(SignalKind::quit())?);
    let mut orphaned = std::pin::pin!(owner_ended(sandbox, order.follow_owner));
    let listener = sandbox.with_socket(|path| {
        let _ = std::fs::remove_file(path);
        UnixListener::bind(path)
    });
    let listener = listener.context("cannot create the supervisor's socket")?;
    let start::Running { server, mut processes, mut listening, notices } = tokio::select! {
        running = start::start(sandbox, order, console) => running?,
        _ = terminate.recv() => bail!("{} was stopped while it started", sandbox.name),
        _ = quit.recv() => bail!("{} was removed while it started", sandbox.name),
        () = &mut orphaned => return Ok(()),
    };
    report(&Outcome::Running(notices));
    let (mut ordered, for_chores) = (server.ending.subscribe(), server.clone());
    let accepting = tokio::spawn(server.clone().accept(listener));
    tokio::spawn(async move { for_chores.do_chores().await });
    let ending = tokio::select! {
        _ = terminate.recv() => Ending::Gently,
        _ = quit.recv() => Ending::Now,
        // A clone is kept, since its owner did not get to save its work.
        () = orphaned => if sandbox.cloned_mark().exists() { Ending::Gently } else { Ending::Now },
        _ = processes.ended() => Ending::Gently,
        _ = &mut listening => Ending::Gently,
        ordered = ordered.wait_for(Option::is_some) => ordered.ok().and_then(|ending| *ending).unwrap_or(Ending::Now),
    };
    accepting.abort();
    server.proxy.end_host_servers(None);
    let _ = tokio::time::timeout(Duration::from_millis(200), server.measure(false)).await;
    if ending == Ending::Gently {
        tokio::select! {
            _ = async { (server.gate.write().await, processes.power_off(&server.guest).await) } => {}
            _ = ordered.wait_for(|ending| *ending == Some(Ending::Now)) => {}
            _ = quit.recv() => {}
        }
    }
    processes.kill().await;
    server.witness_end();
    server.save_log().and(server.tracker.save(&server.tracker.jobs()))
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
