//! Dispatches a vCPU's port I/O and MMIO exits to devices. An address with no device reads as all ones.

use super::layout::*;
use super::virtio::{PciDevice, PciDeviceState};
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
/// The offsets of those in [`BusState::serial`].
const SAVED_SERIAL_REGISTERS: [u8; 3] = [1, 3, 4];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StopReason {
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
    functions: Vec<Mutex<PciDevice>>,
}

#[derive(Serialize, Deserialize)]
pub struct BusState {
    /// The serial port's registers: which interrupts are enabled, and the line and modem controls.
    serial: [u8; 3],
    pci_address: u32,
    functions: Vec<PciDeviceState>,
}

impl Bus {
    pub fn new(serial_interrupt: EventFd, console: Box<dyn Write + Send>, functions: Vec<PciDevice>) -> Self {
        Self {
            serial: Mutex::new(Serial::new(Interrupt(serial_interrupt), console)),
            pci_address: AtomicU32::new(0),
            functions: functions.into_iter().map(Mutex::new).collect(),
        }
    }

    /// No device touches memory again until [`Self::resume`].
    pub fn pause(&self) -> BusState {
        let serial = lock(&self.serial).state();
        BusState {
            serial: [serial.interrupt_enable, serial.line_control, serial.modem_control],
            pci_address: self.pci_address.load(Ordering::Relaxed),
            functions: self.functions.iter().map(|function| lock(function).pause()).collect(),
        }
    }

    /// It is then as after [`Self::pause`].
    pub fn load(&self, saved: BusState) -> Result<()> {
        ensure!(saved.functions.len() == self.functions.len(), "it had other devices");
        for (register, value) in SAVED_SERIAL_REGISTERS.into_iter().zip(saved.serial) {
            // Only sending a byte can fail, and these registers send none.
            let _ = lock(&self.serial).write(register, value);
        }
        self.pci_address.store(saved.pci_address, Ordering::Relaxed);
        self.functions.iter().zip(saved.functions).try_for_each(|(function, saved)| lock(function).load(saved))
    }

    pub fn resume(&self) -> Result<()> {
        self.functions.iter().try_for_each(|function| lock(function).resume())
    }

    pub fn slot(&self, slot: usize) -> Option<MutexGuard<'_, PciDevice>> {
        self.functions.get(slot).map(lock)
    }

    /// The function, and the offset in its configuration space, that a data port leads to.
    fn selected(&self, port: u16) -> Option<(MutexGuard<'_, PciDevice>, usize)> {
        let address = self.pci_address.load(Ordering::Relaxed) as usize;
        let lane = port.checked_sub(PCI_DATA_PORT).filter(|lane| *lane < 4)?;
        // Enabled, bus 0, function 0, and no extended register.
        let function = self.slot((address >> 11) & 0x1f).filter(|_| address & 0xffff_0700 == 1 << 31)?;
        Some((function, (address & 0xfc) + usize::from(lane)))
    }

    fn mapped(&self, address: u64) -> Option<(MutexGuard<'_, PciDevice>, usize)> {
        let offset = address.checked_sub(DEVICES)?;
        Some((self.slot((offset / BAR_SIZE) as usize)?, (offset % BAR_SIZE) as usize))
    }

    pub fn read_port(&self, port: u16, data: &mut [u8]) {
        data.fill(0xff);
        match (port, data.len()) {
            (_, 1) if port & !7 == SERIAL_PORT => data[0] = lock(&self.serial).read(port as u8 & 7),
            (PCI_ADDRESS_PORT, 4) => data.copy_from_slice(&self.pci_address.load(Ordering::Relaxed).to_le_bytes()),
            _ => {
                if let Some((function, offset)) = self.selected(port) {
                    function.read_config(offset, data);
                }
            }
        }
    }

    pub fn write_port(&self, port: u16, data: &[u8]) -> Result<Option<StopReason>> {
        match (port, data) {
            // A console that nobody reads is no reason to stop.
            (_, &[byte]) if port & !7 == SERIAL_PORT => drop(lock(&self.serial).write(port as u8 & 7, byte)),
            (SLEEP_CONTROL_PORT, &[value]) if value & SLEEP_ENABLE != 0 => return Ok(Some(StopReason::PowerOff)),
            (RESET_PORT, _) => return Ok(Some(StopReason::Reset)),
            (PCI_ADDRESS_PORT, &[a, b, c, d]) => {
                self.pci_address.store(u32::from_le_bytes([a, b, c, d]), Ordering::Relaxed)
            }
            _ => {
                if let Some((mut function, offset)) = self.selected(port) {
                    function.write_config(offset, data)?;
                }
            }
        }
        Ok(None)
    }

    pub fn read_memory(&self, address: u64, data: &mut [u8]) {
        data.fill(0xff);
        if let Some((function, offset)) = self.mapped(address) {
            function.read_bar(offset, data);
        }
    }

    pub fn write_memory(&self, address: u64, data: &[u8]) -> Result<()> {
        self.mapped(address).map_or(Ok(()), |(mut function, offset)| function.write_bar(offset, data))
    }
}
