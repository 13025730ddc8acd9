//! Linux.

pub mod confine;
pub mod footprint;
pub(crate) mod fs;
pub mod keychain;
pub mod memory;
pub mod notification;
pub mod process;
pub mod quiet_socket;
pub mod scheduling;
pub mod socket;
pub mod sparse;
pub mod system;
