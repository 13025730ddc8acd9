//! Puts the initramfs into memory, as high as it can be below 4 GiB.

use super::Memory;
use anyhow::{Context, Result, ensure};
use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::ops::Range;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryRegion};

/// The largest page that a kernel may have.
const ALIGNMENT: u64 = 64 << 10;

/// Returns where it is.
pub fn load(memory: &Memory, mut initramfs: File, kernel_end: u64) -> Result<Range<u64>> {
    let size = initramfs.seek(SeekFrom::End(0))?;
    let low_ram_end = memory.iter().next().map_or(0, |region| region.len());
    let start = low_ram_end.saturating_sub(size) / ALIGNMENT * ALIGNMENT;
    ensure!(start >= kernel_end, "the kernel and the initramfs do not fit in memory");
    initramfs.rewind()?;
    memory
        .read_exact_volatile_from(GuestAddress(start), &mut initramfs, size as usize)
        .context("cannot load the initramfs")?;
    Ok(start..start + size)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kvm::layout;
    use sbx_base::size::Size;

    fn load_into(ram: Size, kernel_end: u64) -> Result<Range<u64>> {
        let memory = layout::map(sbx_host::memory::guest_ram(ram)?)?;
        let place = load(&memory, sbx_host::memory::file("initramfs", b"init")?, kernel_end)?;
        assert_eq!(&memory.read_obj::<[u8; 4]>(GuestAddress(place.start))?, b"init");
        Ok(place)
    }

    #[test]
    fn it_stays_below_the_devices_in_a_large_guest() {
        let start = layout::DEVICES - ALIGNMENT;
        assert_eq!(load_into(Size::mib(8192), 0).unwrap(), start..start + 4);
    }

    #[test]
    fn it_never_overlaps_the_kernel() {
        let highest = (2 << 20) - ALIGNMENT;
        assert!(load_into(Size::mib(2), highest).is_ok());
        assert!(load_into(Size::mib(2), highest + 1).is_err());
    }
}
