//! Dispatches a vCPU's port I/O and MMIO exits to devices. An address with no device reads as all ones.

use super::arch::chipset::Chipset;
use super::layout::{BAR_SIZE, DEVICES, SLOTS};
use super::virtio::{PciDevice, PciDeviceState};
use anyhow::{Result, ensure};
use sbx_base::sync::lock;
use serde::{Deserialize, Serialize};
use std::io::Write;
use std::ops::ControlFlow;
use std::sync::{Mutex, MutexGuard};
use vm_superio::serial::NoEvents;
use vm_superio::{Serial, Trigger};
use vmm_sys_util::eventfd::EventFd;

/// The offsets of those in [`BusState::serial`].
const SAVED_SERIAL_REGISTERS: [u8; 3] = [1, 3, 4];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StopReason {
    PowerOff,
    /// Which is what its kernel does after a panic.
    Reset,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Address {
    Port(u16),
    Memory(u64),
}

/// Where the chipset sends an access.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    /// A register of the serial port.
    Serial(u8),
    /// A place in a PCI function's configuration space.
    Config { slot: usize, offset: usize },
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
    chipset: Mutex<Chipset>,
    functions: Vec<Mutex<PciDevice>>,
}

#[derive(Serialize, Deserialize)]
pub struct BusState {
    /// The serial port's registers: which interrupts are enabled, and the line and modem controls.
    serial: [u8; 3],
    #[serde(flatten)]
    chipset: Chipset,
    functions: Vec<PciDeviceState>,
}

impl Bus {
    pub fn new(serial_interrupt: EventFd, console: Box<dyn Write + Send>, functions: Vec<PciDevice>) -> Self {
        Self {
            serial: Mutex::new(Serial::new(Interrupt(serial_interrupt), console)),
            chipset: Mutex::default(),
            functions: functions.into_iter().map(Mutex::new).collect(),
        }
    }

    /// No device touches memory again until [`Self::resume`].
    pub fn pause(&self) -> BusState {
        let serial = lock(&self.serial).state();
        BusState {
            serial: [serial.interrupt_enable, serial.line_control, serial.modem_control],
            chipset: *lock(&self.chipset),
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
        *lock(&self.chipset) = saved.chipset;
        self.functions.iter().zip(saved.functions).try_for_each(|(function, saved)| lock(function).load(saved))
    }

    pub fn resume(&self) -> Result<()> {
        self.functions.iter().try_for_each(|function| lock(function).resume())
    }

    pub fn slot(&self, slot: usize) -> Option<MutexGuard<'_, PciDevice>> {
        self.functions.get(slot).map(lock)
    }

    /// The function whose BAR has `address`, and the offset in that.
    fn mapped(&self, address: Address) -> Option<(MutexGuard<'_, PciDevice>, usize)> {
        let Address::Memory(address) = address else { return None };
        let offset = address.checked_sub(DEVICES).filter(|offset| *offset < SLOTS * BAR_SIZE)?;
        Some((self.slot((offset / BAR_SIZE) as usize)?, (offset % BAR_SIZE) as usize))
    }

    pub fn read(&self, address: Address, data: &mut [u8]) {
        data.fill(0xff);
        if let Some((function, offset)) = self.mapped(address) {
            return function.read_bar(offset, data);
        }
        let target = lock(&self.chipset).read(address, data);
        match (target, data) {
            (Some(Target::Serial(register)), [byte]) => *byte = lock(&self.serial).read(register),
            (Some(Target::Config { slot, offset }), data) => {
                if let Some(function) = self.slot(slot) {
                    function.read_config(offset, data);
                }
            }
            _ => {}
        }
    }

    pub fn write(&self, address: Address, data: &[u8]) -> Result<Option<StopReason>> {
        if let Some((mut function, offset)) = self.mapped(address) {
            return function.write_bar(offset, data).map(|()| None);
        }
        let target = lock(&self.chipset).write(address, data);
        match (target, data) {
            (ControlFlow::Break(reason), _) => return Ok(Some(reason)),
            // A console that nobody reads is no reason to stop.
            (ControlFlow::Continue(Some(Target::Serial(register))), &[byte]) => {
                drop(lock(&self.serial).write(register, byte))
            }
            (ControlFlow::Continue(Some(Target::Config { slot, offset })), _) => {
                if let Some(mut function) = self.slot(slot) {
                    function.write_config(offset, data)?;
                }
            }
            _ => {}
        }
        Ok(None)
    }
}
