//! What differs between the host's architectures. Both give the same names to the same jobs.

#[cfg(target_arch = "aarch64")]
mod aarch64;
#[cfg(target_arch = "x86_64")]
mod x86_64;

#[cfg(target_arch = "aarch64")]
use aarch64 as native;
#[cfg(target_arch = "x86_64")]
use x86_64 as native;

pub use native::{KERNEL_OPTIONS, boot, chipset, dump, host, state, vcpu, vm};
