//! The host's operating system. Besides init and the KVM code, only this crate names Linux's interfaces.
//!
//! Each system has a folder with the same modules, and callers name none of them.

pub mod fs;
#[cfg(target_os = "linux")]
mod linux;
mod portable;

#[cfg(target_os = "linux")]
pub use linux::*;
pub use portable::is_portable;
