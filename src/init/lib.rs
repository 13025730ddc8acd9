//! The guest's init. It imports `protocol` and nothing else of ours.
//!
//! Nothing here is a security boundary: the agent is root in the guest if it wants to be.

mod addresses;
mod boot;
mod cgroup;
mod children;
mod commits;
mod disk_limit;
mod dns;
mod exec;
mod fd;
mod files;
mod guest_only;
mod inotify_replay;
mod jobs;
mod keystore;
mod lock_waits;
mod network;
mod root;
mod routes;
mod seccomp_notify;
mod sk_lookup;
mod spawn;
mod trust;
mod users;
mod warmup;

use anyhow::{Context, Result};
use children::Children;
use sbx_protocol::channel::{Channel, Stream};
use sbx_protocol::resync::Line;
use sbx_protocol::{Identity, Reply, Request};
use std::process::ExitCode;
use std::sync::{Arc, OnceLock};
use tokio::sync::watch;

struct Init {
    line: Line<fd::Fd>,
    /// It is a new one after each restore.
    channel: watch::Sender<Channel>,
    jobs: jobs::Jobs,
    rehearsal: warmup::Rehearsal,
    children: Arc<Children>,
    disk: OnceLock<root::Disk>,
}

pub fn main() -> ExitCode {
    if let Err(error) = run() {
        eprintln!("sbx init: {error:#}");
    }
    let _ = rustix::system::reboot(rustix::system::RebootCommand::PowerOff);
    ExitCode::FAILURE
}

fn run() -> Result<()> {
    boot::stage_one()?;
    cgroup::create().context("cannot make the control group")?;
    // One thread: it starts sooner, and nothing can reap a child before its parent has asked for it.
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let network = network::Network::prepare().context("cannot set up the network")?;
        let mut line = Line::new(fd::Fd::new(boot::open_port()?)?);
        let (channel, mut requests) = Channel::to_host(line.clone()).await?;
        let (channel, jobs, children) = (watch::Sender::new(channel), jobs::Jobs::default(), Children::reap()?);
        tokio::spawn(network.serve(channel.subscribe()));
        let (rehearsal, disk) = Default::default();
        let init = Arc::new(Init { line: line.clone(), channel, jobs, rehearsal, children, disk });
        loop {
            while let Some(stream) = requests.recv().await {
                tokio::spawn(answer(init.clone(), stream));
            }
            init.rehearsal.cue();
            if !line.restart().await.unwrap_or(false) {
                break;
            }
            let channel;
            (channel, requests) = Channel::to_host(line.clone()).await?;
            init.channel.send_replace(channel);
        }
        // The host is gone, and with it any use for this guest.
        init.power_off().await
    })
}

async fn answer(init: Arc<Init>, mut stream: Stream) -> Result<()> {
    let result = match sbx_protocol::receive(&mut stream, sbx_protocol::MAX_REQUEST).await? {
        Request::Exec(request) => return exec::serve(&init.children, request, stream).await,
        Request::Launch(job, request) => return init.jobs.launch(&init.children, job, request, stream).await,
        Request::Follow { job, seen, is_viewer } => return init.jobs.follow(job, seen, is_viewer, stream).await,
        Request::Adopt(identity) => init.adopt(&identity),
        Request::Rehearse(mount, request) => init.rehearsal.prepare(&init.children, &mount, &request).await,
        Request::Tidy => boot::clear_freed_memory(),
        Request::Freeze => cgroup::freeze().await,
        Request::Thaw(identity) => init.thaw(identity.as_ref()),
        Request::Connect(port) => return network::bring_in(port, stream).await,
        Request::Start(identity) => init.stage_two(&identity).await,
        Request::Edit(edits) => edits.iter().try_for_each(files::apply),
        Request::GuestOnly { names, paths } => {
            guest_only::set_up(names, &paths);
            Ok(())
        }
        Request::Replay(edits) => Ok(tokio::task::spawn_blocking(move || inotify_replay::act_out(&edits)).await?),
        Request::LimitDisk(bytes) => disk_limit::limit(bytes),
        Request::SetClock(time) => boot::set_clock(time),
        Request::Ping => Ok(()),
        Request::PowerOff => init.power_off().await,
        Request::EmergencyPowerOff => emergency_power_off(),
    };
    let reply: Reply = result.map_err(|error| format!("{error:#}"));
    sbx_protocol::send(&mut stream, &reply).await
}

/// Answers a trapped call. `None` leaves it to the kernel.
fn step_in(pid: u32, call: seccomp_notify::Call) -> Option<std::io::Result<()>> {
    if let seccomp_notify::Call::Rename(from, to) = &call
        && commits::is_ref_lock(from)
    {
        return commits::move_ref(pid, from, to).map(Ok);
    }
    guest_only::step_in(call)
}

/// Programs may be stuck on a share for good, so they are not waited for.
fn emergency_power_off() -> Result<()> {
    // If they cannot be frozen, the disk is still worth flushing.
    let _ = cgroup::begin_freeze();
    commits::flush_disk();
    Ok(rustix::system::reboot(rustix::system::RebootCommand::PowerOff)?)
}

impl Init {
    async fn stage_two(&self, identity: &Identity) -> Result<()> {
        boot::take_identity(identity)?;
        let _ = self.disk.set(root::switch(identity.root, identity.disk, &self.children).await?);
        self.settle_in(identity, trust::install);
        network::offer_ssh_agent(self.channel.subscribe())?;
        root::mount_device()?;
        root::mount_shares(&identity.mounts)?;
        if identity.root == sbx_protocol::Root::Sandbox {
            seccomp_notify::install(|path| commits::is_ref_lock(path) || guest_only::is_wanted(path), step_in)
                .context("cannot trap renames")?;
        }
        Ok(())
    }

    fn adopt(&self, identity: &Identity) -> Result<()> {
        boot::take_identity(identity)?;
        self.settle_in(identity, trust::add);
        root::mount_shares(&identity.mounts)
    }

    fn thaw(&self, identity: Option<&Identity>) -> Result<()> {
        if let Some(identity) = identity {
            boot::take_identity(identity)?;
            self.settle_in(identity, trust::install);
        }
        Ok(cgroup::thaw()?)
    }

    fn settle_in(&self, identity: &Identity, trust: fn(&[String]) -> Result<()>) {
        self.line.expect(identity.token);
        // A guest whose disk is full must still start, so that its user can clear it.
        let edits = identity.files.iter().map(files::apply).chain([trust(&identity.roots), keystore::refresh()]);
        edits.filter_map(Result::err).for_each(|error| eprintln!("sbx init: {error:#}"));
    }

    async fn power_off(&self) -> Result<()> {
        let _ = cgroup::thaw();
        self.children.end_all().await;
        rustix::fs::sync();
        if let Some(disk) = self.disk.get() {
            disk.freeze()?;
        }
        Ok(rustix::system::reboot(rustix::system::RebootCommand::PowerOff)?)
    }
}
