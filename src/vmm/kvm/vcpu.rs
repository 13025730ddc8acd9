//! The guest's vCPUs: how they start, and what happens when one leaves the guest.

use super::bus::{Bus, StopReason};
use super::{cpuid, dump, layout};
use anyhow::{Context, Result, bail, ensure};
use kvm_bindings::{CpuId, KVM_MAX_CPUID_ENTRIES, Msrs, kvm_msr_entry, kvm_regs, kvm_segment};
use kvm_ioctls::{Cap, Kvm, VcpuExit, VcpuFd, VmFd};
use sbx_base::sync::lock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;
use vmm_sys_util::signal::{Killable, SIGRTMIN, register_signal_handler};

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

/// Each one's thread holds its lock while it runs.
pub struct Vcpus {
    all: Vec<Mutex<VcpuFd>>,
    pub threads: OnceLock<Vec<JoinHandle<()>>>,
    must_pause: AtomicBool,
}

/// The first starts at `entry`; with none, they wait to be paused and restored. The others wait until it wakes them.
pub fn create_all(kvm: &Kvm, vm: &VmFd, count: u8, entry: Option<u64>) -> Result<Vcpus> {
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
        Ok(vcpu.into())
    };
    extern "C" fn only_interrupt(_: libc::c_int, _: *mut libc::siginfo_t, _: *mut libc::c_void) {}
    register_signal_handler(SIGRTMIN(), only_interrupt)?;
    Ok(Vcpus {
        all: (0..count).map(create).collect::<Result<_>>()?,
        threads: OnceLock::new(),
        must_pause: entry.is_none().into(),
    })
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

impl Vcpus {
    pub fn run(&self, index: usize, bus: &Bus) -> Result<StopReason> {
        loop {
            while self.must_pause.load(Ordering::SeqCst) {
                std::thread::sleep(Duration::from_millis(1));
            }
            let mut vcpu = lock(&self.all[index]);
            if let Some(reason) = run(&mut vcpu, bus, &self.must_pause).with_context(|| format!("vCPU {index}"))? {
                return Ok(reason);
            }
        }
    }

    /// None runs until the result is dropped.
    pub fn pause(&self) -> Vec<MutexGuard<'_, VcpuFd>> {
        self.must_pause.store(true, Ordering::SeqCst);
        let paused = self.all.iter().zip(self.threads.wait()).map(|(vcpu, thread)| {
            // A signal that comes while the thread is outside the guest is lost, so there may have to be several.
            loop {
                if let Ok(paused) = vcpu.try_lock() {
                    break paused;
                }
                // It fails only if the thread has ended, and the VMM is then ending too.
                let _ = thread.kill(SIGRTMIN());
                std::thread::sleep(Duration::from_millis(1));
            }
        });
        let paused = paused.collect();
        self.must_pause.store(false, Ordering::SeqCst);
        paused
    }
}

/// It yields only to a signal, for then KVM has finished the last access to a device.
fn run(vcpu: &mut VcpuFd, bus: &Bus, must_pause: &AtomicBool) -> Result<Option<StopReason>> {
    let mut retries = 0;
    loop {
        match vcpu.run() {
            Ok(VcpuExit::IoIn(port, data)) => bus.read_port(port, data),
            Ok(VcpuExit::IoOut(port, data)) => {
                if let Some(reason) = bus.write_port(port, data)? {
                    return Ok(Some(reason));
                }
            }
            Ok(VcpuExit::MmioRead(address, data)) => bus.read_memory(address, data),
            Ok(VcpuExit::MmioWrite(address, data)) => bus.write_memory(address, data)?,
            Ok(VcpuExit::Shutdown) => bail!("triple fault\n{}", dump::registers(vcpu)),
            Ok(exit) => {
                let exit = format!("{exit:x?}");
                bail!("unexpected exit {exit}\n{}", dump::registers(vcpu));
            }
            Err(error) if error.errno() == libc::EINTR && must_pause.load(Ordering::SeqCst) => return Ok(None),
            Err(error) if error.errno() == libc::EINTR => {}
            // Once each time that it is woken from reset; for ever if the host is out of threads.
            Err(error) if error.errno() == libc::EAGAIN && retries < 1000 => retries += 1,
            Err(error) => return Err(error).context("KVM cannot run it"),
        }
    }
}
