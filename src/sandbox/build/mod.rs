//! Builds images into the cache, in guests that have no workspace.

pub mod base_image;
pub mod kit_layers;
pub mod oci_cache;
