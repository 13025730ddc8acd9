//! Has KVM make an arm64 machine's address space, vCPUs and interrupt controller.

use super::gic::Gic;
use super::state::Machine;
use super::vcpu;
use crate::kvm::Memory;
use anyhow::{Context, Result, ensure};
use kvm_bindings::KVM_MSI_VALID_DEVID;
use kvm_ioctls::{Cap, Kvm, VcpuFd, VmFd};
use std::sync::Arc;
use vm_memory::GuestMemoryBackend;

pub const NEEDED: &[Cap] =
    &[Cap::ArmPsci02, Cap::ArmVmIPASize, Cap::DeviceCtrl, Cap::MpState, Cap::OneReg, Cap::VcpuEvents];
/// The interrupt controller that the serial port is wired to. There is only one.
pub const SERIAL_IRQCHIP: u32 = 0;
/// The ITS translates an MSI by the device that sent it.
pub const MSI_FLAGS: u32 = KVM_MSI_VALID_DEVID;

/// KVM's own default. More can cost another level of page tables, and some hosts, such as Apple's, have less.
const USUAL_IPA_BITS: u32 = 40;

/// The argument of `KVM_CREATE_VM`: how many bits the guest's physical addresses have.
pub fn machine_type(kvm: &Kvm, memory: &Memory) -> Result<u64> {
    Ok(ipa_bits(memory.last_addr().0, kvm.get_host_ipa_limit().try_into()?)?.into())
}

fn ipa_bits(last_address: u64, host_limit: u32) -> Result<u32> {
    let needed = u64::BITS - last_address.leading_zeros();
    ensure!(needed <= host_limit, "that much memory needs addresses of {needed} bits, and this host has {host_limit}");
    Ok(needed.max(USUAL_IPA_BITS).min(host_limit))
}

/// The order matters: no vCPU can be added once the GIC has been initialised.
pub fn populate(_: &Kvm, vm: &Arc<VmFd>, cpus: u8, entry: Option<u64>) -> Result<(Machine, Vec<VcpuFd>)> {
    let vcpus = vcpu::create_all(vm, cpus, entry).context("cannot make the vCPUs")?;
    let gic = Gic::new(vm, cpus).context("cannot make a GICv3 with an ITS, for which the host needs a GICv3 too")?;
    Ok((Machine::new(gic), vcpus))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_address_size_follows_the_ram_within_the_limit_of_the_host() {
        let bits = |gib: u64, host_limit| ipa_bits((gib << 30) - 1, host_limit).ok();
        assert_eq!([bits(1, 48), bits(1024, 48), bits(1025, 48)], [Some(40), Some(40), Some(41)]);
        assert_eq!([bits(1, 36), bits(64, 36), bits(65, 36)], [Some(36), Some(36), None]);
    }
}
