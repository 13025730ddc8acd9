//! Has KVM make a PC's interrupt controllers and vCPUs.

use super::state::Machine;
use super::{layout, vcpu};
use crate::kvm::Memory;
use anyhow::{Context, Result};
use kvm_bindings::KVM_IRQCHIP_IOAPIC;
use kvm_ioctls::{Cap, Kvm, VcpuFd, VmFd};
use std::sync::Arc;

pub const NEEDED: &[Cap] = &[Cap::SetTssAddr, Cap::SetIdentityMapAddr, Cap::ExtCpuid];
/// The interrupt controller that the serial port is wired to.
pub const SERIAL_IRQCHIP: u32 = KVM_IRQCHIP_IOAPIC;
/// An MSI says all that the local APIC needs.
pub const MSI_FLAGS: u32 = 0;

/// The argument of `KVM_CREATE_VM`: an ordinary VM, whatever its size.
pub fn machine_type(_: &Kvm, _: &Memory) -> Result<u64> {
    Ok(0)
}

/// The order matters: these addresses, and the interrupt controllers, must be set before any vCPU exists.
pub fn populate(kvm: &Kvm, vm: &Arc<VmFd>, cpus: u8, entry: Option<u64>) -> Result<(Machine, Vec<VcpuFd>)> {
    vm.set_identity_map_address(layout::IDENTITY_MAP)?;
    vm.set_tss_address(layout::TASK_STATE)?;
    vm.create_irq_chip()?;
    let vcpus = vcpu::create_all(kvm, vm, cpus, entry).context("cannot make the vCPUs")?;
    Ok((Machine::new(kvm, vm.clone())?, vcpus))
}
