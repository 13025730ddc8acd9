//! The memory-mapped serial port, and PCI configuration by ECAM. Power-off and reset are PSCI calls, which KVM takes.

use super::layout::{ECAM, ECAM_SIZE, SERIAL, SERIAL_SIZE};
use crate::kvm::bus::{Address, StopReason, Target};
use serde::{Deserialize, Serialize};
use std::ops::ControlFlow;

/// It has no registers of its own.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Chipset {}

impl Chipset {
    /// Says which device a read is for.
    pub fn read(&self, address: Address, _: &mut [u8]) -> Option<Target> {
        decode(address)
    }

    /// The same for a write.
    pub fn write(&mut self, address: Address, _: &[u8]) -> ControlFlow<StopReason, Option<Target>> {
        ControlFlow::Continue(decode(address))
    }
}

fn decode(address: Address) -> Option<Target> {
    let Address::Memory(address) = address else { return None };
    let within = |start, size| address.checked_sub(start).filter(|offset| *offset < size);
    if let Some(register) = within(SERIAL, SERIAL_SIZE) {
        return Some(Target::Serial(register as u8));
    }
    // A slot has eight functions of 4 KiB, of which only the first is there.
    let offset = within(ECAM, ECAM_SIZE)? as usize;
    (offset & 0x7000 == 0).then_some(Target::Config { slot: offset >> 15, offset: offset & 0xfff })
}

/// For the fuzzer: an address that is often one of the chipset's.
#[cfg(any(test, feature = "fuzz"))]
pub fn arbitrary_address(choice: u8, word: u16) -> Address {
    let word = u64::from(word);
    let in_a_header = ECAM + ((word >> 8) % 8) * 0x8000 + word % 0x100;
    Address::Memory([word << 48 | word, SERIAL + word % 16, ECAM + word, in_a_header][usize::from(choice % 4)])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(address: u64) -> Option<Target> {
        decode(Address::Memory(address))
    }

    #[test]
    fn an_address_names_the_slot_and_the_register() {
        assert_eq!(at(ECAM + (5 << 15) + 0x43), Some(Target::Config { slot: 5, offset: 0x43 }));
        assert_eq!(at(SERIAL + 7), Some(Target::Serial(7)));
    }

    #[test]
    fn nothing_is_beside_them() {
        let another_function = ECAM + (1 << 12);
        assert_eq!([ECAM - 1, another_function, ECAM + ECAM_SIZE, SERIAL + 8, u64::MAX].map(at), [None; 5]);
    }
}
