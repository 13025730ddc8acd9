//! The ACPI tables that tell the kernel its vCPUs, its serial port, its PCI bus and how to stop.

use super::layout::*;
use crate::kvm::layout::{BAR_SIZE, DEVICES, SERIAL_IRQ, SLOTS};
use acpi_tables::Aml;
use acpi_tables::aml::{self, AddressSpaceCacheable, Device, EISAName, Name, Package, ResourceTemplate};
use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{AccessSize, AddressSpace, GAS};
use acpi_tables::madt::{EnabledStatus, IoApic, LocalInterruptController, MADT, ProcessorLocalApic};
use acpi_tables::{rsdp::Rsdp, sdt::Sdt, xsdt::XSDT};

const OEM_ID: [u8; 6] = *b"SBX   ";
const OEM_TABLE_ID: [u8; 8] = *b"MONITOR ";
const NO_VGA: u16 = 1 << 2;
const NO_CMOS_CLOCK: u16 = 1 << 5;

/// The bytes that go at [`ACPI_TABLES`], and the address of their root.
pub fn tables(cpus: u8) -> (Vec<u8>, u64) {
    let mut bytes = Vec::new();
    let mut add = |table: &dyn Aml| {
        bytes.resize(bytes.len().next_multiple_of(16), 0);
        let address = ACPI_TABLES + bytes.len() as u64;
        table.to_aml_bytes(&mut bytes);
        address
    };
    let port = |number: u16| GAS::new(AddressSpace::SystemIo, 8, 0, AccessSize::ByteAccess, number.into());
    // "Hardware-reduced" spares us the legacy interrupt controller, timer and power registers.
    let mut fadt = FADTBuilder::new(OEM_ID, OEM_TABLE_ID, 1)
        .dsdt_64(add(&devices()))
        .flag(Flags::HwReducedAcpi)
        .flag(Flags::ResetRegSup);
    fadt = fadt.flag(Flags::PwrButton).flag(Flags::SlpButton);
    fadt.iapc_boot_arch = (NO_VGA | NO_CMOS_CLOCK).into();
    fadt.sleep_control_reg = port(SLEEP_CONTROL_PORT);
    fadt.sleep_status_reg = port(SLEEP_STATUS_PORT);
    fadt.reset_reg = port(RESET_PORT);

    let mut madt = MADT::new(OEM_ID, OEM_TABLE_ID, 1, LocalInterruptController::Address(LOCAL_APIC));
    for id in 0..cpus {
        madt.add_structure(ProcessorLocalApic::new(id, id, EnabledStatus::Enabled));
    }
    madt.add_structure(IoApic::new(0, IO_APIC, 0));

    let mut xsdt = XSDT::new(OEM_ID, OEM_TABLE_ID, 1);
    xsdt.add_entry(add(&fadt.finalize()));
    xsdt.add_entry(add(&madt));
    let xsdt = add(&xsdt);
    let rsdp = add(&Rsdp::new(OEM_ID, xsdt));
    (bytes, rsdp)
}

fn devices() -> Sdt {
    let mut code = Vec::new();
    let mut device = |path: &str, id: &str, resources: Vec<&dyn Aml>| {
        let id = Name::new("_HID".into(), &EISAName::new(id));
        let resources = Name::new("_CRS".into(), &ResourceTemplate::new(resources));
        Device::new(path.into(), vec![&id, &resources]).to_aml_bytes(&mut code);
    };
    let first = DEVICES as u32;
    let last = (DEVICES + SLOTS * BAR_SIZE - 1) as u32;
    let window = aml::AddressSpace::new_memory(AddressSpaceCacheable::NotCacheable, true, first, last, None);
    device("_SB_.PCI0", "PNP0A03", vec![&aml::AddressSpace::new_bus_number(0u16, 0), &window]);
    let edge_triggered = aml::Interrupt::new(true, true, false, false, SERIAL_IRQ);
    device("_SB_.COM1", "PNP0501", vec![&edge_triggered, &aml::IO::new(SERIAL_PORT, SERIAL_PORT, 1, 8)]);
    // The one sleep state, which is off.
    Name::new("_S5_".into(), &Package::new(vec![&5u8])).to_aml_bytes(&mut code);
    let mut table = Sdt::new(*b"DSDT", 36, 6, OEM_ID, OEM_TABLE_ID, 1);
    table.append_slice(&code);
    table
}
