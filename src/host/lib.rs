//! The host's operating system. Besides init and the KVM code, only this crate names a system's own interfaces.
//!
//! The modules here are plain POSIX. What differs is in a folder for each system, under the same names, and callers
//! name neither folder.

pub mod confine;
mod executable;
pub mod fs;
#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "macos")]
mod macos;
pub mod memory;
mod portable;
pub mod process;
pub mod quiet_socket;
pub mod readiness;
pub mod socket;
pub mod sparse;
pub mod system;

#[cfg(target_os = "linux")]
use linux as os;
#[cfg(target_os = "macos")]
use macos as os;
pub use os::{clipboard, footprint, keychain, notification, scheduling};
pub use portable::is_portable;
