//! How a vCPU starts, and how it stops.

use super::{cpuid, layout};
use crate::kvm::bus::StopReason;
use anyhow::{Context, Result, bail, ensure};
use kvm_bindings::{CpuId, KVM_MAX_CPUID_ENTRIES, Msrs, kvm_msr_entry, kvm_regs, kvm_segment};
use kvm_ioctls::{Cap, Kvm, VcpuExit, VcpuFd, VmFd};

/// What firmware would have set. KVM's own defaults are right for all the rest.
const INITIAL_MSRS: [(u32, u64); 2] = [
    // IA32_MISC_ENABLE: fast string instructions, without which Linux avoids them on Intel; and no
    // branch tracing or event sampling.
    (0x1a0, 1 | 1 << 11 | 1 << 12),
    // IA32_MTRR_DEF_TYPE: enabled, and write-back. Otherwise Intel may leave memory uncached.
    (0x2ff, 1 << 11 | 6),
];
/// The local APIC's two interrupt pins, and their delivery modes: external interrupt, and NMI.
const LOCAL_PINS: [(usize, u8); 2] = [(0x350, 7), (0x360, 4)];
const PROTECTED_MODE: u64 = 1;
const HAS_FPU: u64 = 1 << 4;

/// The first starts at `entry`, if there is one. The others wait until it wakes them.
pub(super) fn create_all(kvm: &Kvm, vm: &VmFd, count: u8, entry: Option<u64>) -> Result<Vec<VcpuFd>> {
    let host = cpuid::Host::new(
        kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)?.as_slice(),
        kvm.check_extension(Cap::TscDeadlineTimer),
    );
    let registers =
        Msrs::from_entries(&INITIAL_MSRS.map(|(index, data)| kvm_msr_entry { index, data, ..Default::default() }))?;
    let create = |id: u8| {
        let vcpu = vm.create_vcpu(id.into())?;
        // First, because it decides which values the other calls accept.
        vcpu.set_cpuid2(&CpuId::from_entries(&host.leaves_for(id, count))?).context("CPUID")?;
        ensure!(vcpu.set_msrs(&registers)? == INITIAL_MSRS.len(), "a model-specific register was refused");
        let mut apic = vcpu.get_lapic()?;
        for (offset, mode) in LOCAL_PINS {
            apic.regs[offset + 1] = (apic.regs[offset + 1] as u8 & !7 | mode) as _;
        }
        vcpu.set_lapic(&apic)?;
        if let (0, Some(entry)) = (id, entry) {
            start_at(&vcpu, entry)?;
        }
        Ok(vcpu)
    };
    (0..count).map(create).collect()
}

/// Flat 32-bit protected mode, with paging off. Intel checks each field on entry, where AMD does not:
/// limits are in bytes, code and data are marked accessed, and the task segment is marked busy.
fn start_at(vcpu: &VcpuFd, entry: u64) -> Result<()> {
    let flat = |selector, type_| kvm_segment {
        selector,
        type_,
        limit: u32::MAX,
        present: 1,
        s: 1,
        db: 1,
        g: 1,
        ..Default::default()
    };
    let mut special = vcpu.get_sregs()?;
    special.cs = flat(0x08, 0b1011);
    for segment in [&mut special.ds, &mut special.es, &mut special.fs, &mut special.gs, &mut special.ss] {
        *segment = flat(0x10, 0b0011);
    }
    special.tr = kvm_segment { selector: 0x18, type_: 0b1011, limit: 0x67, present: 1, ..Default::default() };
    special.cr0 = PROTECTED_MODE | HAS_FPU;
    special.cr4 = 0;
    vcpu.set_sregs(&special)?;
    // Bit 1 of the flags is always set.
    Ok(vcpu.set_regs(&kvm_regs { rip: entry, rbx: layout::START_INFO, rflags: 2, ..Default::default() })?)
}

/// For an exit that is no access to a device. A PC is powered off and reset through its chipset, so each is a fault.
pub fn stop_reason(exit: &VcpuExit<'_>) -> Result<StopReason> {
    match exit {
        VcpuExit::Shutdown => bail!("triple fault"),
        _ => bail!("unexpected exit {exit:x?}"),
    }
}
