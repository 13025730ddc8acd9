//! Sets git up in a guest: the clone of `--clone`, and the files beside a shared subfolder.

pub mod clone;
pub mod siblings;
pub(crate) use clone::{add_remote, make_clone, remove_remote, update_source};
pub use clone::{clone_changes, report_if_behind};
