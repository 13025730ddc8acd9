//! One running guest: its VM, its file server, and the channel that leads to the proxy.

use super::console::Console;
use super::guest::Guest;
use crate::error::{Hinted, causes, hinted};
use crate::image::{Base, initramfs};
use crate::protocol::channel::Channel;
use crate::protocol::{FileEdit, Identity, Mount, Request, Root};
use crate::proxy::Proxy;
use crate::vm::{Disk, Engine, Hardware, HostMachine, Kind};
use crate::workspace::{self, Share};
use anyhow::{Context, Result, anyhow, ensure};
use std::fs::File;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use tokio::process::Child;
use tokio::task::JoinHandle;
use tokio::time::timeout;

pub const POWER_OFF_PATIENCE: Duration = Duration::from_secs(30);

/// Marks an error after which another back end is worth a try.
#[derive(Debug)]
pub struct NoBoot;

impl std::fmt::Display for NoBoot {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the guest did not boot")
    }
}

pub struct Blueprint<'a> {
    pub engine: &'a Engine,
    pub size: HostMachine,
    pub image: &'a Base,
    pub root: Root,
    pub writable: &'a Path,
    pub shares: &'a [Share],
    /// Where the file server keeps its record.
    pub changes: PathBuf,
    pub hostname: &'a str,
    pub files: Vec<FileEdit>,
    pub roots: Vec<String>,
    /// Without one, the guest's connections are dropped.
    pub proxy: Option<Arc<Proxy>>,
    pub console: &'a Console,
}

pub struct Machine {
    pub guest: Guest,
    /// Ends when the channel does, as it does if the guest breaks the protocol.
    pub listening: JoinHandle<()>,
    pub processes: Processes,
}

pub struct Processes {
    pub vm: Child,
    pub file_server: Child,
}

fn open(path: &Path, writable: bool) -> Result<File> {
    let file = File::options().read(true).write(writable).open(path);
    file.with_context(|| format!("cannot open {}", path.display()))
        .hint("restore it, or remove the sandbox with `sbx rm`")
}

impl Blueprint<'_> {
    async fn disks(&self) -> Result<[Disk; 3]> {
        let disk = |path: &Path, writable| open(path, writable).map(|file| Disk { file, writable });
        let own = disk(self.writable, true)?;
        // The VM inherits the lock, so one that is still dying is waited for.
        let locked = async {
            while own.file.try_lock().is_err() {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        };
        timeout(POWER_OFF_PATIENCE, locked)
            .await
            .map_err(|_| anyhow!("another process holds {}", self.writable.display()))?;
        let middle = if self.root == Root::Sandbox { self.image.layer() } else { self.image.blank() };
        Ok([disk(&self.image.root(), false)?, disk(&middle, self.root == Root::NewBase)?, own])
    }

    pub async fn boot(self) -> Result<Machine> {
        let (disks, (port, channel)) = (self.disks().await?, UnixStream::pair()?);
        let (file_server, files) = workspace::start(self.shares, &self.changes, &self.console.open()?)?;
        let vm = self.engine.launch(Hardware {
            cpus: self.size.cpus,
            memory: self.size.memory,
            kernel: open(&self.image.kernel(), false)?,
            initramfs: initramfs::build(&self.image.modules())?,
            init_environment: initramfs::init_environment(),
            disks,
            channel,
            files,
            console: self.console.open()?,
        })?;
        let (mut processes, console) = (Processes { vm, file_server }, self.console);
        let patience = Duration::from_secs(if self.engine.kind() == Kind::Tcg { 300 } else { 120 });
        let booted = tokio::select! {
            booted = timeout(patience, self.start(port)) => booted.unwrap_or_else(|_| Err(anyhow!("it took over {patience:?}"))),
            ended = processes.ended() => Err(anyhow!(ended)),
        };
        match booted {
            Ok((guest, listening)) => Ok(Machine { guest, listening, processes }),
            Err(error) => {
                let message = format!("{}{}", causes(&error), console.ending().await);
                processes.kill().await;
                Err(hinted(message, "sbx doctor").context(NoBoot))
            }
        }
    }

    async fn start(self, port: UnixStream) -> Result<(Guest, JoinHandle<()>)> {
        port.set_nonblocking(true)?;
        let connected = Channel::to_guest(tokio::net::UnixStream::from_std(port)?).await;
        let (channel, mut incoming) = connected.map_err(|_| anyhow!("its init never spoke"))?;
        let listening = match self.proxy {
            Some(proxy) => tokio::spawn(proxy.serve(incoming)),
            None => tokio::spawn(async move { while incoming.recv().await.is_some() {} }),
        };
        let identity = Identity {
            hostname: self.hostname.into(),
            clock: SystemTime::now(),
            entropy: crate::random::bytes()?,
            root: self.root,
            mounts: self
                .shares
                .iter()
                .map(|share| Mount { target: share.target.clone(), read_only: share.read_only })
                .collect(),
            files: self.files,
            roots: self.roots,
        };
        let guest = Guest(channel);
        guest.ask(&Request::Start(identity)).await?;
        Ok((guest, listening))
    }
}

impl Processes {
    /// Waits until either has ended, and says which.
    pub async fn ended(&mut self) -> String {
        let (what, status) = tokio::select! {
            biased;
            status = self.vm.wait() => ("VM", status),
            status = self.file_server.wait() => ("file server", status),
        };
        format!("its {what} ended ({})", status.map_or_else(|error| error.to_string(), |status| status.to_string()))
    }

    pub async fn kill(&mut self) {
        let _ = tokio::join!(self.vm.kill(), self.file_server.kill());
    }
}

impl Machine {
    /// Asks the guest to flush its disk and stop. It fails if the guest had to be killed instead.
    pub async fn power_off(&mut self) -> Result<()> {
        let asked = async {
            // A guest that obeys never answers.
            let _ = self.guest.ask(&Request::PowerOff).await;
            self.processes.vm.wait().await
        };
        let status = timeout(POWER_OFF_PATIENCE, asked).await;
        self.processes.kill().await;
        ensure!(matches!(status, Ok(Ok(status)) if status.success()), "the guest did not power off cleanly");
        Ok(())
    }
}
