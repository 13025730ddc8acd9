//! Runs and pauses the guest's vCPUs, and handles their exits.
#![allow(unsafe_code)]

use super::arch;
use super::bus::{Address, Bus, StopReason};
use anyhow::{Context, Result, anyhow};
use kvm_ioctls::{VcpuExit, VcpuFd};
use rustix::process::{Pid, getpid};
use sbx_base::sync::lock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::time::Duration;
use vmm_sys_util::signal::{SIGRTMIN, register_signal_handler};

pub struct Vcpus {
    all: Vec<Vcpu>,
    must_pause: AtomicBool,
}

struct Vcpu {
    /// Its thread holds the lock while it runs.
    descriptor: Mutex<VcpuFd>,
    thread: OnceLock<Pid>,
}

impl Vcpus {
    /// If `await_restore`, none runs until they have been paused once.
    pub fn new(all: Vec<VcpuFd>, await_restore: bool) -> Result<Self> {
        extern "C" fn only_interrupt(_: libc::c_int, _: *mut libc::siginfo_t, _: *mut libc::c_void) {}
        register_signal_handler(SIGRTMIN(), only_interrupt)?;
        let all = all.into_iter().map(|vcpu| Vcpu { descriptor: vcpu.into(), thread: OnceLock::new() }).collect();
        Ok(Self { all, must_pause: await_restore.into() })
    }

    pub fn run(&self, index: usize, bus: &Bus) -> Result<StopReason> {
        self.all[index].thread.get_or_init(rustix::thread::gettid);
        loop {
            while self.must_pause.load(Ordering::SeqCst) {
                std::thread::sleep(Duration::from_millis(1));
            }
            let mut vcpu = lock(&self.all[index].descriptor);
            if let Some(reason) = run(&mut vcpu, bus, &self.must_pause).with_context(|| format!("vCPU {index}"))? {
                return Ok(reason);
            }
        }
    }

    /// None runs until the result is dropped.
    pub fn pause(&self) -> Vec<MutexGuard<'_, VcpuFd>> {
        self.must_pause.store(true, Ordering::SeqCst);
        let paused = self.all.iter().map(|vcpu| {
            // A signal that comes while the thread is outside the guest is lost, so there may have to be several.
            loop {
                if let Ok(paused) = vcpu.descriptor.try_lock() {
                    break paused;
                }
                interrupt(*vcpu.thread.wait());
                std::thread::sleep(Duration::from_millis(1));
            }
        });
        let paused = paused.collect();
        self.must_pause.store(false, Ordering::SeqCst);
        paused
    }
}

/// Not by `pthread_kill`, for which musl uses `tkill`: seccomp could not keep that within this process.
/// It fails only if the thread has ended, and the VMM is then ending too.
fn interrupt(thread: Pid) {
    // SAFETY: the call touches no memory, and the signal's handler does nothing.
    unsafe { libc::syscall(libc::SYS_tgkill, getpid().as_raw_pid(), thread.as_raw_pid(), SIGRTMIN()) };
}

/// It yields only to a signal, for then KVM has finished the last access to a device.
fn run(vcpu: &mut VcpuFd, bus: &Bus, must_pause: &AtomicBool) -> Result<Option<StopReason>> {
    let mut retries = 0;
    loop {
        let mut stop = None;
        match vcpu.run() {
            Ok(VcpuExit::IoIn(port, data)) => bus.read(Address::Port(port), data),
            Ok(VcpuExit::IoOut(port, data)) => stop = bus.write(Address::Port(port), data)?,
            Ok(VcpuExit::MmioRead(address, data)) => bus.read(Address::Memory(address), data),
            Ok(VcpuExit::MmioWrite(address, data)) => stop = bus.write(Address::Memory(address), data)?,
            Ok(exit) => {
                let reason = arch::vcpu::stop_reason(&exit);
                stop = Some(reason.map_err(|fault| anyhow!("{fault}\n{}", arch::dump::registers(vcpu)))?);
            }
            Err(error) if error.errno() == libc::EINTR && must_pause.load(Ordering::SeqCst) => return Ok(None),
            Err(error) if error.errno() == libc::EINTR => {}
            // Once each time that it is woken from reset; for ever if the host is out of threads.
            Err(error) if error.errno() == libc::EAGAIN && retries < 1000 => retries += 1,
            Err(error) => return Err(anyhow!("KVM cannot run it: {error}\n{}", arch::dump::registers(vcpu))),
        }
        if stop.is_some() {
            return Ok(stop);
        }
    }
}
