//! sbx's own VMM on KVM: a machine with no firmware, a serial port, and virtio devices on one PCI bus.
//!
//! It runs as a confined process that can open nothing. All that a guest's driver can reach outside KVM is plain data,
//! and is tested without it.

mod arch;
mod bus;
mod control;
pub(crate) mod device;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod initramfs;
mod irq_routing;
mod layout;
mod ram;
mod vcpu;
mod virtio;
mod vmm;

pub use control::Control;

use crate::{Backend, BackendKind, Connect, Hardware};
use anyhow::Result;
use sbx_host::confine::{self, InitLogging, Launch, Passed, Role};
use serde::{Deserialize, Serialize};
use std::process::ExitCode;

type Memory = vm_memory::GuestMemoryMmap;

pub(crate) struct Vmm;

#[derive(Serialize, Deserialize)]
pub struct Job {
    kvm: Passed,
    cpus: u32,
    ram: Passed,
    saved_ram: Option<Passed>,
    kernel: Passed,
    initramfs: Option<Passed>,
    control: Passed,
    state: Passed,
    command_line: String,
    disks: [PassedDisk; 3],
    channel: Passed,
    files: Passed,
    doorbell: Passed,
    console: Passed,
}

#[derive(Serialize, Deserialize)]
struct PassedDisk {
    file: Passed,
    writable: bool,
}

/// The confined child's entry point.
pub fn main(init_logging: InitLogging) -> ExitCode {
    confine::enter(Role::Vmm, init_logging, vmm::run)
}

impl Backend for Vmm {
    fn kind(&self) -> BackendKind {
        BackendKind::Kvm
    }

    fn uses_vhost_user(&self) -> bool {
        false
    }

    fn ram_mode(&self) -> crate::RamMode {
        crate::RamMode::CopyOnWrite
    }

    /// It is part of sbx, whose own version a saved guest is tied to anyway.
    fn version(&self) -> String {
        String::new()
    }

    fn launch(&self, hardware: Hardware) -> Result<(tokio::process::Child, Connect)> {
        let mut launch = Launch::new(Role::Vmm);
        let job = Job {
            kvm: launch.pass(device::open()?),
            command_line: hardware.command_line(arch::KERNEL_OPTIONS),
            cpus: hardware.cpus,
            ram: launch.pass(hardware.ram),
            saved_ram: hardware.saved_ram.map(|file| launch.pass(file)),
            kernel: launch.pass(std::fs::File::open(&hardware.kernel)?),
            initramfs: hardware.initramfs.map(std::fs::File::open).transpose()?.map(|file| launch.pass(file)),
            control: launch.pass(hardware.control),
            state: launch.pass(hardware.state),
            disks: hardware.disks.map(|disk| PassedDisk { file: launch.pass(disk.file), writable: disk.writable }),
            channel: launch.pass(hardware.channel),
            files: launch.pass(hardware.files),
            doorbell: launch.pass(hardware.doorbell),
            console: launch.pass(hardware.console),
        };
        Ok((launch.spawn(job, &hardware.log)?, Box::new(|socket| crate::VmControl::Kvm(Control::new(socket)))))
    }
}
