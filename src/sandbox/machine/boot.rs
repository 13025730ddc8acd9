//! One running guest: its VM, its file server, and the channel that leads to the proxy.

use super::boot_error::BootError;
use super::console::Console;
use super::guest_client::Guest;
use super::guest_ram::GuestRam;
use super::memory_snapshot::{VmSnapshot, in_memory};
use crate::file_ops::open_required;
use anyhow::{Context as _, Result, anyhow, ensure};
use sbx_base::error::causes;
use sbx_host::quiet_socket::QuietSocket;
use sbx_host::sparse;
use sbx_image::{Base, initramfs};
use sbx_protocol::channel::Channel;
use sbx_protocol::resync::{self, FIRST_TOKEN, Token};
use sbx_protocol::{DiskWork, FileEdit, Identity, Mount, Request, Root};
use sbx_proxy::Proxy;
use sbx_vmm::{BackendKind, Disk, Engine, Hardware, RamMode, Resources, VmCommand};
use sbx_workspace::{Share, Transport};
use std::fs::File;
use std::io::{Read, Seek, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use tempfile::NamedTempFile;
use tokio::process::Child;
use tokio::task::JoinHandle;
use tokio::time::timeout;

pub const POWER_OFF_TIMEOUT: Duration = Duration::from_secs(30);
/// For a guest whose file server has gone, and whose init may be stuck on a share.
const EMERGENCY_TIMEOUT: Duration = Duration::from_secs(10);
const RESTORE_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_STATE: u64 = 64 << 20;
/// Linux doubles it, which makes room for one stream's window. With more, a key would wait behind more.
const CHANNEL_BUFFER: usize = 208 << 10;

#[derive(Clone, Debug, Default)]
pub struct GuestFiles {
    pub files: Vec<FileEdit>,
    /// PEM certificates.
    pub roots: Vec<String>,
}

/// The first request to the init of a guest that has come up.
#[derive(Clone, Copy, PartialEq)]
pub enum InitMode {
    /// None, since the guest is to be saved as it is.
    Nothing,
    /// Mount the disks and the shares, and write all files.
    Start,
    /// Make a provisioned guest from the warm cache this sandbox's.
    Personalise,
    /// Let a paused guest's processes run on.
    Thaw,
}

#[derive(Clone)]
pub struct VmConfig<'a> {
    pub engine: &'a Engine,
    pub size: Resources,
    pub image: &'a Base,
    pub root: Root,
    pub writable: &'a Path,
    pub disk_work: Option<DiskWork>,
    pub shares: &'a [Share],
    /// Where the file server keeps its record.
    pub changes: PathBuf,
    pub most_written: u64,
    pub hostname: &'a str,
    /// The same for all of this user's sandboxes.
    pub common: GuestFiles,
    pub own: GuestFiles,
    /// Without one, the guest's connections are dropped.
    pub proxy: Option<Arc<Proxy>>,
    pub console: &'a Console,
}

pub struct Machine {
    pub guest: Guest,
    /// Ends when the channel does, as it does if the guest breaks the protocol.
    pub listening: JoinHandle<()>,
    pub processes: Processes,
    pub controls: Controls,
}

pub struct Processes {
    pub vm: Child,
    pub file_server: Child,
}

/// How each has exited, if it has.
#[derive(Clone, Copy)]
pub struct Exits {
    pub vm: Option<ExitStatus>,
    pub file_server: Option<ExitStatus>,
}

/// What it takes to snapshot a running guest, and to resume it.
pub struct Controls {
    pub vm: sbx_vmm::VmControl,
    pub files: sbx_workspace::FileServerControl,
    pub ram: GuestRam,
    vm_pid: Option<u32>,
    state: File,
    pub token: Token,
}

fn socket_pair() -> Result<(tokio::net::UnixStream, UnixStream)> {
    let (near, far) = sbx_host::socket::pair()?;
    near.set_nonblocking(true)?;
    Ok((near.try_into()?, far))
}

fn channel_socket() -> Result<(QuietSocket, UnixStream)> {
    let (near, far) = sbx_host::socket::pair()?;
    rustix::net::sockopt::set_socket_send_buffer_size(&near, CHANNEL_BUFFER)?;
    Ok((QuietSocket::new(near)?, far))
}

impl VmConfig<'_> {
    /// The base, the layer and the writable disk, each with whether it is writable.
    pub fn disk_paths(&self) -> [(PathBuf, bool); 3] {
        let middle = if self.root == Root::Sandbox { self.image.layer() } else { self.image.blank() };
        [(self.image.root(), false), (middle, self.root == Root::NewBase), (self.writable.into(), true)]
    }

    pub async fn disks(&self) -> Result<[Disk; 3]> {
        let [base, middle, own] = self
            .disk_paths()
            .map(|(path, writable)| open_required(&path, writable).map(|file| Disk { file, writable }));
        let own = own?;
        // The VM inherits the lock, so one that is still dying is waited for. So is a command that copies the disk.
        let locked = async {
            while own.file.try_lock().is_err() {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        timeout(4 * POWER_OFF_TIMEOUT, locked)
            .await
            .map_err(|_| anyhow!("another process holds {}", self.writable.display()))?;
        Ok([base?, middle?, own])
    }

    fn transport(&self) -> Transport {
        #[cfg(target_os = "linux")]
        if self.engine.uses_vhost_user() {
            return Transport::VhostUser;
        }
        Transport::Stream
    }

    /// Boots or restores a guest. `before_it_runs` follows a restore.
    pub async fn boot(
        &self,
        disks: [Disk; 3],
        saved: Option<VmSnapshot>,
        before_it_runs: impl FnOnce() -> Result<()>,
        mode: InitMode,
    ) -> Result<Machine> {
        let folder = self.writable.parent().context("the disk has no folder")?;
        let ram = GuestRam::new(self.engine.ram_mode(), self.size.memory, folder)?;
        let initramfs = saved.is_none().then(|| self.write_initramfs(folder)).transpose()?;
        let state = in_memory(saved.as_ref().map_or(&[], |saved| &saved.vmm_state))?;
        let known_files = saved
            .as_ref()
            .filter(|saved| !saved.file_server_state.is_empty())
            .map(|saved| in_memory(&saved.file_server_state))
            .transpose()?;
        let target = ram.for_vm()?;
        let is_copied = match self.engine.ram_mode() {
            RamMode::Shared => true,
            // A paused guest's own snapshot is deleted as it resumes, so it has no pages to share.
            RamMode::CopyOnWrite => mode == InitMode::Thaw,
            RamMode::Streamed => false,
        };
        let saved_ram = saved.as_ref().filter(|_| !is_copied).map(|saved| saved.ram.try_clone()).transpose()?;
        let (port, channel) = channel_socket()?;
        let (control, far_control) = socket_pair()?;
        // Meanwhile, the processes start.
        let filling = saved.map(|saved| {
            let fill = move || if is_copied { sparse::fill(&saved.ram, &target) } else { Ok(()) };
            (saved.token, tokio::task::spawn_blocking(fill))
        });
        let files = sbx_workspace::start(
            self.transport(),
            self.shares,
            &self.changes,
            known_files,
            self.most_written,
            &self.console.open_logged("file server")?,
        )?;
        let (vm, connect) = self.engine.launch(Hardware {
            cpus: self.size.cpus,
            memory: self.size.memory,
            ram: ram.for_vm()?,
            saved_ram,
            kernel: open_required(&self.image.kernel(), false).map(|_| self.image.kernel())?,
            initramfs: initramfs.as_ref().map(|file| file.path().into()),
            init_environment: initramfs::init_environment(),
            control: far_control,
            state: state.try_clone()?,
            disks,
            channel,
            files: files.for_vm,
            doorbell: files.doorbell,
            console: self.console.open()?,
            log: self.console.open_logged("VMM")?,
        })?;
        let mut processes = Processes { vm, file_server: files.process };
        let token = if mode != InitMode::Nothing { sbx_base::random::bytes()? } else { FIRST_TOKEN };
        let vm_pid = processes.vm.id();
        let mut controls = Controls { vm: connect(control), files: files.remote, ram, vm_pid, state, token };
        let boot_timeout = Duration::from_secs(if self.engine.kind() == BackendKind::Tcg { 300 } else { 120 });
        let time_limit = if filling.is_some() { RESTORE_TIMEOUT } else { boot_timeout };
        let start = async {
            let connected = if let Some((token, filling)) = filling {
                filling.await?.context("cannot load the guest's memory")?;
                controls.vm.execute(VmCommand::Load).await.and_then(|()| before_it_runs())?;
                controls.vm.execute(VmCommand::Resume).await?;
                async { Channel::to_guest(resync::ask(port, token).await?).await }.await
            } else {
                Channel::to_guest(port).await
            };
            let (channel, mut incoming) = connected.map_err(|_| anyhow!("the guest's init did not respond"))?;
            let listening = match self.proxy.clone() {
                Some(proxy) => proxy.spawn(incoming),
                None => tokio::spawn(async move { while incoming.recv().await.is_some() {} }),
            };
            let guest = Guest(channel);
            if let Some(request) = self.request(mode, token)? {
                guest.ask(&request).await?;
            }
            Ok((guest, listening))
        };
        let mut has_stalled = false;
        let started = tokio::select! {
            started = timeout(time_limit, start) => started.unwrap_or_else(|_| {
                Err(anyhow!("the guest's init did not respond within {} s", time_limit.as_secs()))
            }),
            ended = processes.ended() => Err(anyhow!(ended)),
            () = self.console.stall() => {
                has_stalled = true;
                Err(anyhow!("one of its vCPUs stalled"))
            }
        };
        match started {
            Ok((guest, listening)) => Ok(Machine { guest, listening, processes, controls }),
            Err(error) => {
                let console = self.console.ending().await;
                let has_aborted = processes.exits().vm.is_some_and(|status| status.signal() == Some(libc::SIGABRT));
                processes.kill().await;
                let is_transient = has_stalled || (has_aborted && self.engine.kind() == BackendKind::Tcg);
                Err(BootError { cause: causes(&error), console, is_transient }.with_hint())
            }
        }
    }

    fn write_initramfs(&self, folder: &Path) -> Result<NamedTempFile> {
        let content = initramfs::build(self.image.manifest()?.arch, &self.image.modules())?;
        let mut file = NamedTempFile::with_prefix_in("initramfs-", folder)?;
        file.write_all(&content).context("cannot write the guest's initramfs")?;
        Ok(file)
    }

    pub fn request(&self, mode: InitMode, token: Token) -> Result<Option<Request>> {
        let parts = if mode == InitMode::Personalise { vec![&self.own] } else { vec![&self.common, &self.own] };
        let identity = Identity {
            hostname: self.hostname.into(),
            clock: SystemTime::now(),
            entropy: sbx_base::random::bytes()?,
            token,
            root: self.root,
            disk: self.disk_work.clone(),
            mounts: self
                .shares
                .iter()
                .map(|share| Mount { target: share.target.clone(), read_only: share.read_only })
                .collect(),
            files: parts.iter().flat_map(|part| part.files.clone()).collect(),
            roots: parts.iter().flat_map(|part| part.roots.clone()).collect(),
        };
        Ok(match mode {
            InitMode::Nothing => None,
            InitMode::Start => Some(Request::Start(identity)),
            InitMode::Personalise => Some(Request::Personalise(identity)),
            InitMode::Thaw => Some(Request::Thaw(Some(identity))),
        })
    }
}

impl Controls {
    /// Whether it succeeds or not, the vCPUs may stay paused until [`VmCommand::Resume`].
    pub async fn snapshot(&mut self) -> Result<VmSnapshot> {
        self.state.set_len(0)?;
        self.ram.before_save(self.vm_pid)?;
        self.vm.execute(VmCommand::Save).await?;
        let mut vmm_state = Vec::new();
        self.state.rewind().and_then(|()| (&self.state).take(MAX_STATE).read_to_end(&mut vmm_state))?;
        self.state.set_len(0)?;
        let file_server_state = self.files.save().await?;
        Ok(VmSnapshot { ram: self.ram.file.try_clone()?, vmm_state, file_server_state, token: self.token })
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
        // Either fails only if the process has ended already.
        let _ = tokio::join!(self.vm.kill(), self.file_server.kill());
    }

    pub fn exits(&mut self) -> Exits {
        Exits { vm: self.vm.try_wait().ok().flatten(), file_server: self.file_server.try_wait().ok().flatten() }
    }

    /// Asks the guest to flush its disk and stop, and waits a while for its VM to exit.
    pub async fn request_power_off(&mut self, guest: &Guest) {
        let Self { vm, file_server } = self;
        // A guest that obeys never responds, and the VM's exit tells whether it did.
        let ask = async |request| {
            let _ = guest.ask(&request).await;
            std::future::pending::<()>().await
        };
        let requests = async {
            tokio::select! {
                biased;
                _ = file_server.wait() => {}
                () = ask(Request::PowerOff) => {}
            }
            timeout(EMERGENCY_TIMEOUT, ask(Request::EmergencyPowerOff)).await
        };
        tokio::select! {
            _ = vm.wait() => {}
            _ = timeout(POWER_OFF_TIMEOUT, requests) => {}
        }
    }

    /// Like [`Self::request_power_off`], but fails if the guest had to be killed instead.
    pub async fn power_off(&mut self, guest: &Guest) -> Result<()> {
        self.request_power_off(guest).await;
        let is_clean = self.exits().vm.is_some_and(|status| status.success());
        self.kill().await;
        ensure!(is_clean, "the guest did not power off cleanly");
        Ok(())
    }
}
