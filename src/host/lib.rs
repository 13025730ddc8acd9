//! The host's operating system. Besides init and the KVM code, only this crate names Linux's interfaces.

pub mod confine;
pub mod process;
