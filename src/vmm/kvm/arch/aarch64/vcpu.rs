//! How a vCPU starts, and how it stops.

use super::layout::DEVICE_TREE;
use super::registers::{self, MPIDR_EL1, PC, PSTATE};
use crate::kvm::bus::StopReason;
use anyhow::{Result, bail, ensure};
use kvm_bindings::*;
use kvm_ioctls::{VcpuExit, VcpuFd, VmFd};

/// EL1 on its own stack, with all interrupts masked.
const INITIAL_PSTATE: u32 = PSR_MODE_EL1h | PSR_D_BIT | PSR_A_BIT | PSR_I_BIT | PSR_F_BIT;
const AFFINITY_MASK: u128 = 0xff_00ff_ffff;

/// A vCPU's address for PSCI and the GIC. KVM puts 16 in a cluster, which is as many as one SGI can reach.
pub(super) fn affinity(id: u8) -> u32 {
    u32::from(id / 16) << 8 | u32::from(id % 16)
}

/// The first starts at `entry`, if there is one. The others are off until it wakes them.
///
/// They get none of the features that KVM makes optional: SVE, pointer authentication and the PMU.
pub(super) fn create_all(vm: &VmFd, count: u8, entry: Option<u64>) -> Result<Vec<VcpuFd>> {
    let mut preferred = kvm_vcpu_init::default();
    vm.get_preferred_target(&mut preferred)?;
    let create = |id: u8| {
        let vcpu = vm.create_vcpu(id.into())?;
        let mut init = preferred;
        init.features[0] |= 1 << KVM_ARM_VCPU_PSCI_0_2 | u32::from(id != 0) << KVM_ARM_VCPU_POWER_OFF;
        vcpu.vcpu_init(&init)?;
        let found = registers::read(&vcpu, MPIDR_EL1)? & AFFINITY_MASK;
        ensure!(found == affinity(id).into(), "vCPU {id} has the unexpected affinity {found:#x}");
        if let (0, Some(entry)) = (id, entry) {
            registers::write(&vcpu, PSTATE, INITIAL_PSTATE.into())?;
            registers::write(&vcpu, PC, entry.into())?;
            registers::write(&vcpu, registers::general(0), DEVICE_TREE.into())?;
        }
        Ok(vcpu)
    };
    (0..count).map(create).collect()
}

/// For an exit that is no access to a device. KVM passes on the PSCI calls that stop the machine.
pub fn stop_reason(exit: &VcpuExit<'_>) -> Result<StopReason> {
    match exit {
        VcpuExit::SystemEvent(KVM_SYSTEM_EVENT_SHUTDOWN, _) => Ok(StopReason::PowerOff),
        VcpuExit::SystemEvent(KVM_SYSTEM_EVENT_RESET, _) => Ok(StopReason::Reset),
        _ => bail!("unexpected exit {exit:x?}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_power_off_and_a_reset_are_no_fault() {
        let events = [KVM_SYSTEM_EVENT_SHUTDOWN, KVM_SYSTEM_EVENT_RESET, KVM_SYSTEM_EVENT_CRASH];
        let reasons = events.map(|event| stop_reason(&VcpuExit::SystemEvent(event, &[])).ok());
        assert_eq!(reasons, [Some(StopReason::PowerOff), Some(StopReason::Reset), None]);
    }
}
