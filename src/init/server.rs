//! Keeps the channel to the host, and dispatches each of its requests.

use crate::children::Children;
use crate::fd::Fd;
use crate::jobs::Jobs;
use crate::network::{self, Network};
use crate::seccomp_notify::{self, Call, Outcome};
use crate::warmup::Warmup;
use crate::{
    boot, cgroup, command_log, commits, disk_limit, exec, exec_events, files, guest_only, inotify_replay, jdk, root,
    self_check, shares, trust, user_env,
};
use anyhow::{Context, Result};
use sbx_protocol::channel::{Channel, Stream};
use sbx_protocol::resync::GuestPort;
use sbx_protocol::{Identity, Reply, Request, Root};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use tokio::sync::watch;
use tracing::{debug, warn};

struct Server {
    port: GuestPort<Fd>,
    /// It is a new one after each restore.
    channel: watch::Sender<Channel>,
    jobs: Jobs,
    warmup: Warmup,
    children: Arc<Children>,
    disk: OnceLock<root::Disk>,
    /// Until then nothing is cached of the shares, and a start need not wait to catch up with them.
    has_run_a_command: AtomicBool,
}

/// Serves the host until it has gone, and then powers off.
pub async fn run() -> Result<()> {
    let network = Network::prepare().context("cannot set up the network")?;
    let mut port = GuestPort::new(Fd::new(boot::open_port(sbx_protocol::PORT_NAME)?)?);
    let (channel, mut requests) = Channel::to_host(port.clone()).await?;
    let server = Arc::new(Server {
        port: port.clone(),
        channel: watch::Sender::new(channel),
        jobs: Jobs::default(),
        warmup: Warmup::default(),
        children: Children::reap()?,
        disk: OnceLock::new(),
        has_run_a_command: AtomicBool::new(false),
    });
    tokio::spawn(network.serve(server.channel.subscribe()));
    loop {
        while let Some(stream) = requests.recv().await {
            let server = server.clone();
            tokio::spawn(async move {
                if let Err(error) = server.handle(stream).await {
                    debug!("a stream from the host failed: {error:#}");
                }
            });
        }
        server.warmup.release();
        match port.resync().await {
            Ok(true) => debug!("the guest was restored"),
            Ok(false) => break,
            Err(error) => {
                warn!("the port to the host failed: {error}");
                break;
            }
        }
        let channel;
        (channel, requests) = Channel::to_host(port.clone()).await?;
        server.channel.send_replace(channel);
    }
    server.power_off().await
}

impl Server {
    async fn handle(&self, mut stream: Stream) -> Result<()> {
        let request = sbx_protocol::receive(&mut stream, sbx_protocol::MAX_REQUEST).await?;
        let has_used_shares = match request {
            Request::Exec(_) | Request::Launch(..) => self.has_run_a_command.swap(true, Ordering::Relaxed),
            Request::Replay(_) | Request::GuestOnly { .. } => self.has_run_a_command.load(Ordering::Relaxed),
            _ => false,
        };
        if has_used_shares {
            shares::catch_up().await;
        }
        let result = match request {
            Request::Exec(request) => return exec::serve(&self.children, request, stream).await,
            Request::Launch(job, request) => return self.jobs.launch(&self.children, job, request, stream).await,
            Request::Follow { job, seen, is_viewer } => return self.jobs.follow(job, seen, is_viewer, stream).await,
            Request::Connect(port) => return network::forward_port(port, stream).await,
            Request::ReportCommands => return command_log::serve(stream).await,
            Request::Start(identity) => self.stage_two(&identity).await,
            Request::Personalise(identity) => self.personalise(&identity),
            Request::WarmUp(mount, request) => self.warmup.prepare(&self.children, &mount, &request).await,
            Request::PrepareTemplate => boot::clear_freed_memory().and(shares::pause().await),
            Request::Freeze => cgroup::freeze().await.and(shares::pause().await),
            Request::Thaw(identity) => self.thaw(identity.as_ref()).await,
            Request::Edit(edits) => edits.iter().try_for_each(files::apply),
            Request::GuestOnly { names, paths } => guest_only::set_up(names, paths).await,
            Request::Replay(edits) => Ok(tokio::task::spawn_blocking(move || inotify_replay::replay(&edits)).await?),
            Request::LimitDisk(bytes) => disk_limit::limit(bytes),
            Request::SetClock(time) => boot::set_clock(time),
            Request::SelfCheck(part, round) => {
                tokio::task::spawn_blocking(move || self_check::run(part, round)).await?
            }
            Request::Ping => Ok(()),
            Request::PowerOff => self.power_off().await,
            Request::EmergencyPowerOff => emergency_power_off(),
        };
        let reply: Reply = result.map_err(|error| format!("{error:#}"));
        sbx_protocol::send(&mut stream, &reply).await
    }

    async fn stage_two(&self, identity: &Identity) -> Result<()> {
        boot::take_identity(identity)?;
        let disk = root::switch(identity.root, identity.disk.as_ref(), &self.children).await?;
        self.disk.get_or_init(|| disk);
        self.configure(identity, trust::install);
        network::listen_for_ssh_agent(self.channel.subscribe())?;
        let watch_jdk = jdk::watcher(self.children.clone());
        let is_audited = identity.root == Root::Sandbox;
        let on_exec = move |pid| {
            if is_audited {
                command_log::on_exec(pid);
            }
            watch_jdk(pid);
        };
        exec_events::watch(on_exec).context("cannot watch for programs that start")?;
        shares::mount_device()?;
        shares::mount_all(&identity.mounts)?;
        if identity.root == Root::Sandbox {
            seccomp_notify::install(is_intercepted, intercept).context("cannot trap renames")?;
        }
        Ok(())
    }

    fn personalise(&self, identity: &Identity) -> Result<()> {
        shares::resume();
        self.has_run_a_command.store(false, Ordering::Relaxed);
        boot::take_identity(identity)?;
        self.configure(identity, trust::add);
        shares::mount_all(&identity.mounts)
    }

    async fn thaw(&self, identity: Option<&Identity>) -> Result<()> {
        shares::resume();
        if let Some(identity) = identity {
            boot::take_identity(identity)?;
            self.configure(identity, trust::install);
        }
        shares::catch_up().await;
        Ok(cgroup::thaw()?)
    }

    /// Takes on the identity's token, files and CA certificates.
    fn configure(&self, identity: &Identity, trust: fn(&[String]) -> Result<()>) {
        self.port.set_token(identity.token);
        // A guest whose disk is full must still start, so that its user can clear it.
        let log_failure = |result: Result<()>| {
            if let Err(error) = result {
                warn!("{error:#}");
            }
        };
        log_failure(trust(&identity.roots));
        for edit in &identity.files {
            log_failure(files::apply(edit));
        }
        log_failure(user_env::load());
    }

    async fn power_off(&self) -> Result<()> {
        shares::resume();
        if let Err(error) = cgroup::thaw() {
            warn!("cannot thaw the programs before ending them: {error}");
        }
        self.children.end_all().await;
        shares::settle().await;
        rustix::fs::sync();
        if let Some(disk) = self.disk.get() {
            disk.freeze()?;
        }
        boot::power_off()
    }
}

/// Programs may be stuck on a share for good, so they are not waited for.
fn emergency_power_off() -> Result<()> {
    // If they cannot be frozen, the disk is still worth flushing.
    if let Err(error) = cgroup::begin_freeze() {
        warn!("cannot freeze the programs: {error}");
    }
    commits::flush_disk();
    boot::power_off()
}

fn is_intercepted(paths: &[PathBuf]) -> bool {
    matches!(paths, [from, to] if shares::differs_only_in_case(from, to))
        || paths.iter().any(|path| commits::is_ref_lock(path) || guest_only::may_concern(path))
}

fn intercept(pid: u32, call: Call) -> Outcome {
    if let Call::Rename(from, to) = &call
        && commits::is_ref_lock(from)
    {
        return commits::move_ref(pid, from, to).map(Ok);
    }
    if let Call::Rename(from, to) | Call::RenameNoReplace(from, to) = &call
        && let Some(outcome) = shares::respell(from, to)
    {
        return Some(outcome);
    }
    guest_only::intercept(pid, call)
}
