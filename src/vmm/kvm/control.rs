//! Orders to the monitor, from both ends: each is one byte, and is answered with the same.

use super::bus::{Bus, Ending};
use super::state::Machine;
use super::vcpu::Processors;
use crate::VmCommand;
use anyhow::{Result, bail, ensure};
use std::fs::File;
use std::io::{BufReader, BufWriter, Read, Seek, Write};
use std::os::unix::net::UnixStream;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

pub struct Remote(pub(super) tokio::net::UnixStream);

impl Remote {
    pub async fn order(&mut self, order: VmCommand) -> Result<()> {
        self.0.write_u8(order as u8).await?;
        ensure!(self.0.read_u8().await.is_ok_and(|answer| answer == order as u8), "the monitor could not do it");
        Ok(())
    }
}

/// The monitor's side. A save that fails is answered with another byte; a load that fails ends the monitor.
pub fn obey(
    mut socket: UnixStream,
    mut file: File,
    machine: &Machine,
    processors: &Processors,
    bus: &Bus,
) -> Result<Ending> {
    let mut held = None;
    loop {
        let mut order = [0];
        socket.read_exact(&mut order)?;
        if order[0] == VmCommand::Go as u8 {
            held.take().map_or(Ok(()), |_processors| bus.resume())?;
            super::footprint::shed_start_up();
        } else {
            let processors = held.get_or_insert_with(|| processors.hold());
            file.rewind()?;
            if order[0] == VmCommand::Load as u8 {
                machine.load(serde_json::from_reader(BufReader::new(&file))?, processors, bus)?;
            } else if order[0] != VmCommand::Save as u8 {
                bail!("an unknown order");
            } else if let Err(error) = machine.save(processors, bus).and_then(|state| {
                let mut writer = BufWriter::new(&file);
                serde_json::to_writer(&mut writer, &state)?;
                Ok(writer.flush()?)
            }) {
                eprintln!("sbx monitor: cannot save: {error:#}");
                order = [u8::MAX];
            }
        }
        socket.write_all(&order)?;
    }
}
