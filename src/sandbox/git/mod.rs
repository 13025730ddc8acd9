//! Sets git up in a guest: the clone of `--clone`, and the files beside a shared subfolder.

pub mod clone;
pub mod siblings;
