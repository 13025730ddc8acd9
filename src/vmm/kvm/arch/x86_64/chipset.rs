//! A PC's I/O ports: the serial port, PCI configuration, power-off and reset.

use super::layout::*;
use crate::kvm::bus::{Address, StopReason, Target};
use serde::{Deserialize, Serialize};
use std::ops::ControlFlow;

const SLEEP_ENABLE: u8 = 1 << 5;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Chipset {
    pci_address: u32,
}

impl Chipset {
    fn decode(&self, address: Address) -> Option<Target> {
        let Address::Port(port) = address else { return None };
        if port & !7 == SERIAL_PORT {
            return Some(Target::Serial(port as u8 & 7));
        }
        let lane = port.checked_sub(PCI_DATA_PORT).filter(|lane| *lane < 4)?;
        let selected = self.pci_address as usize;
        let target = Target::Config { slot: (selected >> 11) & 0x1f, offset: (selected & 0xfc) + usize::from(lane) };
        // Enabled, bus 0, function 0, and no extended register.
        (selected & 0xffff_0700 == 1 << 31).then_some(target)
    }

    /// Serves a read of one of its own registers, or says which device it is for.
    pub fn read(&self, address: Address, data: &mut [u8]) -> Option<Target> {
        if address == Address::Port(PCI_ADDRESS_PORT) && data.len() == 4 {
            data.copy_from_slice(&self.pci_address.to_le_bytes());
        }
        self.decode(address)
    }

    /// The same for a write, which may also stop the machine.
    pub fn write(&mut self, address: Address, data: &[u8]) -> ControlFlow<StopReason, Option<Target>> {
        match (address, data) {
            (Address::Port(SLEEP_CONTROL_PORT), &[value]) if value & SLEEP_ENABLE != 0 => {
                return ControlFlow::Break(StopReason::PowerOff);
            }
            (Address::Port(RESET_PORT), _) => return ControlFlow::Break(StopReason::Reset),
            (Address::Port(PCI_ADDRESS_PORT), &[a, b, c, d]) => self.pci_address = u32::from_le_bytes([a, b, c, d]),
            _ => {}
        }
        ControlFlow::Continue(self.decode(address))
    }
}

/// For the fuzzer: an address that is often one of the chipset's.
#[cfg(any(test, feature = "fuzz"))]
pub fn arbitrary_address(choice: u8, word: u16) -> Address {
    Address::Port(
        [word, SERIAL_PORT + word % 8, PCI_ADDRESS_PORT, PCI_ADDRESS_PORT + word % 8][usize::from(choice % 4)],
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn selected_by(pci_address: u32) -> Option<Target> {
        let mut chipset = Chipset::default();
        assert!(chipset.write(Address::Port(PCI_ADDRESS_PORT), &pci_address.to_le_bytes()).is_continue());
        chipset.read(Address::Port(PCI_DATA_PORT + 3), &mut [0])
    }

    #[test]
    fn the_data_port_leads_to_what_the_address_port_selects() {
        assert_eq!(selected_by(1 << 31 | 5 << 11 | 0x40), Some(Target::Config { slot: 5, offset: 0x43 }));
    }

    #[test]
    fn only_function_0_on_bus_0_is_there() {
        assert_eq!([0, 1 << 31 | 1 << 8, 1 << 31 | 1 << 16].map(selected_by), [None; 3]);
    }
}
