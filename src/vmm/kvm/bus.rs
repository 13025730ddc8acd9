//! Takes each port or memory access that leaves a processor to its device. What nothing answers reads as all ones.

use super::layout::*;
use super::virtio::{Function, Saved};
use anyhow::{Result, ensure};
use sbx_base::sync::lock;
use serde::{Deserialize, Serialize};
use std::io::Write;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard};
use vm_superio::serial::NoEvents;
use vm_superio::{Serial, Trigger};
use vmm_sys_util::eventfd::EventFd;

const SLEEP_ENABLE: u8 = 1 << 5;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    PowerOff,
    /// Which is what its kernel does after a panic.
    Reset,
}

struct Interrupt(EventFd);

impl Trigger for Interrupt {
    type E = std::io::Error;

    fn trigger(&self) -> std::io::Result<()> {
        self.0.write(1)
    }
}

pub struct Bus {
    serial: Mutex<Serial<Interrupt, NoEvents, Box<dyn Write + Send>>>,
    pci_address: AtomicU32,
    functions: Vec<Mutex<Function>>,
}

#[derive(Serialize, Deserialize)]
pub struct Devices {
    /// The serial port's registers: which interrupts are enabled, and the line and modem controls.
    serial: [u8; 3],
    pci_address: u32,
    functions: Vec<Saved>,
}

impl Bus {
    pub fn new(serial_interrupt: EventFd, console: Box<dyn Write + Send>, functions: Vec<Function>) -> Self {
        let (serial, functions) =
            (Serial::new(Interrupt(serial_interrupt), console).into(), functions.into_iter().map(Mutex::new).collect());
        Self { serial, pci_address: AtomicU32::new(0), functions }
    }

    /// No device touches memory again until [`Self::resume`].
    pub fn hold(&self) -> Result<Devices> {
        let serial = lock(&self.serial).state();
        Ok(Devices {
            serial: [serial.interrupt_enable, serial.line_control, serial.modem_control],
            pci_address: self.pci_address.load(Ordering::Relaxed),
            functions: self.functions.iter().map(|function| lock(function).hold()).collect::<Result<_>>()?,
        })
    }

    /// It is then as after [`Self::hold`].
    pub fn load(&self, saved: Devices) -> Result<()> {
        ensure!(saved.functions.len() == self.functions.len(), "it had other devices");
        [1, 3, 4]
            .into_iter()
            .zip(saved.serial)
            .for_each(|(register, value)| drop(lock(&self.serial).write(register, value)));
        self.pci_address.store(saved.pci_address, Ordering::Relaxed);
        self.functions.iter().zip(saved.functions).try_for_each(|(function, saved)| lock(function).load(saved))
    }

    pub fn resume(&self) -> Result<()> {
        self.functions.iter().try_for_each(|function| lock(function).resume())
    }

    pub fn slot(&self, slot: usize) -> Option<MutexGuard<'_, Function>> {
        self.functions.get(slot).map(lock)
    }

    /// The function, and the offset in its configuration space, that a data port leads to.
    fn selected(&self, port: u16) -> Option<(MutexGuard<'_, Function>, usize)> {
        let (address, lane) = (
            self.pci_address.load(Ordering::Relaxed) as usize,
            port.checked_sub(PCI_DATA_PORT).filter(|lane| *lane < 4)?,
        );
        // Enabled, bus 0, function 0, and no extended register.
        let function = self.slot((address >> 11) & 0x1f).filter(|_| address & 0xffff_0700 == 1 << 31)?;
        Some((function, (address & 0xfc) + usize::from(lane)))
    }

    fn mapped(&self, address: u64) -> Option<(MutexGuard<'_, Function>, usize)> {
        let offset = address.checked_sub(DEVICES)?;
        Some((self.slot((offset / BAR_SIZE) as usize)?, (offset % BAR_SIZE) as usize))
    }

    pub fn read_port(&self, port: u16, data: &mut [u8]) {
        data.fill(0xff);
        match (port, data.len()) {
            (_, 1) if port & !7 == SERIAL_PORT => data[0] = lock(&self.serial).read(port as u8 & 7),
            (PCI_ADDRESS_PORT, 4) => data.copy_from_slice(&self.pci_address.load(Ordering::Relaxed).to_le_bytes()),
            _ => self.selected(port).into_iter().for_each(|(function, offset)| function.read_config(offset, data)),
        }
    }

    pub fn write_port(&self, port: u16, data: &[u8]) -> Result<Option<Ending>> {
        match (port, data) {
            // A console that nobody reads is no reason to stop.
            (_, &[byte]) if port & !7 == SERIAL_PORT => drop(lock(&self.serial).write(port as u8 & 7, byte)),
            (SLEEP_CONTROL_PORT, &[value]) if value & SLEEP_ENABLE != 0 => return Ok(Some(Ending::PowerOff)),
            (RESET_PORT, _) => return Ok(Some(Ending::Reset)),
            (PCI_ADDRESS_PORT, &[a, b, c, d]) => {
                self.pci_address.store(u32::from_le_bytes([a, b, c, d]), Ordering::Relaxed)
            }
            _ => self.selected(port).map_or(Ok(()), |(mut function, offset)| function.write_config(offset, data))?,
        }
        Ok(None)
    }

    pub fn read_memory(&self, address: u64, data: &mut [u8]) {
        data.fill(0xff);
        self.mapped(address).into_iter().for_each(|(function, offset)| function.read_bar(offset, data));
    }

    pub fn write_memory(&self, address: u64, data: &[u8]) -> Result<()> {
        self.mapped(address).map_or(Ok(()), |(mut function, offset)| function.write_bar(offset, data))
    }
}
