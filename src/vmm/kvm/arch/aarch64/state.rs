//! All of a machine but its RAM, taken from KVM and given back.

use super::gic::{Gic, GicState};
use super::registers;
use crate::kvm::bus::{Bus, BusState};
use anyhow::{Context, Result, ensure};
use kvm_bindings::{kvm_mp_state, kvm_vcpu_events};
use kvm_ioctls::VcpuFd;
use serde::{Deserialize, Serialize};
use std::sync::MutexGuard;

pub struct Machine {
    gic: Gic,
}

#[derive(Serialize, Deserialize)]
pub struct State {
    vcpus: Vec<VcpuState>,
    gic: GicState,
    devices: BusState,
}

#[derive(Serialize, Deserialize)]
struct VcpuState {
    /// Whether PSCI has it on or off.
    mp_state: u32,
    /// By id. The timers are among them, and so are the counters, which go on from their saved values.
    registers: Vec<(u64, u128)>,
    /// The one event that no register shows.
    pending_serror: Option<SError>,
}

#[derive(Serialize, Deserialize)]
struct SError {
    /// Only a host with the RAS extension has one.
    syndrome: Option<u64>,
}

impl VcpuState {
    fn of(vcpu: &VcpuFd) -> Result<Self> {
        let read = |id| Ok((id, registers::read(vcpu, id)?));
        let registers = registers::list(vcpu)?.into_iter().map(read).collect::<Result<_>>()?;
        let exception = vcpu.get_vcpu_events()?.exception;
        let syndrome = (exception.serror_has_esr != 0).then_some(exception.serror_esr);
        Ok(Self {
            mp_state: vcpu.get_mp_state()?.mp_state,
            registers,
            pending_serror: (exception.serror_pending != 0).then_some(SError { syndrome }),
        })
    }

    /// KVM refuses the ID registers of a CPU that had features which this one lacks.
    fn restore(&self, vcpu: &VcpuFd) -> Result<()> {
        for &(id, value) in &self.registers {
            registers::write(vcpu, id, value)?;
        }
        if let Some(SError { syndrome }) = self.pending_serror {
            let mut events = kvm_vcpu_events::default();
            events.exception.serror_pending = 1;
            events.exception.serror_has_esr = syndrome.is_some().into();
            events.exception.serror_esr = syndrome.unwrap_or(0);
            vcpu.set_vcpu_events(&events)?;
        }
        Ok(vcpu.set_mp_state(kvm_mp_state { mp_state: self.mp_state })?)
    }
}

impl Machine {
    pub(super) fn new(gic: Gic) -> Self {
        Self { gic }
    }

    /// The devices stop first, since until then they may interrupt.
    pub fn save(&self, vcpus: &[MutexGuard<'_, VcpuFd>], bus: &Bus) -> Result<State> {
        let devices = bus.pause();
        Ok(State {
            vcpus: vcpus.iter().map(|vcpu| VcpuState::of(vcpu)).collect::<Result<_>>()?,
            gic: self.gic.save().context("cannot save the GIC")?,
            devices,
        })
    }

    /// The vCPUs share their counters, so those end up as they were read last: no vCPU sees time go back.
    /// The devices are last, since an MSI is lost if the ITS cannot translate it yet.
    pub fn load(&self, state: State, vcpus: &[MutexGuard<'_, VcpuFd>], bus: &Bus) -> Result<()> {
        ensure!(state.vcpus.len() == vcpus.len(), "it had another number of vCPUs");
        for (index, (saved, vcpu)) in state.vcpus.iter().zip(vcpus).enumerate() {
            saved.restore(vcpu).with_context(|| format!("cannot restore vCPU {index}"))?;
        }
        self.gic.restore(&state.gic).context("cannot restore the GIC")?;
        bus.load(state.devices)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fixture_of_a_machine_is_read_whole() {
        let fixtures = sbx_testing::Fixtures::new();
        let saved = std::fs::read_to_string(fixtures.path("kvm-machine-arm64.json")).unwrap();
        let state: State = serde_json::from_str(&saved).unwrap();
        assert!(state.vcpus[1].registers.contains(&(registers::MPIDR_EL1, 0x8000_0001)));
        assert_eq!(serde_json::to_string(&state).unwrap(), saved);
    }
}
