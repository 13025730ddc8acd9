//! Builds images into the cache, in guests that have no workspace.

pub mod backend;
pub mod base_image;
pub mod builder_guest;
mod debian_archive;
pub mod kit_layers;
pub mod oci_cache;
pub(crate) use backend::with_backend;
pub use base_image::{prepare_backend, prepare_base};
pub(crate) use kit_layers::installed_kits;
pub use kit_layers::{BuildNetworkPolicy, prepare, update_base};
pub use oci_cache::image_base;
