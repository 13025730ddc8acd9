//! Takes back the memory that the guest reports as free. The balloon itself is never inflated.

use super::{Description, Device, Memory, Ring};
use anyhow::{Context, Result};
use rustix::fs::FallocateFlags;
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryRegion};

const FREE_PAGE_REPORTING: u64 = 1 << 5;

pub struct Balloon;

fn release(memory: &Memory, address: GuestAddress, length: u64) -> Result<()> {
    let found = memory.to_region_addr(address).filter(|(region, start)| length <= region.len() - start.0);
    let (file, start) = found
        .and_then(|(region, start)| Some((region.file_offset()?, start.0)))
        .context("a free page lies outside RAM")?;
    Ok(rustix::fs::fallocate(
        file.file(),
        FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
        file.start() + start,
        length,
    )?)
}

impl Device for Balloon {
    fn describe(&self) -> Description {
        let id = virtio_bindings::virtio_ids::VIRTIO_ID_BALLOON;
        // Inflate, deflate and report. The configuration asks for no pages.
        Description { id, features: FREE_PAGE_REPORTING, queues: &[8, 8, 32], config: vec![0; 16] }
    }

    fn work(&mut self, rings: &mut [Ring], memory: &Memory) -> Result<()> {
        rings[..2].iter_mut().try_for_each(|ring| ring.serve(memory, |_| Ok(Some(0))))?;
        rings[2].serve(memory, |mut chain| {
            chain.try_for_each(|range| release(memory, range.addr(), range.len().into())).map(|()| Some(0))
        })
    }
}
