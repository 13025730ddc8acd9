//! Builds images into the cache, in guests that have no workspace.

pub mod backend;
pub mod base_image;
mod build_proxy;
pub mod builder_guest;
mod debian_archive;
pub mod dockerfile;
pub mod host_check;
mod install_kit;
mod install_tool;
mod layer_guest;
mod layers;
mod network_policy;
mod npm_downloads;
pub mod oci_cache;
mod overlay;
mod private_tools;
mod tool_version;
mod warm_kernel;
pub(crate) use backend::with_backend;
pub use base_image::{prepare_backend, prepare_base};
pub(crate) use install_tool::ToolInstaller;
pub(crate) use layers::{FailedLayer, installed_kits, prepare_with_tools};
pub use layers::{prepare, update_base};
pub use network_policy::BuildNetworkPolicy;
pub use oci_cache::image_base;
pub(crate) use tool_version::NoSuchVersion;
