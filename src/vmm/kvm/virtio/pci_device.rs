//! One device in its PCI slot: its registers, its rings and its interrupts.

use super::pci::{self, Pci};
use super::registers::Registers;
use super::{Description, Device, Line, Memory, MsiMessage, Ring, Router, read_from};
use crate::kvm::layout;
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use vmm_sys_util::eventfd::EventFd;

const TRANSPORT_FEATURES: u64 =
    1 << VIRTIO_F_VERSION_1 | 1 << VIRTIO_RING_F_EVENT_IDX | 1 << VIRTIO_RING_F_INDIRECT_DESC;

/// The rest follows from these, and from the rings in the guest's memory.
#[derive(Serialize, Deserialize)]
pub struct PciDeviceState {
    pci: Pci,
    registers: Registers,
}

pub struct PciDevice {
    slot: usize,
    device: Box<dyn Device>,
    config: Vec<u8>,
    pci: Pci,
    registers: Registers,
    rings: Vec<Ring>,
    /// Whether the device has accepted the rings.
    is_started: bool,
    is_paused: bool,
    /// The interrupt that each ring's `done` event is connected to.
    connected: Vec<Option<MsiMessage>>,
    memory: Memory,
    router: Arc<dyn Router>,
}

impl PciDevice {
    pub fn new(slot: usize, device: Box<dyn Device>, memory: Memory, router: Arc<dyn Router>) -> Result<Self> {
        let Description { id, features, queues, config } = device.describe();
        Ok(Self {
            pci: Pci::new(id as u16, layout::bar(slot) as u32, queues.len(), config.len()),
            registers: Registers::new(features | TRANSPORT_FEATURES, queues),
            rings: queues.iter().map(|&max_size| Ring::new(max_size)).collect::<Result<_>>()?,
            is_started: false,
            is_paused: false,
            connected: vec![None; queues.len()],
            slot,
            device,
            config,
            memory,
            router,
        })
    }

    pub fn device(&self) -> &dyn Device {
        &*self.device
    }

    /// Where the guest writes to announce requests, and the event for each.
    pub fn doorbells(&self) -> impl Iterator<Item = (u64, &EventFd)> {
        let first = layout::bar(self.slot) + (pci::DOORBELLS * pci::PAGE) as u64;
        (first..).step_by(pci::DOORBELL_SIZE).zip(self.rings.iter().map(|ring| &ring.kick))
    }

    pub fn work(&mut self) -> Result<()> {
        if self.is_started && !self.is_paused { self.device.work(&mut self.rings, &self.memory) } else { Ok(()) }
    }

    pub fn pause(&mut self) -> PciDeviceState {
        self.is_paused = true;
        PciDeviceState { pci: self.pci.clone(), registers: self.registers.clone() }
    }

    pub fn load(&mut self, saved: PciDeviceState) -> Result<()> {
        self.pci = saved.pci;
        self.is_paused = true;
        self.registers.restore(saved.registers)?;
        self.is_started = self.registers.is_live();
        if self.is_started {
            self.open_rings()?;
        }
        self.follow_driver()
    }

    /// A notification or an interrupt may have been on its way, and one too many does no harm.
    pub fn resume(&mut self) -> Result<()> {
        if std::mem::take(&mut self.is_paused) && self.is_started {
            self.rings.iter_mut().try_for_each(|ring| ring.catch_up(&self.memory))?;
            self.rings.iter().try_for_each(|ring| ring.kick.write(1).and(ring.done.write(1)))?;
        }
        Ok(())
    }

    pub fn read_config(&self, offset: usize, data: &mut [u8]) {
        self.pci.read(offset, data);
    }

    pub fn write_config(&mut self, offset: usize, data: &[u8]) -> Result<()> {
        self.pci.write(offset, data);
        self.follow_driver()
    }

    pub fn read_bar(&self, offset: usize, data: &mut [u8]) {
        data.fill(0);
        match offset / pci::PAGE {
            pci::COMMON => read_from(&self.registers.bytes(), offset % pci::PAGE, data),
            pci::DEVICE => read_from(&self.config, offset % pci::PAGE, data),
            pci::VECTORS => read_from(&self.pci.vectors, offset % pci::PAGE, data),
            _ => {}
        }
    }

    pub fn write_bar(&mut self, offset: usize, data: &[u8]) -> Result<()> {
        let page = offset / pci::PAGE;
        let offset = offset % pci::PAGE;
        match (page, self.pci.vectors.get_mut(offset..offset + data.len())) {
            (pci::COMMON, _) => self.registers.write(offset, data),
            (pci::VECTORS, Some(target)) => target.copy_from_slice(data),
            _ => {}
        }
        self.follow_driver()
    }

    /// Brings the device and its interrupts into line with the registers.
    fn follow_driver(&mut self) -> Result<()> {
        match (self.is_started, self.registers.is_live()) {
            (false, true) => {
                self.start().with_context(|| format!("the guest set up the device in slot {} wrongly", self.slot))?
            }
            (true, false) => {
                self.is_started = false;
                self.device.stop();
            }
            _ => {}
        }
        for (index, (ring, setup)) in self.rings.iter().zip(&self.registers.queues).enumerate() {
            let wanted = self.pci.message(setup.vector).filter(|_| self.is_started);
            let line = Line { slot: self.slot as u32, queue: index as u32 };
            let before = std::mem::replace(&mut self.connected[index], wanted);
            if before != wanted {
                if before.is_some() {
                    self.router.disconnect(line, &ring.done)?;
                }
                if let Some(message) = wanted {
                    self.router.connect(line, &ring.done, message)?;
                }
            }
        }
        Ok(())
    }

    fn open_rings(&mut self) -> Result<()> {
        let event_index = self.registers.accepted & 1 << VIRTIO_RING_F_EVENT_IDX != 0;
        self.rings
            .iter_mut()
            .zip(&self.registers.queues)
            .try_for_each(|(ring, setup)| ring.open(setup, event_index, &self.memory))
    }

    fn start(&mut self) -> Result<()> {
        self.open_rings()?;
        self.is_started = true;
        // A driver may have queued requests already.
        Ok(self.rings.iter().try_for_each(|ring| ring.kick.write(1))?)
    }
}
