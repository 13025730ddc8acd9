//! Where a PC's own parts are in a guest's address spaces.

pub const START_INFO: u64 = 0x6000;
pub const MODULE_LIST: u64 = 0x6100;
pub const MEMORY_MAP: u64 = 0x6200;
pub const COMMAND_LINE: u64 = 0x7000;
/// From here to the first megabyte, a PC has its firmware. Ours is only tables.
pub const FIRMWARE: u64 = 0x9_fc00;
pub const ACPI_TABLES: u64 = 0xe_0000;
pub const MEGABYTE: u64 = 1 << 20;

pub const IO_APIC: u32 = 0xfec0_0000;
pub const LOCAL_APIC: u32 = 0xfee0_0000;
/// Intel CPUs need one page and three pages to run a guest that has paging off, or is in real mode.
pub const IDENTITY_MAP: u64 = 0xfffb_c000;
pub const TASK_STATE: usize = 0xfffb_d000;

pub const SERIAL_PORT: u16 = 0x3f8;
pub const SLEEP_CONTROL_PORT: u16 = 0x600;
pub const SLEEP_STATUS_PORT: u16 = 0x601;
pub const RESET_PORT: u16 = 0x602;
pub const PCI_ADDRESS_PORT: u16 = 0xcf8;
pub const PCI_DATA_PORT: u16 = 0xcfc;
