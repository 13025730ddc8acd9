//! KVM's GICv3, and the ITS that turns MSIs into its interrupts: makes them, saves them and restores them.
//!
//! KVM keeps the ITS's mappings, and which LPIs are pending, in tables in the guest's RAM. So a save writes to that
//! RAM, and a restore needs it in place.
#![allow(unsafe_code)]

use super::gic_registers::{self, GICR_ICENABLER0, GITS_CTLR, ICC_CTLR_EL1, INTERRUPTS, PRIVATE, SHARED};
use super::layout::{DISTRIBUTOR, ITS, REDISTRIBUTORS};
use super::vcpu::affinity;
use anyhow::{Context, Result};
use kvm_bindings::*;
use kvm_ioctls::{DeviceFd, VmFd};
use serde::{Deserialize, Serialize};

pub struct Gic {
    gic: Device,
    its: Device,
    cpus: u8,
}

/// Each list is in the order in which it is restored.
#[derive(Serialize, Deserialize)]
pub struct GicState {
    gic: Vec<Attribute>,
    its: Vec<Attribute>,
    its_control: u64,
}

/// Its group, its key in that, and its value.
type Attribute = (u32, u64, u64);

/// KVM reads or writes 32 or 64 bits of a value, by its group. On a little-endian host, a `u64` serves for both.
struct Device(DeviceFd);

impl Device {
    fn new(vm: &VmFd, type_: u32) -> Result<Self> {
        Ok(Self(vm.create_device(&mut kvm_create_device { type_, ..Default::default() })?))
    }

    fn get(&self, group: u32, key: u64) -> Result<u64> {
        let mut value = 0;
        let mut attribute = kvm_device_attr { group, attr: key, addr: &raw mut value as u64, flags: 0 };
        // SAFETY: the address is that of `value`, and no attribute of these devices is larger.
        unsafe { self.0.get_device_attr(&mut attribute) }
            .with_context(|| format!("cannot read the attribute {key:#x} of group {group}"))?;
        Ok(value)
    }

    fn set(&self, group: u32, key: u64, value: u64) -> Result<()> {
        let attribute = kvm_device_attr { group, attr: key, addr: &raw const value as u64, flags: 0 };
        self.0
            .set_device_attr(&attribute)
            .with_context(|| format!("the attribute {key:#x} of group {group} was refused"))
    }

    fn command(&self, command: u32) -> Result<()> {
        self.set(KVM_DEV_ARM_VGIC_GRP_CTRL, command.into(), 0)
    }

    fn get_all(&self, keys: impl IntoIterator<Item = (u32, u64)>) -> Result<Vec<Attribute>> {
        keys.into_iter().map(|(group, key)| Ok((group, key, self.get(group, key)?))).collect()
    }

    fn set_all(&self, attributes: &[Attribute]) -> Result<()> {
        attributes.iter().try_for_each(|&(group, key, value)| self.set(group, key, value))
    }
}

impl Gic {
    /// All vCPUs must exist by now.
    pub fn new(vm: &VmFd, cpus: u8) -> Result<Self> {
        let gic = Device::new(vm, kvm_device_type_KVM_DEV_TYPE_ARM_VGIC_V3)?;
        gic.set(KVM_DEV_ARM_VGIC_GRP_ADDR, KVM_VGIC_V3_ADDR_TYPE_DIST.into(), DISTRIBUTOR)?;
        gic.set(KVM_DEV_ARM_VGIC_GRP_ADDR, KVM_VGIC_V3_ADDR_TYPE_REDIST.into(), REDISTRIBUTORS)?;
        gic.set(KVM_DEV_ARM_VGIC_GRP_NR_IRQS, 0, INTERRUPTS)?;
        let its = Device::new(vm, kvm_device_type_KVM_DEV_TYPE_ARM_VGIC_ITS)?;
        its.set(KVM_DEV_ARM_VGIC_GRP_ADDR, KVM_VGIC_ITS_ADDR_TYPE.into(), ITS)?;
        its.command(KVM_DEV_ARM_VGIC_CTRL_INIT)?;
        gic.command(KVM_DEV_ARM_VGIC_CTRL_INIT)?;
        Ok(Self { gic, its, cpus })
    }

    /// For each vCPU, the part of a key that selects it.
    fn vcpu_selectors(&self) -> impl Iterator<Item = u64> {
        (0..self.cpus).map(|id| u64::from(affinity(id)) << KVM_DEV_ARM_VGIC_V3_MPIDR_SHIFT)
    }

    pub fn save(&self) -> Result<GicState> {
        self.its.command(KVM_DEV_ARM_ITS_SAVE_TABLES).context("cannot save the ITS's tables")?;
        self.gic.command(KVM_DEV_ARM_VGIC_SAVE_PENDING_TABLES).context("cannot save the pending LPIs")?;

        let mut keys = Vec::from_iter(gic_registers::distributor().map(|key| (KVM_DEV_ARM_VGIC_GRP_DIST_REGS, key)));
        keys.extend(SHARED.step_by(32).map(|first| (KVM_DEV_ARM_VGIC_GRP_LEVEL_INFO, first)));
        for vcpu in self.vcpu_selectors() {
            let control = self.gic.get(KVM_DEV_ARM_VGIC_GRP_CPU_SYSREGS, vcpu | ICC_CTLR_EL1)?;
            keys.extend(gic_registers::redistributor().map(|key| (KVM_DEV_ARM_VGIC_GRP_REDIST_REGS, vcpu | key)));
            keys.extend(
                gic_registers::cpu_interface(control).map(|key| (KVM_DEV_ARM_VGIC_GRP_CPU_SYSREGS, vcpu | key)),
            );
            keys.push((KVM_DEV_ARM_VGIC_GRP_LEVEL_INFO, vcpu | PRIVATE.start));
        }
        Ok(GicState {
            gic: self.gic.get_all(keys)?,
            its: self.its.get_all(gic_registers::its().map(|key| (KVM_DEV_ARM_VGIC_GRP_ITS_REGS, key)))?,
            its_control: self.its.get(KVM_DEV_ARM_VGIC_GRP_ITS_REGS, GITS_CTLR)?,
        })
    }

    /// Only for a GIC that is as new.
    pub fn restore(&self, saved: &GicState) -> Result<()> {
        for vcpu in self.vcpu_selectors() {
            self.gic.set(KVM_DEV_ARM_VGIC_GRP_REDIST_REGS, vcpu | GICR_ICENABLER0, u32::MAX.into())?;
        }
        self.gic.set_all(&saved.gic)?;
        self.its.set_all(&saved.its)?;
        self.its.command(KVM_DEV_ARM_ITS_RESTORE_TABLES).context("cannot restore the ITS's tables")?;
        self.its.set(KVM_DEV_ARM_VGIC_GRP_ITS_REGS, GITS_CTLR, saved.its_control)
    }
}
