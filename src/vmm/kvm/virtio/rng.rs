//! Random bytes for the guest's kernel.

use super::{Description, Device, Memory, Ring};
use anyhow::Result;
use std::io::Write;

pub struct Rng;

impl Device for Rng {
    fn describe(&self) -> Description {
        Description { id: virtio_bindings::virtio_ids::VIRTIO_ID_RNG, features: 0, queues: &[8], config: Vec::new() }
    }

    fn work(&mut self, rings: &mut [Ring], memory: &Memory) -> Result<()> {
        rings[0].serve(memory, |chain| {
            // A device may give less than was asked for.
            let mut bytes = [0; 256];
            let count = rustix::rand::getrandom(&mut bytes[..], rustix::rand::GetRandomFlags::empty())?;
            Ok(Some(chain.writer::<()>(memory)?.write(&bytes[..count])? as u32))
        })
    }
}
