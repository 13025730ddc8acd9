//! Where RAM and the PCI devices are in a guest's address space, on every architecture.

use super::Memory;
use anyhow::{Context, Result};
use std::fs::File;
use std::sync::Arc;
use vm_memory::{FileOffset, GuestAddress};

/// RAM leaves the last gigabyte below 4 GiB to devices.
pub const DEVICES: u64 = 3 << 30;
const HIGH_RAM: u64 = 4 << 30;
/// Each PCI slot's one BAR has this much, in order from [`DEVICES`].
pub const BAR_SIZE: u64 = 0x8000;
pub const SLOTS: u64 = 32;
/// A pin of the I/O APIC, or an SPI of the GIC.
pub const SERIAL_IRQ: u32 = 4;

pub fn bar(slot: usize) -> u64 {
    DEVICES + slot as u64 * BAR_SIZE
}

/// Of the byte at this offset in the file of its RAM.
pub fn address_of(offset: u64) -> GuestAddress {
    GuestAddress(if offset < DEVICES { offset } else { offset - DEVICES + HIGH_RAM })
}

pub fn map(file: File) -> Result<Memory> {
    let size = rustix::fs::fstat(&file)?.st_size as u64;
    let file = Arc::new(file);
    let low = size.min(DEVICES);
    let parts = [(0, low, 0), (HIGH_RAM, size - low, low)].into_iter().filter(|(_, length, _)| *length > 0);
    let ranges = parts.map(|(start, length, offset)| {
        (GuestAddress(start), length as usize, Some(FileOffset::from_arc(file.clone(), offset)))
    });
    Memory::from_ranges_with_files(ranges).context("cannot map the guest's memory")
}
