//! Puts the kernel, its initramfs and what it needs to know into memory, as the PVH boot protocol has it.

use super::acpi;
use super::layout::*;
use crate::kvm::{Memory, initramfs};
use anyhow::{Context, Result, bail, ensure};
use linux_loader::loader::elf::start_info::{hvm_memmap_table_entry, hvm_modlist_entry, hvm_start_info};
use linux_loader::loader::{Elf, KernelLoader, PvhBootCapability};
use std::fs::File;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryRegion};

const MAGIC: u32 = 0x336e_c578;
const USABLE: u32 = 1;
const RESERVED: u32 = 2;
const MAX_COMMAND_LINE: usize = 2048;

/// Returns where the first vCPU starts.
pub fn load(memory: &Memory, mut kernel: File, initramfs: File, command_line: &str, cpus: u8) -> Result<u64> {
    let loaded =
        Elf::load(memory, None, &mut kernel, Some(GuestAddress(MEGABYTE))).context("cannot load the kernel")?;
    let PvhBootCapability::PvhEntryPresent(entry) = loaded.pvh_boot_cap else { bail!("the kernel has no PVH entry") };

    let mut map = vec![(0, FIRMWARE, USABLE), (FIRMWARE, MEGABYTE, RESERVED)];
    map.extend(memory.iter().map(|region| (region.start_addr().0.max(MEGABYTE), region.last_addr().0 + 1, USABLE)));
    for (index, &(start, end, type_)) in map.iter().enumerate() {
        let entry = hvm_memmap_table_entry { addr: start, size: end - start, type_, reserved: 0 };
        memory.write_obj(entry, GuestAddress(MEMORY_MAP + (index * size_of_val(&entry)) as u64))?;
    }

    let place = initramfs::load(memory, initramfs, loaded.kernel_end)?;
    let module = hvm_modlist_entry { paddr: place.start, size: place.end - place.start, ..Default::default() };
    memory.write_obj(module, GuestAddress(MODULE_LIST))?;

    ensure!(command_line.len() < MAX_COMMAND_LINE, "the kernel's command line is too long");
    memory.write_slice(command_line.as_bytes(), GuestAddress(COMMAND_LINE))?;
    let (tables, rsdp_paddr) = acpi::tables(cpus);
    memory.write_slice(&tables, GuestAddress(ACPI_TABLES))?;
    let info = hvm_start_info {
        magic: MAGIC,
        version: 1,
        nr_modules: 1,
        modlist_paddr: MODULE_LIST,
        cmdline_paddr: COMMAND_LINE,
        rsdp_paddr,
        memmap_paddr: MEMORY_MAP,
        memmap_entries: map.len() as u32,
        ..Default::default()
    };
    memory.write_obj(info, GuestAddress(START_INFO))?;
    Ok(entry.0)
}
