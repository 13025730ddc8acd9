//! Linux.

pub mod confine;
pub mod fs;
pub mod process;
pub mod sparse;
