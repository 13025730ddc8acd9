//! The process that runs one sandbox. It holds the policy, the keys and the proxy, and is the
//! parent of the VM and the file server, which die with it.

mod calls;
mod listeners;
mod sharing;

use super::console::Console;
use super::control::{Order, Outcome, Pids, Run};
use super::live::{Live, Settings};
use super::machine::{Blueprint, Machine};
use super::{Sandbox, Store, block_on};
use crate::moment::Moment;
use crate::protocol::{Request, Root};
use crate::proxy::{Authority, Log, Proxy, Summary};
use crate::stored::Format;
use crate::workspace::watch::Watcher;
use anyhow::{Context, Result, bail};
use calls::Server;
use rustix::fs::FlockOperation;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

pub const SUBCOMMAND: &str = "__supervisor";
const CLOCK_INTERVAL: Duration = Duration::from_secs(5);

/// Reads its [`Order`], reports the [`Outcome`], and serves until it is stopped.
pub fn main() {
    let supervise = || {
        let order: Order = serde_json::from_reader(std::io::stdin().lock())?;
        let store = Store::new(&order.home);
        let sandbox = store.get(&order.name)?;
        let Some(lock) = take_lock(&sandbox)? else { return Ok(Some(Outcome::Taken)) };
        // Each of the guest's connections takes one.
        let most = rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum;
        let _ = rustix::process::setrlimit(
            rustix::process::Resource::Nofile,
            rustix::process::Rlimit { current: most, maximum: most },
        );
        let console = Console::default();
        let served = block_on(serve(&sandbox, order, &console));
        let _ = std::fs::write(sandbox.console_path(), console.text());
        let _ = (std::fs::remove_file(sandbox.run_path()), sandbox.with_socket(|path| std::fs::remove_file(path)));
        drop(lock);
        store.sweep();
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
    let (mut machine, server) = tokio::select! {
        booted = boot(sandbox, order, console) => booted?,
        _ = terminate.recv() => bail!("{} was stopped while it started", sandbox.name),
        _ = quit.recv() => bail!("{} was removed while it started", sandbox.name),
        () = &mut orphaned => return Ok(()),
    };
    report(&Outcome::Running);
    let chores = async {
        tokio::join!(
            server.clone().accept(listener),
            server.keep_log_saved(),
            server.follow_settings(),
            keep_time(&server)
        )
    };
    let is_gentle = tokio::select! {
        _ = terminate.recv() => true,
        _ = quit.recv() => false,
        // A clone is kept, since its owner did not get to save its work.
        () = orphaned => sandbox.cloned_mark().exists(),
        _ = machine.processes.ended() => true,
        _ = &mut machine.listening => true,
        _ = chores => false,
    };
    if is_gentle {
        tokio::select! {
            _ = machine.power_off() => {}
            _ = quit.recv() => {}
        }
    }
    machine.processes.kill().await;
    server.save_log()
}

async fn boot(sandbox: &Sandbox, order: Order, console: &Console) -> Result<(Machine, Arc<Server>)> {
    let Order { home, engine, inheritance, outside, handover, .. } = order;
    let live = Arc::new(Live::new(home.clone(), sandbox.clone(), inheritance.registries.clone(), handover)?);
    let Settings { spec, outfit, .. } = live.current();
    spec.ports.iter().try_for_each(|port| port.bind().map(drop))?;
    let direct = spec.direct_shares();
    direct.iter().try_for_each(|share| share.check(&home))?;
    let watcher = Watcher::new(&sandbox.changes_folder(), &direct, spec.guard.clone(), outside)?;
    let authority = Authority::open(&sandbox.folder.join("ca.json"))?;
    let roots = inheritance.trusted(&authority);
    let log = Log::from(Summary::load(&sandbox.log_path())?.unwrap_or_default());
    let source = live.clone();
    let proxy = Proxy::new(
        Some(sandbox.name.to_string()),
        Box::new(move || source.current().access),
        authority,
        &inheritance.roots(),
        log,
    )?;
    let blueprint = Blueprint {
        engine: &engine,
        size: spec.size(),
        image: &sandbox.image(),
        root: Root::Sandbox,
        writable: &sandbox.disk(),
        shares: &sandbox.served(&spec)?,
        changes: sandbox.changes_folder(),
        hostname: sandbox.name.as_str(),
        files: [inheritance.network_files(sandbox.name.as_str()), inheritance.user_files(), outfit.files.clone()]
            .concat(),
        roots,
        proxy: Some(proxy.clone()),
        console,
    };
    let machine = blueprint.boot().await?;
    if !direct.is_empty() {
        machine.guest.ask(&watcher.guest_only()).await?;
    }
    sharing::follow_host(sandbox, &spec, watcher, machine.guest.clone());
    let run = Run {
        backend: engine.kind(),
        started: Moment::now().to_string(),
        pids: Pids {
            supervisor: std::process::id(),
            vm: machine.processes.vm.id(),
            file_server: machine.processes.file_server.id(),
        },
        registries: inheritance.registries,
    };
    let server =
        Server::new(sandbox.clone(), live, proxy, machine.guest.clone(), console.clone(), outfit.files.clone());
    server.publish().await?;
    run.save(&sandbox.run_path())?;
    Ok((machine, server))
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

/// A guest's clock stands still while the laptop sleeps or its VM is held.
async fn keep_time(server: &Server) {
    loop {
        tokio::time::sleep(CLOCK_INTERVAL).await;
        let asked = SystemTime::now();
        // A time that waited for the guest was stale on arrival, so it is followed by a fresh one.
        if server.guest.ask(&Request::SetClock(asked)).await.is_ok()
            && asked.elapsed().is_ok_and(|wait| wait.as_millis() > 500)
        {
            let _ = server.guest.ask(&Request::SetClock(SystemTime::now())).await;
        }
    }
}
