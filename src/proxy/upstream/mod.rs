//! Connections to servers.

pub mod api_client;
pub mod dial;
pub mod endpoint;
mod host_proxy;
pub mod meter;
pub mod pool;
mod tcp;
pub mod version;
