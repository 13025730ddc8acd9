//! macOS.

pub mod clipboard;
pub mod confine;
pub mod footprint;
pub(crate) mod fs;
pub mod keychain;
pub mod notification;
pub mod process;
pub mod scheduling;
pub mod sparse;
pub mod system;
