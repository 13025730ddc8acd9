//! A command's work on the folders that a guest shares.

pub mod relink;
pub mod runs;
