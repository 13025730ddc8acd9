//! All of a machine but its RAM, taken from KVM and given back.
#![allow(unsafe_code)]

use crate::kvm::bus::{Bus, BusState};
use anyhow::{Context, Result, ensure};
use kvm_bindings::*;
use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use serde::{Deserialize, Serialize};
use std::sync::{Arc, MutexGuard};

/// The local APIC's timer. It is set last, because it means nothing until the counter is.
const TSC_DEADLINE: u32 = 0x6e0;
const CONTROLLERS: [u32; 3] = [KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, KVM_IRQCHIP_IOAPIC];

pub struct Machine {
    vm: Arc<VmFd>,
    /// The model-specific registers that KVM can save, in the order in which they are restored.
    registers: Vec<u32>,
}

#[derive(Serialize, Deserialize)]
pub struct State {
    #[serde(rename = "processors")]
    vcpus: Vec<VcpuState>,
    controllers: Vec<kvm_irqchip>,
    clock: u64,
    devices: BusState,
}

#[derive(Serialize, Deserialize)]
struct VcpuState {
    activity: kvm_mp_state,
    general: kvm_regs,
    special: kvm_sregs,
    extended: Box<kvm_xsave>,
    extended_control: kvm_xcrs,
    debug: kvm_debugregs,
    apic: kvm_lapic_state,
    model_specific: Vec<(u32, u64)>,
    events: kvm_vcpu_events,
}

fn one_msr(index: u32, data: u64) -> Result<Msrs> {
    Ok(Msrs::from_entries(&[kvm_msr_entry { index, data, ..Default::default() }])?)
}

fn read_msr(vcpu: &VcpuFd, index: u32) -> Option<u64> {
    let mut entry = one_msr(index, 0).ok()?;
    let count = vcpu.get_msrs(&mut entry).ok()?;
    entry.as_slice()[..count].first().map(|entry| entry.data)
}

/// The local APIC, and those of the model-specific `registers` that the vCPU has, in their order.
///
/// The timer may expire between any two calls: Intel's KVM then posts its interrupt to the APIC, and clears the deadline.
/// So the deadline is read before the APIC. The other way round, the state could have neither, and the guest no timer.
fn read_apic_and_msrs<A>(
    registers: &[u32],
    read_apic: impl FnOnce() -> Result<A>,
    read_msr: impl Fn(u32) -> Option<u64>,
) -> Result<(A, Vec<(u32, u64)>)> {
    let deadline = read_msr(TSC_DEADLINE);
    let apic = read_apic()?;
    let value = |index| if index == TSC_DEADLINE { deadline } else { read_msr(index) };
    // KVM lists some that this guest's vCPU does not have.
    Ok((apic, registers.iter().filter_map(|&index| Some((index, value(index)?))).collect()))
}

impl VcpuState {
    fn of(vcpu: &VcpuFd, registers: &[u32]) -> Result<Self> {
        // First, since asking may deliver events which change the rest.
        let activity = vcpu.get_mp_state()?;
        let (apic, model_specific) =
            read_apic_and_msrs(registers, || Ok(vcpu.get_lapic()?), |index| read_msr(vcpu, index))?;
        Ok(Self {
            activity,
            general: vcpu.get_regs()?,
            special: vcpu.get_sregs()?,
            extended: vcpu.get_xsave()?.into(),
            extended_control: vcpu.get_xcrs()?,
            debug: vcpu.get_debug_regs()?,
            apic,
            model_specific,
            events: vcpu.get_vcpu_events()?,
        })
    }

    /// The special registers hold the APIC's mode, and setting the general ones clears pending events.
    fn restore(&self, vcpu: &VcpuFd) -> Result<()> {
        vcpu.set_mp_state(self.activity)?;
        vcpu.set_regs(&self.general)?;
        vcpu.set_sregs(&self.special)?;
        // SAFETY: the guest is offered no feature whose state lies beyond this structure.
        unsafe { vcpu.set_xsave(&self.extended) }?;
        vcpu.set_xcrs(&self.extended_control)?;
        vcpu.set_debug_regs(&self.debug)?;
        vcpu.set_lapic(&self.apic)?;
        for &(index, data) in &self.model_specific {
            // Some can be read and not written.
            let is_set = vcpu.set_msrs(&one_msr(index, data)?)? == 1 || read_msr(vcpu, index) == Some(data);
            ensure!(is_set, "the model-specific register {index:#x} was refused");
        }
        Ok(vcpu.set_vcpu_events(&self.events)?)
    }
}

impl Machine {
    pub(super) fn new(kvm: &Kvm, vm: Arc<VmFd>) -> Result<Self> {
        let mut registers = kvm.get_msr_index_list()?.as_slice().to_vec();
        // Those of Hyper-V, which the guest is not offered.
        registers.retain(|index| !(0x4000_0000..0x4000_0200).contains(index));
        registers.sort_by_key(|index| *index == TSC_DEADLINE);
        Ok(Self { vm, registers })
    }

    /// The devices stop first, since until then they may interrupt.
    pub fn save(&self, vcpus: &[MutexGuard<'_, VcpuFd>], bus: &Bus) -> Result<State> {
        let devices = bus.pause();
        let controller = |chip_id| {
            let mut chip = kvm_irqchip { chip_id, ..Default::default() };
            self.vm.get_irqchip(&mut chip).map(|()| chip)
        };
        Ok(State {
            vcpus: vcpus.iter().map(|vcpu| VcpuState::of(vcpu, &self.registers)).collect::<Result<_>>()?,
            controllers: CONTROLLERS.into_iter().map(controller).collect::<Result<_, _>>()?,
            clock: self.vm.get_clock()?.clock,
            devices,
        })
    }

    pub fn load(&self, state: State, vcpus: &[MutexGuard<'_, VcpuFd>], bus: &Bus) -> Result<()> {
        ensure!(state.vcpus.len() == vcpus.len(), "it had another number of vCPUs");
        for (index, (saved, vcpu)) in state.vcpus.iter().zip(vcpus).enumerate() {
            saved.restore(vcpu).with_context(|| format!("cannot restore vCPU {index}"))?;
        }
        for chip in &state.controllers {
            self.vm.set_irqchip(chip)?;
        }
        self.vm.set_clock(&kvm_clock_data { clock: state.clock, ..Default::default() })?;
        bus.load(state.devices)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timer_that_expires_during_a_save_is_kept_as_a_deadline_or_as_an_interrupt() {
        let registers = [0x10, 0x1a0, TSC_DEADLINE];
        for calls_before_expiry in 0..=registers.len() + 1 {
            let calls = std::cell::Cell::new(0);
            let has_expired = || calls.replace(calls.get() + 1) >= calls_before_expiry;
            let read_msr = |_| Some(u64::from(!has_expired()));
            let (is_pending, saved) = read_apic_and_msrs(&registers, || Ok(has_expired()), read_msr).unwrap();
            assert!(is_pending || saved.last() == Some(&(TSC_DEADLINE, 1)), "after {calls_before_expiry} calls");
        }
    }

    #[test]
    fn the_fixture_of_a_machine_is_read_whole() {
        let fixtures = sbx_testing::Fixtures::new();
        let saved = std::fs::read_to_string(fixtures.path("kvm-machine.json")).unwrap();
        let state: State = serde_json::from_str(&saved).unwrap();
        assert_eq!((state.clock, state.vcpus[0].general.rip), (5_000_000_000, 0x100_0000));
        assert_eq!(serde_json::to_string(&state).unwrap(), saved);
    }
}
