//! The guest's RAM: a file in memory, over which the used parts of a snapshot are mapped copy-on-write.
//!
//! So a start copies nothing, and guests from one snapshot share each page until they write to it.
#![allow(unsafe_code)]

use super::{Memory, layout};
use anyhow::{Context, Result, ensure};
use rustix::fs::{FallocateFlags, SeekFrom, fallocate, fstat, seek};
use rustix::mm::{MapFlags, ProtFlags, mmap};
use sbx_base::sync::lock;
use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Mutex;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryRegion};

/// The unit in which a snapshot is mapped. The guest reports free memory in blocks of this size too.
const BLOCK: u64 = 2 << 20;

pub struct Ram {
    pub memory: Memory,
    file: File,
    size: u64,
    /// Where in the file the blocks begin that are mapped from the snapshot.
    mapped: Mutex<BTreeSet<u64>>,
}

impl Ram {
    pub fn new(file: File, snapshot: Option<File>) -> Result<Self> {
        let size = fstat(&file)?.st_size as u64;
        let ram = Self { memory: layout::map(file.try_clone()?)?, file, size, mapped: Mutex::default() };
        let Some(snapshot) = snapshot else { return Ok(ram) };
        ensure!(fstat(&snapshot)?.st_size as u64 == size, "the saved memory has another size");
        let mut next = 0;
        loop {
            let start = match seek(&snapshot, SeekFrom::Data(next)) {
                Err(rustix::io::Errno::NXIO) => return Ok(ram),
                other => other? / BLOCK * BLOCK,
            };
            ram.map_block(start, &snapshot, MapFlags::PRIVATE).context("cannot map the saved memory")?;
            lock(&ram.mapped).insert(start);
            next = start + BLOCK;
        }
    }

    fn map_block(&self, start: u64, file: &File, sharing: MapFlags) -> Result<()> {
        let address = self.memory.get_host_address(layout::address_of(start))?;
        let length = BLOCK.min(self.size - start) as usize;
        let flags = sharing | MapFlags::FIXED | MapFlags::NORESERVE;
        // SAFETY: the block lies within one region of the guest's memory, which stays mapped, and to which no
        // reference exists.
        unsafe { mmap(address.cast(), length, ProtFlags::READ | ProtFlags::WRITE, flags, file, start) }?;
        Ok(())
    }

    /// Gives memory that the guest has no use for back to the host.
    pub fn release(&self, address: GuestAddress, length: u64) -> Result<()> {
        let found = self.memory.to_region_addr(address).filter(|(region, start)| length <= region.len() - start.0);
        let start = found.and_then(|(region, start)| Some(region.file_offset()?.start() + start.0));
        let start = start.context("a free page lies outside RAM")?;
        let mut mapped = lock(&self.mapped);
        for block in mapped.extract_if(start..start + length, |block| block + BLOCK <= start + length) {
            self.map_block(block, &self.file, MapFlags::SHARED)?;
        }
        Ok(fallocate(&self.file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, start, length)?)
    }

    /// Leaves all of the guest's memory in the file, from which a snapshot is made. Only while the guest is paused.
    pub fn unshare(&self) -> Result<()> {
        let mut mapped = lock(&self.mapped);
        let mut bytes = vec![0; BLOCK as usize];
        while let Some(&start) = mapped.first() {
            let bytes = &mut bytes[..BLOCK.min(self.size - start) as usize];
            self.memory.read_slice(bytes, layout::address_of(start))?;
            self.file.write_all_at(bytes, start)?;
            self.map_block(start, &self.file, MapFlags::SHARED)?;
            mapped.remove(&start);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use sbx_base::size::Size;

    const SAVED_AT: u64 = 2 * BLOCK + 5;

    /// Of four blocks, only the third has anything in it.
    fn restored() -> (Ram, File) {
        let snapshot = sbx_host::memory::file("snapshot", &[]).unwrap();
        snapshot.set_len(4 * BLOCK).and_then(|()| snapshot.write_all_at(b"saved", SAVED_AT)).unwrap();
        let file = sbx_host::memory::guest_ram(Size(4 * BLOCK)).unwrap();
        (Ram::new(file, Some(snapshot.try_clone().unwrap())).unwrap(), snapshot)
    }

    fn in_file(file: &File, offset: u64) -> [u8; 5] {
        let mut bytes = [0; 5];
        file.read_exact_at(&mut bytes, offset).unwrap();
        bytes
    }

    fn in_guest(ram: &Ram) -> [u8; 5] {
        ram.memory.read_obj(GuestAddress(SAVED_AT)).unwrap()
    }

    #[test]
    fn a_restore_copies_nothing_and_a_write_never_reaches_the_snapshot() {
        let (ram, snapshot) = restored();
        assert_eq!((&in_guest(&ram), fstat(&ram.file).unwrap().st_blocks), (b"saved", 0));
        ram.memory.write_slice(b"later", GuestAddress(SAVED_AT)).unwrap();
        assert_eq!([&in_guest(&ram), &in_file(&snapshot, SAVED_AT)], [b"later", b"saved"]);
    }

    #[test]
    fn a_restored_guest_is_saved_whole_and_goes_on() {
        let (ram, _) = restored();
        ram.memory.write_slice(b"other", GuestAddress(0)).unwrap();
        ram.unshare().unwrap();
        assert_eq!([&in_file(&ram.file, 0), &in_file(&ram.file, SAVED_AT)], [b"other", b"saved"]);
        ram.memory.write_slice(b"later", GuestAddress(SAVED_AT)).unwrap();
        assert_eq!(&in_file(&ram.file, SAVED_AT), b"later");
    }

    #[test]
    fn only_a_whole_block_of_the_snapshot_is_released() {
        let (ram, _) = restored();
        ram.release(GuestAddress(2 * BLOCK + 4096), BLOCK).unwrap();
        assert_eq!(&in_guest(&ram), b"saved");
        ram.release(GuestAddress(2 * BLOCK), BLOCK).unwrap();
        assert_eq!(in_guest(&ram), [0; 5]);
    }
}
