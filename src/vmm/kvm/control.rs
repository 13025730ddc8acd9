//! Both ends of the VMM's control socket. A command is one byte, and the response is the same byte if it succeeded.

use super::arch::state::Machine;
use super::bus::{Bus, StopReason};
use super::ram::Ram;
use super::vcpu::Vcpus;
use crate::VmCommand;
use anyhow::{Context, Result, bail, ensure};
use kvm_ioctls::VcpuFd;
use std::fs::File;
use std::io::{BufReader, BufWriter, Read, Seek, Write};
use std::os::unix::net::UnixStream;
use std::sync::MutexGuard;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const FAILED: u8 = u8::MAX;

/// The supervisor's end.
pub struct Control(tokio::net::UnixStream);

impl Control {
    pub(super) fn new(socket: tokio::net::UnixStream) -> Self {
        Self(socket)
    }

    pub(crate) async fn execute(&mut self, command: VmCommand) -> Result<()> {
        self.0.write_u8(command as u8).await?;
        let response = self.0.read_u8().await.context("the VMM has ended")?;
        ensure!(response == command as u8, "the VMM failed at the command {command:?}");
        Ok(())
    }
}

/// The VMM's end. After a save that fails the guest can go on, but a load that fails ends the VMM.
pub fn serve(
    mut socket: UnixStream,
    mut file: File,
    machine: &Machine,
    vcpus: &Vcpus,
    bus: &Bus,
    ram: &Ram,
) -> Result<StopReason> {
    let mut paused = None;
    loop {
        let command = read_command(&mut socket)?;
        let mut response = command as u8;
        match command {
            VmCommand::Resume => {
                // The vCPUs run only once the devices do.
                if let Some(_vcpus) = paused.take() {
                    bus.resume()?;
                }
                sbx_host::footprint::release_start_up_pages();
            }
            VmCommand::Load => {
                let vcpus = paused.get_or_insert_with(|| vcpus.pause());
                file.rewind()?;
                machine.load(serde_json::from_reader(BufReader::new(&file))?, vcpus, bus)?;
            }
            VmCommand::Save => {
                let vcpus = paused.get_or_insert_with(|| vcpus.pause());
                file.rewind()?;
                // In this order, since on arm64 KVM saves some of its state into the guest's RAM.
                if let Err(error) = save(&file, machine, vcpus, bus).and_then(|()| ram.unshare()) {
                    tracing::warn!("the VMM cannot save the guest: {error:#}");
                    response = FAILED;
                }
            }
        }
        socket.write_all(&[response])?;
    }
}

fn read_command(socket: &mut UnixStream) -> Result<VmCommand> {
    let mut byte = [0];
    socket.read_exact(&mut byte).context("cannot read the control socket")?;
    match [VmCommand::Save, VmCommand::Load, VmCommand::Resume].into_iter().find(|command| *command as u8 == byte[0]) {
        Some(command) => Ok(command),
        None => bail!("an unknown command on the control socket"),
    }
}

fn save(file: &File, machine: &Machine, vcpus: &[MutexGuard<'_, VcpuFd>], bus: &Bus) -> Result<()> {
    let state = machine.save(vcpus, bus)?;
    let mut writer = BufWriter::new(file);
    serde_json::to_writer(&mut writer, &state)?;
    Ok(writer.flush()?)
}
