//! Where an arm64 machine's own parts are in a guest's address space. Each is aligned for pages of 64 KiB.

use crate::kvm::layout::DEVICES;

pub const DEVICE_TREE: u64 = 1 << 20;
/// The base from which the kernel's header gives its offset. It must be a multiple of 2 MiB.
pub const KERNEL: u64 = 2 << 20;

/// The configuration space of one PCI bus.
pub const ECAM: u64 = DEVICES + 0x1000_0000;
pub const ECAM_SIZE: u64 = 1 << 20;
pub const SERIAL: u64 = DEVICES + 0x2000_0000;
pub const SERIAL_SIZE: u64 = 8;

pub const DISTRIBUTOR: u64 = DEVICES + 0x3000_0000;
pub const DISTRIBUTOR_SIZE: u64 = 0x1_0000;
pub const ITS: u64 = DISTRIBUTOR + DISTRIBUTOR_SIZE;
pub const ITS_SIZE: u64 = 0x2_0000;
/// One for each vCPU, in their order.
pub const REDISTRIBUTORS: u64 = ITS + ITS_SIZE;
pub const REDISTRIBUTOR_SIZE: u64 = 0x2_0000;
