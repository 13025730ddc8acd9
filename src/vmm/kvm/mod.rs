//! Our own monitor on KVM: a PC with no firmware, a serial port, and virtio devices on one PCI bus.
//!
//! It runs as a confined process that can open nothing. Only `monitor`, `vcpu`, `dump`, `routing` and
//! `state` speak to KVM; all that a guest's driver can reach is plain data, and is tested without it.

mod acpi;
mod boot;
mod bus;
mod control;
mod cpuid;
mod dump;
mod footprint;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod irq_routing;
mod layout;
mod state;
mod vcpu;
mod virtio;
mod vmm;

pub use control::Remote;
pub use vmm::run;

use crate::{Backend, Connect, Hardware, Kind};
use anyhow::Result;
use sbx_host::confine::{Launch, Passed, Role};
use serde::{Deserialize, Serialize};

/// There is no host bridge for the kernel to find, nothing on the bus needs an early fix, and one serial port.
/// Left to itself, the kernel would try to reset through firmware that is not there.
const KERNEL_OPTIONS: &str = "pci=conf1,noearly 8250.nr_uarts=1 reboot=acpi";

type Memory = vm_memory::GuestMemoryMmap;

pub struct Monitor;

#[derive(Serialize, Deserialize)]
pub struct Job {
    kvm: Passed,
    cpus: u32,
    ram: Passed,
    kernel: Passed,
    initramfs: Option<Passed>,
    remote: Passed,
    state: Passed,
    command_line: String,
    /// Each with whether it is writable.
    disks: [(Passed, bool); 3],
    channel: Passed,
    files: Passed,
}

impl Backend for Monitor {
    fn kind(&self) -> Kind {
        Kind::Kvm
    }

    /// It is part of sbx, whose own version a saved guest is tied to anyway.
    fn version(&self) -> String {
        String::new()
    }

    fn launch(&self, hardware: Hardware) -> Result<(tokio::process::Child, Connect)> {
        let mut launch = Launch::new(Role::Monitor);
        let job = Job {
            kvm: launch.pass(crate::host::open_kvm()?),
            command_line: hardware.command_line(KERNEL_OPTIONS),
            cpus: hardware.cpus,
            ram: launch.pass(hardware.ram),
            kernel: launch.pass(hardware.kernel),
            initramfs: hardware.initramfs.map(|file| launch.pass(file)),
            remote: launch.pass(hardware.remote),
            state: launch.pass(hardware.state),
            disks: hardware.disks.map(|disk| (launch.pass(disk.file), disk.writable)),
            channel: launch.pass(hardware.channel),
            files: launch.pass(hardware.files),
        };
        Ok((launch.spawn(job, &hardware.console)?, Box::new(|socket| crate::Remote::Monitor(Remote(socket)))))
    }
}
