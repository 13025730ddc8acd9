//! The FUSE protocol. The wire has Linux's numbers on every host.
//!
//! No number from the wire reaches a system call, and none of the host's reaches the wire, except through `errors`
//! and `translate`.

mod arguments;
pub mod errors;
pub mod translate;
mod wire;

pub use arguments::{Arguments, Name};
pub use wire::*;
