//! Builds the machine, and runs a thread for each vCPU and device until one of them ends it.
#![allow(unsafe_code)]

use super::bus::{Bus, StopReason};
use super::irq_routing::Routing;
use super::ram::Ram;
use super::vcpu::Vcpus;
use super::virtio::{self, Device, PciDevice};
use super::{Job, Memory, PassedDisk, arch, control, layout};
use anyhow::{Context, Result, anyhow, bail, ensure};
use kvm_bindings::{KVM_API_VERSION, kvm_userspace_memory_region};
use kvm_ioctls::{Cap, IoEventAddress, Kvm, NoDatamatch, VmFd};
use sbx_host::confine::Passed;
use sbx_protocol::{DOORBELL_PORT, PORT_NAME};
use std::fs::File;
use std::io::ErrorKind;
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};
use vmm_sys_util::epoll::{ControlOperation, Epoll, EpollEvent, EventSet};
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};

const NEEDED: &[Cap] = &[Cap::Irqchip, Cap::IrqRouting, Cap::Irqfd, Cap::Ioeventfd, Cap::UserMemory];
const STACK: usize = 256 << 10;

/// The confined child's work.
pub fn run(job: Job) -> Result<()> {
    run_guest(job).context("the VMM stopped the guest")?;
    tracing::debug!("the guest powered off");
    Ok(())
}

fn run_guest(job: Job) -> Result<()> {
    sbx_host::footprint::share_one_heap();
    // SAFETY: the descriptor is /dev/kvm, and is ours alone.
    let kvm = unsafe { Kvm::from_raw_fd(job.kvm.take::<File>().into_raw_fd()) };
    let ram = Arc::new(Ram::new(job.ram.take(), job.saved_ram.map(Passed::take))?);
    let memory: &'static Memory = Box::leak(ram.memory.clone().into());
    let cpus = u8::try_from(job.cpus)?;
    let vm = Arc::new(create(&kvm, memory).context("KVM cannot make the VM")?);
    let kernel: File = job.kernel.take();
    let entry = job
        .initramfs
        .map(|initramfs| arch::boot::load(memory, kernel, initramfs.take(), &job.command_line, cpus))
        .transpose()?;
    let (machine, vcpus) = arch::vm::populate(&kvm, &vm, cpus, entry).context("KVM cannot set the VM up")?;

    // The kernel names disks in the order of their slots.
    let mut devices: Vec<Box<dyn Device>> = Vec::new();
    for PassedDisk { file, writable } in job.disks {
        devices.push(Box::new(virtio::Block::new(file.take(), writable)?));
    }
    devices.push(Box::new(virtio::Console::new(PORT_NAME, job.channel.take())?));
    devices.push(Box::new(virtio::Console::new(DOORBELL_PORT, job.doorbell.take())?));
    devices.push(Box::new(virtio::Fs::new(job.files.take())));
    devices.push(Box::new(virtio::Rng));
    devices.push(Box::new(virtio::Balloon(ram.clone())));
    let (bus, waits) = attach(&vm, memory, devices, job.console.take()).context("KVM cannot attach the devices")?;

    let (stop, stopped) = mpsc::channel();
    let spawn = |name: String, work: Box<dyn FnOnce() -> Result<StopReason> + Send>| {
        let stop = stop.clone();
        let run = move || {
            let reason = catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(anyhow!("a thread panicked")));
            // Only the first reason is received.
            let _ = stop.send(reason);
        };
        std::thread::Builder::new().name(name).stack_size(STACK).spawn(run)
    };
    let bus: &'static Bus = Box::leak(bus.into());
    for (slot, wait) in waits.into_iter().enumerate() {
        spawn(format!("device-{slot}"), Box::new(move || serve(bus, slot, &wait)))?;
    }
    let vcpus: &'static Vcpus = Box::leak(Vcpus::new(vcpus, entry.is_none())?.into());
    for index in 0..cpus.into() {
        spawn(format!("vcpu-{index}"), Box::new(move || vcpus.run(index, bus)))?;
    }
    let socket = job.control.take();
    let file = job.state.take();
    spawn("control".into(), Box::new(move || control::serve(socket, file, &machine, vcpus, bus, &ram)))?;
    match stopped.recv()?? {
        StopReason::PowerOff => Ok(()),
        StopReason::Reset => bail!("the guest reset itself: its kernel panicked, or it was told to reboot"),
    }
}

/// A VM that has only its RAM.
fn create(kvm: &Kvm, memory: &'static Memory) -> Result<VmFd> {
    ensure!(kvm.get_api_version() == KVM_API_VERSION as i32, "its version is unknown");
    if let Some(missing) = NEEDED.iter().chain(arch::vm::NEEDED).find(|needed| !kvm.check_extension(**needed)) {
        bail!("it lacks {missing:?}");
    }
    let machine_type = arch::vm::machine_type(kvm, memory)?;
    let vm = loop {
        match kvm.create_vm_with_type(machine_type) {
            Err(error) if error.errno() == libc::EINTR => {}
            Err(error) if error.errno() == libc::EBUSY => {
                bail!("another hypervisor, such as VirtualBox, is using the CPU")
            }
            other => break other?,
        }
    };
    for (slot, region) in (0..).zip(memory.iter()) {
        // SAFETY: the regions do not overlap, and stay mapped for as long as the process lives.
        unsafe {
            vm.set_user_memory_region(kvm_userspace_memory_region {
                slot,
                flags: 0,
                guest_phys_addr: region.start_addr().0,
                memory_size: region.len(),
                userspace_addr: region.as_ptr() as u64,
            })
        }?;
    }
    Ok(vm)
}

/// Returns the bus, and for each slot, what to wait on.
fn attach(
    vm: &Arc<VmFd>,
    memory: &'static Memory,
    devices: Vec<Box<dyn Device>>,
    console: File,
) -> Result<(Bus, Vec<Epoll>)> {
    let routing = Arc::new(Routing::new(vm.clone()));
    let mut functions = Vec::new();
    let mut waits = Vec::new();
    for (slot, device) in devices.into_iter().enumerate() {
        let function = PciDevice::new(slot, device, memory.clone(), routing.clone())?;
        for (address, kick) in function.doorbells() {
            vm.register_ioevent(kick, &IoEventAddress::Mmio(address), NoDatamatch)?;
        }
        let kicks = function.doorbells().map(|(_, kick)| (kick.as_raw_fd(), EventSet::IN));
        let wait = Epoll::new()?;
        // Edges only: a device does all that it can each time, so nothing needs to be read to be cleared.
        for (descriptor, events) in
            kicks.chain(function.device().socket().map(|socket| (socket, EventSet::IN | EventSet::OUT)))
        {
            wait.ctl(ControlOperation::Add, descriptor, EpollEvent::new(events | EventSet::EDGE_TRIGGERED, 0))?;
        }
        waits.push(wait);
        functions.push(function);
    }
    let serial_interrupt = EventFd::new(EFD_NONBLOCK)?;
    vm.register_irqfd(&serial_interrupt, layout::SERIAL_IRQ)?;
    Ok((Bus::new(serial_interrupt, Box::new(console), functions), waits))
}

fn serve(bus: &Bus, slot: usize, wait: &Epoll) -> Result<StopReason> {
    loop {
        match wait.wait(-1, &mut [EpollEvent::default(); 8]) {
            Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error.into()),
            _ => bus
                .slot(slot)
                .context("a slot is empty")?
                .work()
                .with_context(|| format!("the device in slot {slot} failed"))?,
        }
    }
}
