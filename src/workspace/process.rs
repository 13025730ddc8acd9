//! Starts the file server as a confined child process, and is that child's entry point.

use crate::changes::Recorder;
use crate::control::FileServerControl;
use crate::quota::Quota;
use crate::server::{Doorbell, Server, upkeep};
use crate::share::Share;
use crate::transport::Transport;
use anyhow::Result;
use sbx_base::sync::lock;
use sbx_host::confine::{self, Access, InitLogging, Launch, Passed, Role};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::ExitCode;
use std::sync::{Arc, Mutex};
use tokio::process::Child;

/// What the child is started with.
#[derive(Serialize, Deserialize)]
pub struct FileServerConfig {
    transport: Transport,
    socket: Passed,
    doorbell: Passed,
    #[cfg(target_os = "linux")]
    events: Option<sbx_host::fs::PassedQueues>,
    shares: Vec<(Share, Passed)>,
    event_log: Passed,
    blob_store: Passed,
    control: Passed,
    saved: Option<Passed>,
    most_written: u64,
    disk_reserve: Option<sbx_base::size::Size>,
}

pub struct FileServerProcess {
    pub process: Child,
    pub for_vm: UnixStream,
    /// For the VM too.
    pub doorbell: UnixStream,
    pub remote: FileServerControl,
}

/// Starts a file server. `changes` is the private folder of its [`Recorder`], and `saved` what
/// [`FileServerControl::save`] gave.
pub fn start(
    transport: Transport,
    shares: &[Share],
    changes: &Path,
    saved: Option<File>,
    most_written: u64,
    output: &OwnedFd,
) -> Result<FileServerProcess> {
    let (event_log, blob_store) = Recorder::files(changes)?;
    let (socket, connection) = transport.connect(&blob_store)?;
    let (doorbell, far_doorbell) = UnixStream::pair()?;

    let mut launch = Launch::new(Role::FileServer);
    launch.grant(blob_store.try_clone()?.into(), Access::Write);
    let (near, far) = sbx_host::socket::pair()?;
    near.set_nonblocking(true)?;
    let mut config = FileServerConfig {
        transport,
        socket: launch.pass(socket),
        doorbell: launch.pass(doorbell),
        #[cfg(target_os = "linux")]
        events: sbx_host::fs::EventQueues::open().map(|queues| queues.pass(&mut launch)),
        shares: Vec::new(),
        event_log: launch.pass(event_log),
        blob_store: launch.pass(blob_store),
        control: launch.pass(far),
        saved: saved.map(|file| launch.pass(file)),
        most_written,
        disk_reserve: sbx_base::disk_reserve::setting(),
    };
    for share in shares {
        let root = share.open()?;
        launch.grant(root.try_clone()?, if share.read_only { Access::Read } else { Access::Write });
        config.shares.push((share.clone(), launch.pass(root)));
    }
    Ok(FileServerProcess {
        process: launch.spawn(config, output)?,
        for_vm: connection,
        doorbell: far_doorbell,
        remote: FileServerControl(near.try_into()?),
    })
}

/// The confined child's entry point.
pub fn main(init_logging: InitLogging) -> ExitCode {
    confine::enter(Role::FileServer, init_logging, serve)
}

/// Runs until the VM hangs up.
fn serve(config: FileServerConfig) -> Result<()> {
    // The guest has applied its own umask.
    rustix::process::umask(rustix::fs::Mode::empty());
    sbx_base::disk_reserve::configure(config.disk_reserve);
    let shares = config.shares.into_iter().map(|(share, descriptor)| (share, descriptor.take())).collect();
    let mut server = Server::new(shares, (config.event_log.take(), config.blob_store.take()))?;
    server.quota = Quota::of(config.most_written);
    #[cfg(target_os = "linux")]
    if let Some(queues) = config.events {
        server.watch_with(Arc::new(queues.take()));
    }
    if let Some(saved) = config.saved {
        server.load(std::io::read_to_string(saved.take::<File>())?.as_bytes())?;
    }
    let server = Arc::new(Mutex::new(server));
    let control = config.control.take();
    let doorbell = Doorbell::new(config.doorbell.take())?;
    let [controlled, kept] = [server.clone(), server.clone()];
    std::thread::spawn(move || crate::control::serve(control, &controlled));
    std::thread::spawn(move || upkeep::run(&kept, doorbell));
    let ended = config.transport.serve(server.clone(), config.socket.take());
    let mut server = lock(&server);
    server.close_all_steps()?;
    // No other thread is to begin a change while the process ends.
    std::mem::forget(server);
    ended
}
