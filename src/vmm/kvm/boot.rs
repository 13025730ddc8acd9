//! Puts the kernel, its initramfs and what it needs to know into memory, as the PVH boot protocol has it.

use super::layout::*;
use super::{Memory, acpi};
use anyhow::{Context, Result, bail, ensure};
use linux_loader::loader::elf::start_info::{hvm_memmap_table_entry, hvm_modlist_entry, hvm_start_info};
use linux_loader::loader::{Elf, KernelLoader, PvhBootCapability};
use std::fs::File;
use std::io::Seek;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryRegion};

const MAGIC: u32 = 0x336e_c578;
const USABLE: u32 = 1;
const RESERVED: u32 = 2;
const MAX_COMMAND_LINE: usize = 2048;

/// Returns where the first vCPU starts.
pub fn load(memory: &Memory, mut kernel: File, mut initramfs: File, command_line: &str, cpus: u8) -> Result<u64> {
    let loaded =
        Elf::load(memory, None, &mut kernel, Some(GuestAddress(MEGABYTE))).context("cannot load the kernel")?;
    let PvhBootCapability::PvhEntryPresent(entry) = loaded.pvh_boot_cap else { bail!("the kernel has no PVH entry") };

    let mut map = vec![(0, FIRMWARE, USABLE), (FIRMWARE, MEGABYTE, RESERVED)];
    map.extend(memory.iter().map(|region| (region.start_addr().0.max(MEGABYTE), region.last_addr().0 + 1, USABLE)));
    for (index, &(start, end, type_)) in map.iter().enumerate() {
        let entry = hvm_memmap_table_entry { addr: start, size: end - start, type_, reserved: 0 };
        memory.write_obj(entry, GuestAddress(MEMORY_MAP + (index * size_of_val(&entry)) as u64))?;
    }

    let size = initramfs.seek(std::io::SeekFrom::End(0))?;
    let (_, low_ram_end, _) = map[2];
    let start = low_ram_end.saturating_sub(size) & !0xfff;
    ensure!(start >= loaded.kernel_end, "the kernel and the initramfs do not fit in memory");
    initramfs.rewind()?;
    memory
        .read_exact_volatile_from(GuestAddress(start), &mut initramfs, size as usize)
        .context("cannot load the initramfs")?;
    memory.write_obj(hvm_modlist_entry { paddr: start, size, ..Default::default() }, GuestAddress(MODULE_LIST))?;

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
