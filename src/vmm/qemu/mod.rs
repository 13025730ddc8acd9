//! The QEMU backend, with KVM or with software emulation.

mod program;
mod qmp;

pub use program::Program;
pub use qmp::Qmp;

use crate::{Backend, BackendKind, Connect, Hardware};
use anyhow::Result;
use sbx_host::confine::{self, Access, InitLogging, Launch, Role};
use sbx_host::process::descriptor_path;
use sbx_protocol::{DOORBELL_PORT, INIT_RELAY, PORT_NAME, RELAY_PORT, SHARES_TAG};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::process::ExitCode;
use std::time::{Duration, Instant};

/// Without the features that only cost time when emulated: five-level paging, "fast" string
/// instructions, which then copy byte by byte, and the kernel's defences against its own users.
const EMULATED: &str = "-accel tcg -cpu max,la57=off,erms=off,fsrm=off,fsrs=off,fzrm=off,fsrc=off,\
    smap=off,smep=off,pku=off,pks=off,mpx=off,umip=off";
/// TCG drops its translation of a page only when it sees a write to that, and it does not see the file server's. So a
/// program from a share would run code that its pages held earlier, unless the guest has cleared them first.
const CLEAR_PAGES: &str = "init_on_alloc=1";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Qemu {
    pub program: Program,
    pub kvm: bool,
    /// Whether init relays FUSE messages over a port, in place of virtio-fs.
    pub is_relayed: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Job {
    program: Program,
    arguments: Vec<String>,
}

/// The confined child's entry point. It becomes QEMU.
pub fn main(init_logging: InitLogging) -> ExitCode {
    confine::enter(Role::Qemu, init_logging, |job: Job| job.program.exec(&job.arguments))
}

impl Backend for Qemu {
    fn kind(&self) -> BackendKind {
        if self.kvm { BackendKind::Qemu } else { BackendKind::Tcg }
    }

    fn version(&self) -> String {
        let built = self.program.executable().metadata().map(|found| (found.len(), found.modified().ok()));
        format!("{:?}{}", built.ok(), if self.is_relayed { " relayed" } else { "" })
    }

    fn uses_vhost_user(&self) -> bool {
        !self.is_relayed
    }

    /// vhost-user needs shared RAM, and QEMU cannot give back the free pages of a private mapping.
    fn maps_saved_ram(&self) -> bool {
        false
    }

    fn launch(&self, hardware: Hardware) -> Result<(tokio::process::Child, Connect)> {
        let mut launch = Launch::new(Role::Qemu);
        self.program.grant(&mut launch);
        let (accelerator, kernel_options) = if self.kvm {
            launch.grant_path(crate::kvm::device::PATH, Access::Device);
            ("-accel kvm -cpu host,-vmx,-svm", String::new())
        } else if hardware.initramfs.is_none() {
            (EMULATED, String::new())
        } else {
            // The guest reads the host's own counter, and under emulation its attempts to time that fail.
            let clearing = if self.is_relayed { "" } else { CLEAR_PAGES };
            (EMULATED, format!("{clearing} tsc_early_khz={} tsc=reliable", counter_khz()))
        };
        let (relay_option, shares) = if self.is_relayed {
            (format!("{INIT_RELAY}=1"), format!("virtserialport,nr=3,name={RELAY_PORT}"))
        } else {
            (String::new(), format!("vhost-user-fs-pci,queue-size=1024,tag={SHARES_TAG}"))
        };
        let command_line = hardware.command_line(&format!("{kernel_options} {relay_option}"));
        let ram_bytes = hardware.ram.metadata()?.len();
        let ram = pass_by_path(&mut launch, hardware.ram);
        let state = pass_by_path(&mut launch, hardware.state);
        // Landlock checks a file that is opened again, unless it is one in memory like the others.
        launch.grant(hardware.kernel.try_clone()?.into(), Access::Read);
        let kernel = pass_by_path(&mut launch, hardware.kernel);
        let start = match hardware.initramfs {
            Some(initramfs) => format!("-initrd {}", pass_by_path(&mut launch, initramfs)),
            None => "-S -incoming defer".into(),
        };
        // No name of the user's gets into these options: every file is a descriptor.
        let mut options = vec![
            "-nodefaults -no-user-config -no-reboot -display none -nic none".to_owned(),
            // Linux leaves the HPET ticking, and that would wake QEMU 250 times a second.
            "-machine q35,memory-backend=ram,hpet=off,sata=off,smbus=off,smm=off,usb=off,vmport=off".into(),
            format!("{accelerator} -smp {}", hardware.cpus),
            format!("-object memory-backend-file,id=ram,share=on,size={ram_bytes},mem-path={ram}"),
            format!("-kernel {kernel} {start}"),
            format!("-chardev socket,id=remote,fd={} -mon remote,mode=control", launch.pass(hardware.control).number()),
            format!("-chardev socket,id=console,fd={}", launch.pass(hardware.console).number()),
            format!("-chardev socket,id=channel,fd={}", launch.pass(hardware.channel).number()),
            format!("-chardev socket,id=files,fd={}", launch.pass(hardware.files).number()),
            format!("-chardev socket,id=doorbell,fd={}", launch.pass(hardware.doorbell).number()),
            format!("-serial chardev:console -device virtio-serial-pci,max_ports={}", 3 + u8::from(self.is_relayed)),
            format!("-device virtserialport,chardev=channel,nr=1,name={PORT_NAME}"),
            format!("-device virtserialport,chardev=doorbell,nr=2,name={DOORBELL_PORT}"),
            format!("-device {shares},chardev=files"),
            "-device virtio-balloon-pci,free-page-reporting=on -device virtio-rng-pci".into(),
        ];
        for (index, disk) in hardware.disks.into_iter().enumerate() {
            // After a restore, QEMU would have the host forget all that it has cached of each disk.
            let mode = if disk.writable { "drop-cache=off,discard=unmap" } else { "drop-cache=off,read-only=on" };
            options.extend([
                format!("-add-fd fd={},set={index}", launch.pass(disk.file).number()),
                format!("-blockdev driver=file,node-name=disk{index},filename=/dev/fdset/{index},locking=off,{mode}"),
                // By default a full host disk would pause the guest for good.
                format!("-device virtio-blk-pci,drive=disk{index},num-queues=1,werror=report"),
            ]);
        }
        let words = options.iter().flat_map(|option| option.split(' ')).chain(["-append", &command_line]);
        let job = Job { program: self.program.clone(), arguments: words.map(Into::into).collect() };
        Ok((
            launch.spawn(job, &hardware.log)?,
            Box::new(move |socket| crate::VmControl::Qemu(Qmp::new(socket, &state))),
        ))
    }
}

/// Hands `file` to QEMU, for an option that takes only a path.
fn pass_by_path(launch: &mut Launch, file: File) -> String {
    descriptor_path(&launch.pass(file).number())
}

/// The rate of the host's time-stamp counter.
#[allow(unsafe_code)]
fn counter_khz() -> u64 {
    // SAFETY: every x86-64 CPU has the instruction, and it touches no memory.
    let counter = || unsafe { std::arch::x86_64::_rdtsc() };
    // Of a few readings, the quickest is one that nothing interrupted.
    let reading = || {
        let readings = [(); 5].map(|()| (counter(), Instant::now(), counter()));
        readings.into_iter().min_by_key(|(before, _, after)| after.wrapping_sub(*before)).unwrap_or(readings[0])
    };
    let (first, start, _) = reading();
    std::thread::sleep(Duration::from_millis(10));
    let (last, end, _) = reading();
    (u128::from(last.wrapping_sub(first)) * 1_000_000 / (end - start).as_nanos()) as u64
}
