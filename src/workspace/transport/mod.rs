//! Carries FUSE messages between the guest and the file server.

#[cfg(target_os = "linux")]
mod vhost_user;

#[cfg(target_os = "linux")]
pub use vhost_user::{connect, serve};
