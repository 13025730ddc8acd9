//! Virtio devices on PCI. The driver is hostile: a bad request gets an error, and a broken queue stops the VM.

mod balloon;
mod block;
mod console;
mod fs;
mod pci;
mod pci_device;
mod queue;
mod registers;
mod rng;

pub use balloon::Balloon;
pub use block::Block;
pub use console::Console;
pub use fs::Fs;
pub use pci_device::{PciDevice, PciDeviceState};
pub use rng::Rng;

use super::Memory;
use anyhow::Result;
use queue::Ring;
use std::os::fd::RawFd;
use vmm_sys_util::eventfd::EventFd;

/// An MSI: the two halves of its address, and its data.
pub type MsiMessage = [u32; 3];

/// The source of an interrupt.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Line {
    pub slot: u32,
    pub queue: u32,
}

pub trait Router: Send + Sync {
    fn connect(&self, line: Line, event: &EventFd, message: MsiMessage) -> Result<()>;
    fn disconnect(&self, line: Line, event: &EventFd) -> Result<()>;
}

/// What never changes about a device.
pub struct Description {
    pub id: u32,
    /// Besides those of the transport.
    pub features: u64,
    /// The most that each queue can hold.
    pub queues: &'static [u16],
    pub config: Vec<u8>,
}

pub trait Device: Send {
    fn describe(&self) -> Description;

    /// Does what can be done without waiting, but no more than one turn of each ring.
    fn work(&mut self, rings: &mut [Ring], memory: &Memory) -> Result<()>;

    /// The driver has reset it.
    fn stop(&mut self) {}

    /// What brings it work, besides the guest.
    fn socket(&self) -> Option<RawFd> {
        None
    }
}

/// Serves a read of `data.len()` bytes at `offset`. One that is out of range is left as it is.
fn read_from(source: &[u8], offset: usize, data: &mut [u8]) {
    if let Some(bytes) = source.get(offset..offset + data.len()) {
        data.copy_from_slice(bytes);
    }
}
