//! An arm64 machine with no firmware, which a device tree describes. KVM provides its GICv3, timers and PSCI.

pub mod boot;
pub mod chipset;
mod device_tree;
pub mod dump;
mod gic;
mod gic_registers;
pub mod host;
mod layout;
mod registers;
pub mod state;
pub mod vcpu;
pub mod vm;

/// There is one serial port. No device needs contiguous memory or bounce buffers, for each of which the kernel would
/// set up to 64 MiB aside.
pub const KERNEL_OPTIONS: &str = "console=ttyS0 8250.nr_uarts=1 cma=0 swiotlb=512";
