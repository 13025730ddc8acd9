//! One guest: its VM, its file server, and the ways to boot or restore it.

pub mod boot;
pub mod boot_error;
pub mod boot_strategy;
pub mod compat_key;
pub mod console;
pub mod guest_client;
pub mod guest_env;
pub mod guest_ram;
pub mod memory_snapshot;
pub mod warm_cache;
