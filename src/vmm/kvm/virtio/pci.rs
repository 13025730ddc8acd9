//! A function's PCI configuration space, and its MSI-X table.

use super::{MsiMessage, read_from, registers};
use crate::kvm::layout::BAR_SIZE;

/// The pages of the BAR.
pub const PAGE: usize = 0x1000;
pub const COMMON: usize = 0;
const INTERRUPT_STATUS: usize = 1;
pub const DEVICE: usize = 2;
pub const DOORBELLS: usize = 3;
pub const VECTORS: usize = 4;
const PENDING: usize = 5;
pub const DOORBELL_SIZE: usize = 4;

const VENDOR: u16 = 0x1af4;
const FIRST_DEVICE: u16 = 0x1040;
const MSIX: usize = 0x40;
const MSIX_ENABLED: u8 = 0x80;
const MSIX_MASKED: u8 = 0x40;
const VECTOR_SIZE: usize = 16;

#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct Pci {
    space: Vec<u8>,
    pub vectors: Vec<u8>,
}

/// The bits that a driver may change. The BAR's are there to be sized: the function stays where it is.
fn writable(offset: usize) -> u8 {
    match offset {
        0x04 => 0x06,
        0x05 => 0x04,
        0x10..0x14 => (!(BAR_SIZE as u32 - 1)).to_le_bytes()[offset - 0x10],
        _ if offset == MSIX + 3 => MSIX_ENABLED | MSIX_MASKED,
        _ => 0,
    }
}

impl Pci {
    pub fn new(id: u16, address: u32, queues: usize, config_size: usize) -> Self {
        let mut space = [0; 256];
        let mut put = |offset: usize, words: &[u32]| {
            let bytes = Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes()));
            space[offset..][..bytes.len()].copy_from_slice(&bytes);
        };
        let identity = u32::from(FIRST_DEVICE + id) << 16 | u32::from(VENDOR);
        let place = |page: usize| (page * PAGE) as u32;
        // It has capabilities and decodes its BAR; its class is "other", and its revision 1.
        put(0x00, &[identity, 0x0010_0002, 0xff00_0001, 0, address]);
        put(0x2c, &[identity, 0, MSIX as u32]);
        put(MSIX, &[(queues as u32) << 16 | 0x50 << 8 | 0x11, place(VECTORS), place(PENDING)]);
        // Virtio's own capabilities, by type. A device with no configuration must not list that one.
        let mut parts =
            vec![(1, COMMON, registers::SIZE), (2, DOORBELLS, queues * DOORBELL_SIZE), (3, INTERRUPT_STATUS, 1)];
        if config_size > 0 {
            parts.push((4, DEVICE, config_size));
        }
        for (index, &(kind, page, length)) in parts.iter().enumerate() {
            let offset = 0x50 + 20 * index;
            let next = if index + 1 < parts.len() { offset as u32 + 20 } else { 0 };
            put(
                offset,
                &[kind << 24 | 20 << 16 | next << 8 | 0x09, 0, place(page), length as u32, DOORBELL_SIZE as u32],
            );
        }
        let masked = [0u32, 0, 0, 1].map(u32::to_le_bytes).concat();
        Self { space: space.into(), vectors: masked.repeat(queues + 1) }
    }

    pub fn read(&self, offset: usize, data: &mut [u8]) {
        read_from(&self.space, offset, data);
    }

    pub fn write(&mut self, offset: usize, data: &[u8]) {
        for ((offset, byte), new) in self.space.iter_mut().enumerate().skip(offset).zip(data) {
            *byte = *byte & !writable(offset) | new & writable(offset);
        }
    }

    /// What `vector` sends, unless it is switched off or masked.
    pub fn message(&self, vector: u16) -> Option<MsiMessage> {
        let entry = self.vectors.as_chunks::<VECTOR_SIZE>().0.get(usize::from(vector))?.as_chunks::<4>().0;
        let [low, high, data, control] = std::array::from_fn(|index| u32::from_le_bytes(entry[index]));
        let is_enabled = self.space.get(MSIX + 3)? & (MSIX_ENABLED | MSIX_MASKED) == MSIX_ENABLED;
        let is_masked = control & 1 != 0;
        (is_enabled && !is_masked).then_some([low, high, data])
    }
}
