//! Where everything is in a guest's address spaces.

use super::Memory;
use anyhow::{Context, Result};
use std::fs::File;
use std::sync::Arc;
use vm_memory::{FileOffset, GuestAddress};

pub const START_INFO: u64 = 0x6000;
pub const MODULE_LIST: u64 = 0x6100;
pub const MEMORY_MAP: u64 = 0x6200;
pub const COMMAND_LINE: u64 = 0x7000;
/// From here to the first megabyte, a PC has its firmware. Ours is only tables.
pub const FIRMWARE: u64 = 0x9_fc00;
pub const ACPI_TABLES: u64 = 0xe_0000;
pub const MEGABYTE: u64 = 1 << 20;

/// RAM leaves the last gigabyte below 4 GiB to devices.
pub const DEVICES: u64 = 3 << 30;
const HIGH_RAM: u64 = 4 << 30;
/// Each PCI slot's one BAR has this much, in order from [`DEVICES`].
pub const BAR_SIZE: u64 = 0x8000;
pub const SLOTS: u64 = 32;
pub const IO_APIC: u32 = 0xfec0_0000;
pub const LOCAL_APIC: u32 = 0xfee0_0000;
/// Intel CPUs need one page and three pages to run a guest that has paging off, or is in real mode.
pub const IDENTITY_MAP: u64 = 0xfffb_c000;
pub const TASK_STATE: usize = 0xfffb_d000;

pub const SERIAL_PORT: u16 = 0x3f8;
pub const SERIAL_IRQ: u32 = 4;
pub const SLEEP_CONTROL_PORT: u16 = 0x600;
pub const SLEEP_STATUS_PORT: u16 = 0x601;
pub const RESET_PORT: u16 = 0x602;
pub const PCI_ADDRESS_PORT: u16 = 0xcf8;
pub const PCI_DATA_PORT: u16 = 0xcfc;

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
