//! The device tree that tells the kernel its RAM, vCPUs, interrupt controller, timer, serial port and PCI bus.

use super::layout::*;
use super::vcpu::affinity;
use crate::kvm::Memory;
use crate::kvm::layout::{BAR_SIZE, DEVICES, SERIAL_IRQ, SLOTS};
use std::ops::Range;
use vm_fdt::{FdtWriter, FdtWriterResult as Result};
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

const GIC_PHANDLE: u32 = 1;
const ITS_PHANDLE: u32 = 2;
/// An interrupt is its kind, its number among those, and its trigger.
const SPI: u32 = 0;
const PPI: u32 = 1;
const RISING_EDGE: u32 = 1;
const HIGH_LEVEL: u32 = 4;
/// The secure, physical, virtual and hypervisor timers, where KVM has them by default.
const TIMER_PPIS: [u32; 4] = [13, 14, 11, 10];
const SERIAL_CLOCK_HZ: u32 = 1_843_200;
/// The first cell of a PCI address in 32-bit memory space.
const PCI_MEMORY: u32 = 0x0200_0000;

pub fn build(memory: &Memory, cpus: u8, command_line: &str, initramfs: Range<u64>) -> Result<Vec<u8>> {
    let mut tree = FdtWriter::new()?;
    node(&mut tree, "", |root| {
        root.property_string("compatible", "linux,dummy-virt")?;
        root.property_u32("interrupt-parent", GIC_PHANDLE)?;
        cells(root, 2, 2)?;
        node(root, "chosen", |chosen| {
            chosen.property_string("bootargs", command_line)?;
            chosen.property_u64("linux,initrd-start", initramfs.start)?;
            chosen.property_u64("linux,initrd-end", initramfs.end)?;
            // The BARs cannot be moved.
            chosen.property_u32("linux,pci-probe-only", 1)
        })?;
        node(root, "memory@0", |ram| {
            let ranges = Vec::from_iter(memory.iter().flat_map(|region| [region.start_addr().0, region.len()]));
            ram.property_string("device_type", "memory")?;
            ram.property_array_u64("reg", &ranges)
        })?;
        node(root, "cpus", |list| vcpus(list, cpus))?;
        node(root, "psci", |psci| {
            psci.property_string("compatible", "arm,psci-0.2")?;
            psci.property_string("method", "hvc")
        })?;
        node(root, "timer", timer)?;
        node(root, &format!("interrupt-controller@{DISTRIBUTOR:x}"), |controller| gic(controller, cpus))?;
        node(root, &format!("serial@{SERIAL:x}"), serial)?;
        node(root, &format!("pci@{ECAM:x}"), pci)
    })?;
    tree.finish()
}

fn node(tree: &mut FdtWriter, name: &str, fill: impl FnOnce(&mut FdtWriter) -> Result<()>) -> Result<()> {
    let node = tree.begin_node(name)?;
    fill(tree)?;
    tree.end_node(node)
}

/// How many 32-bit cells the node's children have in an address, and in a size.
fn cells(tree: &mut FdtWriter, address: u32, size: u32) -> Result<()> {
    tree.property_u32("#address-cells", address)?;
    tree.property_u32("#size-cells", size)
}

fn vcpus(tree: &mut FdtWriter, count: u8) -> Result<()> {
    cells(tree, 1, 0)?;
    (0..count).map(affinity).try_for_each(|affinity| {
        node(tree, &format!("cpu@{affinity:x}"), |cpu| {
            cpu.property_string("device_type", "cpu")?;
            cpu.property_string("compatible", "arm,armv8")?;
            cpu.property_string("enable-method", "psci")?;
            cpu.property_u32("reg", affinity)
        })
    })
}

fn timer(tree: &mut FdtWriter) -> Result<()> {
    tree.property_string("compatible", "arm,armv8-timer")?;
    tree.property_array_u32("interrupts", TIMER_PPIS.map(|number| [PPI, number, HIGH_LEVEL]).as_flattened())?;
    tree.property_null("always-on")
}

fn gic(tree: &mut FdtWriter, cpus: u8) -> Result<()> {
    let redistributors_size = u64::from(cpus) * REDISTRIBUTOR_SIZE;
    tree.property_string("compatible", "arm,gic-v3")?;
    tree.property_phandle(GIC_PHANDLE)?;
    tree.property_null("interrupt-controller")?;
    tree.property_u32("#interrupt-cells", 3)?;
    tree.property_array_u64("reg", &[DISTRIBUTOR, DISTRIBUTOR_SIZE, REDISTRIBUTORS, redistributors_size])?;
    tree.property_null("ranges")?;
    cells(tree, 2, 2)?;
    node(tree, &format!("msi-controller@{ITS:x}"), |its| {
        its.property_string("compatible", "arm,gic-v3-its")?;
        its.property_phandle(ITS_PHANDLE)?;
        its.property_null("msi-controller")?;
        its.property_u32("#msi-cells", 1)?;
        its.property_array_u64("reg", &[ITS, ITS_SIZE])
    })
}

fn serial(tree: &mut FdtWriter) -> Result<()> {
    tree.property_string("compatible", "ns16550a")?;
    tree.property_array_u64("reg", &[SERIAL, SERIAL_SIZE])?;
    tree.property_u32("clock-frequency", SERIAL_CLOCK_HZ)?;
    tree.property_array_u32("interrupts", &[SPI, SERIAL_IRQ, RISING_EDGE])
}

fn pci(tree: &mut FdtWriter) -> Result<()> {
    let window = DEVICES as u32;
    tree.property_string("compatible", "pci-host-ecam-generic")?;
    tree.property_string("device_type", "pci")?;
    tree.property_array_u64("reg", &[ECAM, ECAM_SIZE])?;
    tree.property_array_u32("bus-range", &[0, 0])?;
    cells(tree, 3, 2)?;
    tree.property_array_u32("ranges", &[PCI_MEMORY, 0, window, 0, window, 0, (SLOTS * BAR_SIZE) as u32])?;
    // The ITS knows each of the bus's 256 functions by its requester id.
    tree.property_array_u32("msi-map", &[0, ITS_PHANDLE, 0, 256])?;
    tree.property_null("dma-coherent")
}

#[cfg(test)]
mod tests {
    use super::*;
    use sbx_base::size::Size;

    fn has(memory: Size, cpus: u8, part: &[u8]) -> bool {
        let memory = crate::kvm::layout::map(sbx_host::memory::guest_ram(memory).unwrap()).unwrap();
        build(&memory, cpus, "quiet", 0..1).unwrap().windows(part.len()).any(|window| window == part)
    }

    #[test]
    fn ram_is_on_both_sides_of_the_devices() {
        let ranges = [0, 3 << 30, 4 << 30, 5 << 30].map(u64::to_be_bytes);
        assert!(has(Size::mib(8192), 1, ranges.as_flattened()));
    }

    #[test]
    fn the_seventeenth_vcpu_begins_a_second_cluster() {
        let names = [&b"cpu@f\0"[..], b"cpu@10\0", b"cpu@100\0", b"cpu@101\0"];
        assert_eq!(names.map(|name| has(Size::mib(2), 17, name)), [true, false, true, false]);
    }
}
