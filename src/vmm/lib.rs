//! Virtual machines. Every backend gives the guest the same kernel and the same fixed devices.

mod backend_choice;
mod hypervisor;
#[cfg(target_os = "linux")]
pub mod kvm;
pub mod qemu;
mod resources;
#[cfg(target_os = "linux")]
mod wsl;

pub use backend_choice::{BackendChoice, BackendKind, BackendPlan};
pub use hypervisor::{HYPERVISOR_NAME, Hypervisor, check_hypervisor};
pub use resources::Resources;

use anyhow::Result;
use sbx_base::size::Size;
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

/// A panic ends the VM at once. The guest's kernel keeps no secret from its user, who has sudo,
/// so its defences against that user are only a cost.
const KERNEL_OPTIONS: &str = "quiet panic=-1 mitigations=off audit=0 cryptomgr.notests no_timer_check \
    init_on_alloc=0 lsm=landlock psi=0 rcupdate.rcu_expedited=1";

pub struct Disk {
    pub file: File,
    pub writable: bool,
}

/// Where a backend keeps a guest's RAM, and so what a snapshot of that is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RamMode {
    /// In [`Hardware::ram`], into which a snapshot is copied.
    Shared,
    /// The same, or on top of a snapshot that it maps copy-on-write.
    CopyOnWrite,
    /// In the process itself. A snapshot is a stream that has the devices' state too.
    Streamed,
}

/// All that a VM is given. It has no network device, and opens nothing by name but the files that it boots.
pub struct Hardware {
    pub cpus: u32,
    pub memory: Size,
    /// The RAM, or where [`VmCommand::Save`] writes a stream.
    pub ram: File,
    /// That of a snapshot that it starts from, unless it is copied into `ram`. It is never written to.
    pub saved_ram: Option<File>,
    pub kernel: PathBuf,
    /// Without one it does not boot, but waits for [`VmCommand::Load`].
    pub initramfs: Option<PathBuf>,
    /// The far end of its [`VmControl`].
    pub control: UnixStream,
    /// Where [`VmCommand::Save`] writes all but the RAM, and [`VmCommand::Load`] reads it.
    pub state: File,
    /// Environment variables for init, which the kernel takes from its command line.
    pub init_environment: String,
    /// The base, the layer and the writable disk.
    pub disks: [Disk; 3],
    /// The far end of the virtio-console port.
    pub channel: UnixStream,
    /// The connection to the file server: see [`Backend::uses_vhost_user`].
    pub files: UnixStream,
    /// The far end of the port on which the file server calls init.
    pub doorbell: UnixStream,
    /// A socket for the serial console.
    pub console: OwnedFd,
    /// One for the VM process's own messages.
    pub log: OwnedFd,
}

impl Hardware {
    fn command_line(&self, extra: &str) -> String {
        format!("{KERNEL_OPTIONS} {extra} {}", self.init_environment)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum VmCommand {
    /// Pauses the guest, and writes its state.
    Save,
    Load,
    /// Lets it run, after either.
    Resume,
}

/// The control handle of a VM process.
pub enum VmControl {
    #[cfg(target_os = "linux")]
    Kvm(kvm::Control),
    Qemu(qemu::Qmp),
}

impl VmControl {
    pub async fn execute(&mut self, command: VmCommand) -> Result<()> {
        match self {
            #[cfg(target_os = "linux")]
            Self::Kvm(control) => control.execute(command).await,
            Self::Qemu(qmp) => qmp.execute(command).await,
        }
    }
}

/// Makes the [`VmControl`] of a process from the near end of its socket.
pub type Connect = Box<dyn FnOnce(tokio::net::UnixStream) -> VmControl>;

pub trait Backend {
    fn kind(&self) -> BackendKind;

    /// Starts a confined process that runs the guest, and ends when the guest powers off or panics.
    fn launch(&self, hardware: Hardware) -> Result<(tokio::process::Child, Connect)>;

    /// Whether the file server is to map the guest's RAM. If not, it gets plain FUSE messages.
    fn uses_vhost_user(&self) -> bool;

    fn ram_mode(&self) -> RamMode;

    /// Changes whenever it may no longer load what it saved.
    fn version(&self) -> String;
}

/// A backend that is ready to run, in a form that can be sent to a supervisor.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Engine {
    #[cfg(target_os = "linux")]
    Kvm,
    Qemu(qemu::Qemu),
}

impl std::ops::Deref for Engine {
    type Target = dyn Backend;

    fn deref(&self) -> &Self::Target {
        match self {
            #[cfg(target_os = "linux")]
            Self::Kvm => &kvm::Vmm,
            Self::Qemu(qemu) => qemu,
        }
    }
}
