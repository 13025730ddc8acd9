//! A PC with no firmware, which ACPI tables describe.

mod acpi;
pub mod boot;
pub mod chipset;
mod cpuid;
pub mod dump;
pub mod host;
mod layout;
pub mod state;
pub mod vcpu;
pub mod vm;

/// There is no host bridge for the kernel to find, nothing on the bus needs an early fix, and one serial port.
/// Left to itself, the kernel would try to reset through firmware that is not there.
pub const KERNEL_OPTIONS: &str = "console=ttyS0 pci=conf1,noearly 8250.nr_uarts=1 reboot=acpi";
