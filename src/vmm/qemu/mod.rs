//! The QEMU backend, with the host's hypervisor or with software emulation.

mod machine;
mod program;
mod qmp;

pub use program::Program;
pub use qmp::Qmp;

use crate::{Backend, BackendKind, Connect, Hardware, RamMode};
use anyhow::Result;
use qmp::Migration;
use sbx_base::arch::Arch;
use sbx_host::confine::{self, Access, InitLogging, Launch, Role};
use sbx_protocol::{DOORBELL_PORT, INIT_RELAY, PORT_NAME, RELAY_PORT, SHARES_TAG};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::path::Path;
use std::process::ExitCode;

/// The numbers of the descriptor sets. The disks' come before.
const SAVE_SET: usize = 3;
const LOAD_SET: usize = 4;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Qemu {
    pub program: Program,
    /// The guest's.
    pub arch: Arch,
    pub is_accelerated: bool,
    /// Whether init relays FUSE messages over a port, in place of virtio-fs.
    pub is_relayed: bool,
    /// Whether an emulated arm64 guest can run guests of its own, as the lab does.
    pub nests: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Job {
    program: Program,
    arch: Arch,
    arguments: Vec<String>,
}

/// The confined child's entry point. It becomes QEMU.
pub fn main(init_logging: InitLogging) -> ExitCode {
    confine::enter(Role::Qemu, init_logging, |job: Job| job.program.exec(job.arch, &job.arguments))
}

impl Backend for Qemu {
    fn kind(&self) -> BackendKind {
        if self.is_accelerated { BackendKind::Qemu } else { BackendKind::Tcg }
    }

    fn version(&self) -> String {
        let built = self.program.executable(self.arch).metadata().map(|found| (found.len(), found.modified().ok()));
        format!("{:?} {} {:?} relayed: {}", built.ok(), self.board(), self.ram_mode(), self.is_relayed)
    }

    fn uses_vhost_user(&self) -> bool {
        !self.is_relayed
    }

    /// Never copy-on-write: vhost-user needs shared RAM, and QEMU cannot give back the free pages of a private mapping.
    fn ram_mode(&self) -> RamMode {
        if sbx_host::is_portable() { RamMode::Streamed } else { RamMode::Shared }
    }

    fn launch(&self, hardware: Hardware) -> Result<(tokio::process::Child, Connect)> {
        let mut launch = Launch::new(Role::Qemu);
        self.program.grant(&mut launch);
        #[cfg(target_os = "linux")]
        if self.is_accelerated {
            launch.grant_path(crate::kvm::device::PATH, Access::Device);
        }
        let mut whole_words = vec!["-kernel".to_owned(), pass_by_path(&mut launch, &hardware.kernel)?];
        // No name of the user's gets into these options, which are split at spaces: every file is a descriptor.
        let mut options = vec!["-nodefaults -no-user-config -no-reboot -display none -nic none".to_owned()];
        match &hardware.initramfs {
            Some(initramfs) => {
                let relay = if self.is_relayed { format!("{INIT_RELAY}=1") } else { String::new() };
                let command_line = hardware.command_line(&format!("{} {relay}", self.kernel_options()));
                let initramfs = pass_by_path(&mut launch, initramfs)?;
                whole_words.extend(["-initrd".into(), initramfs, "-append".into(), command_line]);
            }
            None => options.push("-S -incoming defer".into()),
        }
        let (accelerator, cpu) = self.cpu();
        let size = hardware.memory.0;
        let shares = match self.is_relayed {
            true => format!("virtserialport,nr=3,name={RELAY_PORT}"),
            false => format!("vhost-user-fs-pci,queue-size=1024,tag={SHARES_TAG}"),
        };
        options.extend([
            format!("-machine {},memory-backend=ram", self.board()),
            format!("-accel {accelerator} -cpu {cpu} -smp {} -m {size}b", hardware.cpus),
            format!("-chardev socket,id=remote,fd={} -qmp chardev:remote", launch.pass(hardware.control).number()),
            format!("-chardev socket,id=console,fd={}", launch.pass(hardware.console).number()),
            format!("-chardev socket,id=channel,fd={}", launch.pass(hardware.channel).number()),
            format!("-chardev socket,id=files,fd={}", launch.pass(hardware.files).number()),
            format!("-chardev socket,id=doorbell,fd={}", launch.pass(hardware.doorbell).number()),
            format!("-serial chardev:console -device virtio-serial-pci,max_ports={}", 3 + u8::from(self.is_relayed)),
            format!("-device virtserialport,chardev=channel,nr=1,name={PORT_NAME}"),
            format!("-device virtserialport,chardev=doorbell,nr=2,name={DOORBELL_PORT}"),
            format!("-device {shares},chardev=files -device virtio-rng-pci"),
        ]);
        for (index, disk) in hardware.disks.into_iter().enumerate() {
            let mode = if disk.writable { "discard=unmap" } else { "read-only=on" };
            // After a restore, QEMU would have Linux forget all that it has cached of each disk.
            let caching = if cfg!(target_os = "linux") { ",drop-cache=off" } else { "" };
            let file = format!("filename={},locking=off,{mode}{caching}", set_path(index));
            options.extend([
                add_to_set(&mut launch, disk.file, index),
                format!("-blockdev driver=file,node-name=disk{index},{file}"),
                // By default a full host disk would pause the guest for good.
                format!("-device virtio-blk-pci,drive=disk{index},num-queues=1,werror=report"),
            ]);
        }
        let migration = match self.ram_mode() {
            #[cfg(target_os = "linux")]
            RamMode::Shared => {
                let [ram, state] = [hardware.ram, hardware.state]
                    .map(|file| sbx_host::process::descriptor_path(&launch.pass(file).number()));
                options.push(format!("-object memory-backend-file,id=ram,share=on,size={size},mem-path={ram}"));
                options.push("-device virtio-balloon-pci,free-page-reporting=on".into());
                Migration::DevicesOnly(state)
            }
            _ => {
                options.push(format!("-object memory-backend-ram,id=ram,size={size}"));
                options.push(add_to_set(&mut launch, hardware.ram, SAVE_SET));
                options.extend(hardware.saved_ram.map(|stream| add_to_set(&mut launch, stream, LOAD_SET)));
                Migration::Stream
            }
        };
        let arguments = options.iter().flat_map(|option| option.split(' ')).map(Into::into).chain(whole_words);
        let job = Job { program: self.program.clone(), arch: self.arch, arguments: arguments.collect() };
        let connect = move |socket| crate::VmControl::Qemu(Qmp::new(socket, migration));
        Ok((launch.spawn(job, &hardware.log)?, Box::new(connect)))
    }
}

/// QEMU opens a boot file several times, so it needs the real path.
fn pass_by_path(launch: &mut Launch, path: &Path) -> Result<String> {
    let path = path.canonicalize()?;
    launch.grant_path(&path, Access::Read);
    Ok(path.to_string_lossy().into())
}

/// The option that makes [`set_path`] lead to `file`. QEMU takes it only for the access mode that it was opened with.
fn add_to_set(launch: &mut Launch, file: File, set: usize) -> String {
    format!("-add-fd fd={},set={set}", launch.pass(file).number())
}

fn set_path(set: usize) -> String {
    format!("/dev/fdset/{set}")
}
