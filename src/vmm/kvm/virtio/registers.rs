//! The "common configuration" of virtio on PCI: all that a driver has told its device.

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::{VIRTIO_CONFIG_S_DRIVER_OK, VIRTIO_CONFIG_S_FEATURES_OK, VIRTIO_F_VERSION_1};

pub const SIZE: usize = 56;
// The offsets in `struct virtio_pci_common_cfg`.
const DEVICE_FEATURE_SELECT: usize = 0;
const DRIVER_FEATURE_SELECT: usize = 8;
const DRIVER_FEATURE: usize = 12;
const CONFIG_MSIX_VECTOR: usize = 16;
const DEVICE_STATUS: usize = 20;
const QUEUE_SELECT: usize = 22;
const QUEUE_SIZE: usize = 24;
const QUEUE_MSIX_VECTOR: usize = 26;
const QUEUE_ENABLE: usize = 28;
const QUEUE_ADDRESSES: usize = 32;

const NO_VECTOR: u16 = 0xffff;
const FEATURES_OK: u8 = VIRTIO_CONFIG_S_FEATURES_OK as u8;
const LIVE: u8 = FEATURES_OK | VIRTIO_CONFIG_S_DRIVER_OK as u8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct QueueSetup {
    pub size: u16,
    pub vector: u16,
    pub is_enabled: bool,
    /// Of the descriptors, the available ring and the used ring.
    pub addresses: [u64; 3],
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Registers {
    offered: u64,
    pub accepted: u64,
    /// Which half of `offered`, and of `accepted`.
    halves: [u32; 2],
    status: u8,
    config_vector: u16,
    selected: u16,
    #[serde(skip)]
    largest: &'static [u16],
    pub queues: Vec<QueueSetup>,
}

fn half(value: u64, which: u32) -> u32 {
    value.checked_shr(which.saturating_mul(32)).unwrap_or(0) as u32
}

fn set_half(target: &mut u64, which: u32, value: u32) {
    if which < 2 {
        *target = *target & !(0xffff_ffff << (32 * which)) | u64::from(value) << (32 * which);
    }
}

impl Registers {
    pub fn new(offered: u64, largest: &'static [u16]) -> Self {
        let queues =
            largest.iter().map(|&size| QueueSetup { size, vector: NO_VECTOR, ..QueueSetup::default() }).collect();
        Self { offered, largest, queues, config_vector: NO_VECTOR, ..Self::default() }
    }

    pub fn restore(&mut self, saved: Self) -> anyhow::Result<()> {
        anyhow::ensure!(
            (saved.offered, saved.queues.len()) == (self.offered, self.queues.len()),
            "it had another device"
        );
        *self = Self { largest: self.largest, ..saved };
        Ok(())
    }

    pub fn is_live(&self) -> bool {
        self.status & LIVE == LIVE
    }

    pub fn bytes(&self) -> Vec<u8> {
        let queue = self.queues.get(usize::from(self.selected)).copied().unwrap_or_default();
        let features =
            [self.halves[0], half(self.offered, self.halves[0]), self.halves[1], half(self.accepted, self.halves[1])];
        let device = [self.config_vector, self.queues.len() as u16, self.status.into(), self.selected];
        let words = device.into_iter().chain([queue.size, queue.vector, queue.is_enabled.into(), self.selected]);
        let addresses = queue.addresses.into_iter().flat_map(u64::to_le_bytes);
        features
            .into_iter()
            .flat_map(u32::to_le_bytes)
            .chain(words.flat_map(u16::to_le_bytes))
            .chain(addresses)
            .collect()
    }

    /// Features are fixed once they are agreed, and queues once the device is live. Only a reset undoes either.
    pub fn write(&mut self, offset: usize, data: &[u8]) {
        let value = data.iter().rev().fold(0u32, |value, byte| value << 8 | u32::from(*byte));
        // One for each queue, and one for changes of configuration.
        let vector = if (value as usize) <= self.queues.len() { value as u16 } else { NO_VECTOR };
        let is_live = self.is_live();
        match (offset, data.len(), self.queues.get_mut(usize::from(self.selected))) {
            (DEVICE_FEATURE_SELECT | DRIVER_FEATURE_SELECT, 4, _) => self.halves[offset / 8] = value,
            (DRIVER_FEATURE, 4, _) if self.status & FEATURES_OK == 0 => {
                set_half(&mut self.accepted, self.halves[1], value)
            }
            (CONFIG_MSIX_VECTOR, 2, _) => self.config_vector = vector,
            (DEVICE_STATUS, 1, _) if value == 0 => *self = Self::new(self.offered, self.largest),
            (DEVICE_STATUS, 1, _) => {
                let is_agreeable = self.accepted & !self.offered == 0 && self.accepted & 1 << VIRTIO_F_VERSION_1 != 0;
                self.status |= value as u8 & if is_agreeable { !0 } else { !FEATURES_OK };
            }
            (QUEUE_SELECT, 2, _) => self.selected = value as u16,
            (QUEUE_MSIX_VECTOR, 2, Some(queue)) => queue.vector = vector,
            (_, _, Some(_)) if is_live => {}
            (QUEUE_SIZE, 2, Some(queue)) => queue.size = value as u16,
            (QUEUE_ENABLE, 2, Some(queue)) => queue.is_enabled = value == 1,
            (QUEUE_ADDRESSES..SIZE, 4, Some(queue)) if offset.is_multiple_of(4) => {
                set_half(&mut queue.addresses[(offset - QUEUE_ADDRESSES) / 8], offset as u32 / 4 % 2, value)
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn with_features(high: u32) -> Registers {
        let mut registers = Registers::new(1 << VIRTIO_F_VERSION_1, &[8, 8]);
        registers.write(8, &1u32.to_le_bytes());
        registers.write(12, &high.to_le_bytes());
        registers.write(20, &[LIVE]);
        registers
    }

    #[test]
    fn features_that_were_not_offered_keep_the_device_from_starting() {
        assert_eq!([0, 1, 3].map(|high| with_features(high).is_live()), [false, true, false]);
    }

    proptest! {
        #![proptest_config(sbx_testing::seeded(500))]
        #[test]
        fn nothing_but_a_reset_changes_a_live_queue(writes in prop::collection::vec((0usize..64, prop::collection::vec(0u8..4, 1..9)), 0..50)) {
            let mut registers = with_features(1);
            let shape = |registers: &Registers| (registers.accepted, Vec::from_iter(registers.queues.iter().map(|queue| QueueSetup { vector: 0, ..*queue })));
            let before = shape(&registers);
            for (offset, data) in writes.iter().filter(|(offset, data)| (*offset, &data[..]) != (20, &[0])) {
                registers.write(*offset, data);
            }
            prop_assert!(registers.is_live() && registers.bytes().len() == SIZE);
            prop_assert_eq!(shape(&registers), before);
        }
    }
}
