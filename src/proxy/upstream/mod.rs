//! Connections to servers.

pub mod dial;
pub mod host_proxy;
pub mod meter;
pub mod pool;
