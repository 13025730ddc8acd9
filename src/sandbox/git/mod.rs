//! Sets git up in a guest: the clone of `--clone`, and the files beside a shared subfolder.

pub mod clone;
pub mod siblings;
pub use clone::clone_changes;
pub(crate) use clone::{add_remote, make_clone, remove_remote, update_source};
