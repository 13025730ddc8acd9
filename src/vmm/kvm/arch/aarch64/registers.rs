//! A vCPU's registers, which KVM gives and takes one at a time, by an id.

use anyhow::{Context, Result};
use kvm_bindings::*;
use kvm_ioctls::VcpuFd;
use std::mem::offset_of;

/// The most that a [`RegList`] holds.
const MAX_REGISTERS: usize = 500;

pub const SP_EL0: u64 = core(offset_of!(user_pt_regs, sp));
pub const PC: u64 = core(offset_of!(user_pt_regs, pc));
pub const PSTATE: u64 = core(offset_of!(user_pt_regs, pstate));
pub const SP_EL1: u64 = core(offset_of!(kvm_regs, sp_el1));
pub const ELR_EL1: u64 = core(offset_of!(kvm_regs, elr_el1));
pub const MPIDR_EL1: u64 = system([3, 0, 0, 0, 5]);
pub const SCTLR_EL1: u64 = system([3, 0, 1, 0, 0]);
pub const ESR_EL1: u64 = system([3, 0, 5, 2, 0]);
pub const FAR_EL1: u64 = system([3, 0, 6, 0, 0]);
pub const VBAR_EL1: u64 = system([3, 0, 12, 0, 0]);

/// `x0` to `x30`.
pub const fn general(number: usize) -> u64 {
    core(number * size_of::<u64>())
}

/// The one at this offset in [`kvm_regs`], which begins with a [`user_pt_regs`].
const fn core(offset: usize) -> u64 {
    KVM_REG_ARM64 | KVM_REG_SIZE_U64 | KVM_REG_ARM_CORE as u64 | (offset / size_of::<u32>()) as u64
}

const fn system(operands: [u64; 5]) -> u64 {
    KVM_REG_ARM64 | KVM_REG_SIZE_U64 | KVM_REG_ARM64_SYSREG as u64 | encode(operands)
}

/// A system register, as an instruction names it.
pub const fn encode([op0, op1, crn, crm, op2]: [u64; 5]) -> u64 {
    op0 << 14 | op1 << 11 | crn << 7 | crm << 3 | op2
}

/// All that the vCPU has.
pub fn list(vcpu: &VcpuFd) -> Result<Vec<u64>> {
    let mut list = RegList::new(MAX_REGISTERS)?;
    vcpu.get_reg_list(&mut list).context("cannot list the registers")?;
    Ok(list.as_slice().to_vec())
}

/// Without SVE, none has more than 128 bits.
pub fn read(vcpu: &VcpuFd, id: u64) -> Result<u128> {
    let mut bytes = [0; 16];
    vcpu.get_one_reg(id, &mut bytes).with_context(|| format!("cannot read the register {id:#x}"))?;
    Ok(u128::from_le_bytes(bytes))
}

pub fn write(vcpu: &VcpuFd, id: u64, value: u128) -> Result<()> {
    vcpu.set_one_reg(id, &value.to_le_bytes()).with_context(|| format!("the register {id:#x} was refused"))?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_are_those_of_the_kvm_api() {
        let core = [general(0), general(30), SP_EL0, PC, PSTATE, SP_EL1, ELR_EL1];
        assert_eq!(core, [0, 0x3c, 0x3e, 0x40, 0x42, 0x44, 0x46].map(|index| 0x6030_0000_0010_0000 + index));
        assert_eq!(MPIDR_EL1, 0x6030_0000_0013_c005);
    }
}
