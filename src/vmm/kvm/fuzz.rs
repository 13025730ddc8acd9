//! A driver that does whatever some bytes tell it to, for the property test and the fuzzer.

use super::Memory;
use super::arch::chipset::arbitrary_address;
use super::bus::{Address, Bus};
use super::layout;
use super::virtio::{Balloon, Block, Console, Device, Line, MsiMessage, PciDevice, Rng, Router};
use anyhow::{Context, Result};
use std::collections::BTreeSet;
use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use vm_memory::{Bytes, GuestAddress};
use vmm_sys_util::eventfd::EventFd;

/// Two of the largest pages that a host may have.
const RAM: u64 = 2 << 16;
const DISK: usize = 1 << 14;
const SLOTS: u8 = 5;
const QUEUE: u16 = 8;
/// Buffers lie above the rings.
const BUFFERS: u64 = 0x8000;
const NEXT: u16 = 1;

/// Insists that a line is connected and disconnected in turn, as KVM does.
#[derive(Default)]
struct Lines(Mutex<BTreeSet<Line>>);

impl Router for Lines {
    fn connect(&self, line: Line, _: &EventFd, _: MsiMessage) -> Result<()> {
        assert!(self.0.lock().unwrap().insert(line));
        Ok(())
    }

    fn disconnect(&self, line: Line, _: &EventFd) -> Result<()> {
        assert!(self.0.lock().unwrap().remove(&line));
        Ok(())
    }
}

/// A read-only disk, a writable one, the console, entropy and the balloon, in that order.
struct Driver {
    bus: Bus,
    memory: Memory,
    disks: [File; 2],
    host: UnixStream,
}

/// A queue's descriptors. Its available and used rings follow, 0x100 apart.
fn table(slot: u8, queue: u8) -> u64 {
    0x1000 + u64::from(slot) * 0x1000 + u64::from(queue) * 0x400
}

impl Driver {
    fn new() -> Result<Self> {
        let ram = Arc::new(super::ram::Ram::new(sbx_host::memory::guest_ram(sbx_base::size::Size(RAM))?, None)?);
        let memory = ram.memory.clone();
        let lines = Arc::new(Lines::default());
        let (host, port) = UnixStream::pair()?;
        host.set_nonblocking(true)?;
        let disk = || sbx_host::memory::file("disk", &[7; DISK]);
        let disks = [disk()?, disk()?];
        let devices: [Box<dyn Device>; SLOTS as usize] = [
            Box::new(Block::new(disks[0].try_clone()?, false)?),
            Box::new(Block::new(disks[1].try_clone()?, true)?),
            Box::new(Console::new(sbx_protocol::PORT_NAME, port)?),
            Box::new(Rng),
            Box::new(Balloon(ram)),
        ];
        let functions = devices
            .into_iter()
            .enumerate()
            .map(|(slot, device)| PciDevice::new(slot, device, memory.clone(), lines.clone()));
        let bus = Bus::new(EventFd::new(0)?, Box::new(std::io::sink()), functions.collect::<Result<_>>()?);
        Ok(Self { bus, memory, disks, host })
    }

    fn write_bar(&self, slot: u8, offset: u64, data: &[u8]) -> Result<()> {
        self.bus.write(Address::Memory(layout::bar(slot.into()) + offset), data).map(drop)
    }

    /// Sets a device up properly, short of saying that the driver is ready.
    fn prepare(&self, slot: u8, features: u32) -> Result<()> {
        let write = |offset, value: u64, size| self.write_bar(slot, offset, &value.to_le_bytes()[..size]);
        for (offset, value, size) in
            [(20, 0, 1), (12, features.into(), 4), (8, 1, 4), (12, 1, 4), (20, 8, 1), (0x400c, 0, 4)]
        {
            write(offset, value, size)?;
        }
        for queue in 0..4 {
            let start = table(slot, queue);
            self.memory.write_slice(&[0; 0x400], GuestAddress(start))?;
            let settings = [
                (22, queue.into(), 2),
                (24, QUEUE.into(), 2),
                (26, 0, 2),
                (32, start, 4),
                (40, start + 0x100, 4),
                (48, start + 0x200, 4),
                (28, 1, 2),
            ];
            settings.into_iter().try_for_each(|(offset, value, size)| write(offset, value, size))?;
        }
        // Enables MSI-X.
        self.bus.slot(slot.into()).context("no such slot")?.write_config(0x43, &[0x80])
    }

    fn go_live(&self, slot: u8) -> Result<()> {
        self.write_bar(slot, 20, &[15])
    }

    /// Queues descriptors (address, length, flags, next), and lets the device work.
    fn submit(&self, slot: u8, queue: u8, descriptors: &[(u64, u32, u16, u16)]) -> Result<()> {
        let start = table(slot, queue);
        for (index, (address, length, flags, next)) in (0..).zip(descriptors) {
            let bytes =
                [&address.to_le_bytes()[..], &length.to_le_bytes(), &flags.to_le_bytes(), &next.to_le_bytes()].concat();
            self.memory.write_slice(&bytes, GuestAddress(start + 16 * index))?;
        }
        let counter = GuestAddress(start + 0x102);
        self.memory.write_obj(self.memory.read_obj::<u16>(counter)?.wrapping_add(1), counter)?;
        self.bus.slot(slot.into()).context("no such slot")?.work()
    }

    fn step(&self, [action, slot, a, b, c, d, e, f]: [u8; 8]) -> Result<()> {
        let slot = slot % SLOTS;
        let word = u16::from_le_bytes([a, b]);
        let size = 1 << (f % 3);
        let register = Address::Memory(layout::bar(slot.into()) + u64::from(a % 8) * 0x1000 + u64::from(b % 96));
        let data = [c, d, e, f];
        let far = |value: u8| {
            [u64::from(value) << 8, BUFFERS, RAM - u64::from(value), u64::MAX - u64::from(value)]
                [usize::from(value % 4)]
        };
        match action % 12 {
            0 => self.prepare(slot, u32::from(a & 0x30) << 24),
            1 => self.go_live(slot),
            2 => self.bus.write(register, &data[..size]).map(drop),
            3 => self.bus.write(arbitrary_address(f >> 2, word), &data[..size]).map(drop),
            4 => {
                self.bus.read(register, &mut [0; 8][..size]);
                self.bus.read(arbitrary_address(c, word), &mut [0; 8][..1 << (d % 4)]);
                Ok(())
            }
            5 => Ok(self.memory.write_slice(&data[..size], GuestAddress(table(slot, 0) + u64::from(word % 0x1000)))?),
            6 => Ok(self.memory.write_slice(
                &[a % 16, 0, 0, 0, b % 8, 0, 0, 0, c, 0, 0, 0, 0, 0, 0, f & 0x80, d, 0, 0, 0, 0, 0, 0, 0, e],
                GuestAddress(BUFFERS),
            )?),
            7 => {
                // The socket may well be full, or empty.
                let _ = ((&self.host).write(&[a; 300]), (&self.host).read(&mut vec![0; word.into()]));
                Ok(())
            }
            8 => {
                let wild = |address, length: u8, flags: u8| {
                    (far(address), u32::from(length) << (length % 25), (flags % 8).into(), (flags / 8 % 4).into())
                };
                self.submit(slot, f % 4, &[wild(a, b, c), wild(d, e, f), wild(b, d, a)])
            }
            _ => self.submit(
                slot,
                f % 4,
                &[
                    (BUFFERS, 16, NEXT | u16::from(c & 2), 1),
                    (BUFFERS + 16, u32::from(word % 0x5000), NEXT | u16::from(d & 2), 2),
                    (RAM - 1, 1, 2, 0),
                ],
            ),
        }
    }
}

/// Any error may come of it, but no panic, no hang, and no change to what the guest may not change.
pub fn drive(script: &[u8]) {
    let driver = Driver::new().unwrap();
    (0..SLOTS).try_for_each(|slot| driver.prepare(slot, 0x3000_0000).and_then(|()| driver.go_live(slot))).unwrap();
    for step in script.as_chunks().0 {
        // An error would stop a real VM. Going on reaches more states.
        let _ = driver.step(*step);
    }
    let mut content = [0; DISK];
    driver.disks[0].read_exact_at(&mut content, 0).unwrap();
    assert!(content == [7; DISK], "the read-only disk was written");
    assert!(driver.disks.iter().all(|disk| disk.metadata().unwrap().len() == DISK as u64), "a disk has grown");
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use std::os::unix::fs::MetadataExt;
    use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

    const WRITTEN: u16 = 2;

    fn live(slot: u8) -> Driver {
        let driver = Driver::new().unwrap();
        driver.prepare(slot, 0).and_then(|()| driver.go_live(slot)).unwrap();
        driver
    }

    fn write_sector(driver: &Driver, slot: u8, sector: u64) -> u8 {
        driver.memory.write_obj([1, sector], GuestAddress(BUFFERS)).unwrap();
        driver.submit(slot, 0, &[(BUFFERS, 16 + 512, NEXT, 1), (RAM - 1, 1, WRITTEN, 0)]).unwrap();
        driver.memory.read_obj(GuestAddress(RAM - 1)).unwrap()
    }

    #[test]
    fn a_write_past_the_end_gets_an_error() {
        let driver = live(1);
        assert_eq!([31, 32, u64::MAX / 512 + 1].map(|sector| write_sector(&driver, 1, sector)), [0, 1, 1]);
    }

    #[test]
    fn a_write_to_a_read_only_disk_gets_an_error() {
        assert_eq!(write_sector(&live(0), 0, 0), 1);
    }

    #[test]
    fn a_loop_of_descriptors_stops_the_vm() {
        assert!(live(1).submit(1, 0, &[(BUFFERS, 16, NEXT, 0)]).is_err());
    }

    #[test]
    fn an_address_outside_ram_stops_the_vm() {
        assert!(live(3).submit(3, 0, &[(RAM - 1, 2, WRITTEN, 0)]).is_err());
        assert!(live(3).submit(3, 0, &[(RAM - 2, 2, WRITTEN, 0)]).is_ok());
    }

    #[test]
    fn an_oversized_misaligned_or_misplaced_ring_is_refused() {
        for (register, value, size) in
            [(24, 512u32, 2), (24, 7, 2), (32, 0x1001, 4), (48, RAM as u32 - 4, 4), (44, 1, 4)]
        {
            let driver = Driver::new().unwrap();
            driver.prepare(0, 0).and_then(|()| driver.write_bar(0, 22, &[0, 0])).unwrap();
            driver.write_bar(0, register, &value.to_le_bytes()[..size]).unwrap();
            assert!(driver.go_live(0).is_err(), "{register} {value}");
        }
    }

    #[test]
    fn pages_that_the_guest_reports_go_back_to_the_host() {
        let driver = live(4);
        let held = || {
            driver
                .memory
                .iter()
                .map(|region| region.file_offset().unwrap().file().metadata().unwrap().blocks() * 512)
                .sum::<u64>()
        };
        let half = RAM / 2;
        driver.memory.write_slice(&vec![1; half as usize], GuestAddress(half)).unwrap();
        let before = held();
        driver.submit(4, 2, &[(half, half as u32, WRITTEN, 0)]).unwrap();
        assert_eq!(before - held(), half);
    }

    proptest! {
        #![proptest_config(sbx_testing::seeded(1000))]
        #[test]
        fn no_driver_breaks_a_device(script in prop::collection::vec(any::<u8>(), 0..1600)) {
            drive(&script);
        }
    }
}
