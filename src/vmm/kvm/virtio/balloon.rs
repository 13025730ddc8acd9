//! Takes back the memory that the guest reports as free. The balloon itself is never inflated.

use super::{Description, Device, Memory, Ring};
use crate::kvm::ram::Ram;
use anyhow::Result;
use std::sync::Arc;

const FREE_PAGE_REPORTING: u64 = 1 << 5;

pub struct Balloon(pub Arc<Ram>);

impl Device for Balloon {
    fn describe(&self) -> Description {
        let id = virtio_bindings::virtio_ids::VIRTIO_ID_BALLOON;
        // Inflate, deflate and report. The configuration asks for no pages.
        Description { id, features: FREE_PAGE_REPORTING, queues: &[8, 8, 32], config: vec![0; 16] }
    }

    fn work(&mut self, rings: &mut [Ring], memory: &Memory) -> Result<()> {
        rings[..2].iter_mut().try_for_each(|ring| ring.serve(memory, |_| Ok(Some(0))))?;
        rings[2].serve(memory, |mut chain| {
            chain.try_for_each(|range| self.0.release(range.addr(), range.len().into())).map(|()| Some(0))
        })
    }
}
