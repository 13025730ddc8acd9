//! What passes between a guest and a terminal. Nothing here does any I/O.

mod emulator;
pub mod filter;
pub mod keys;
mod modes;
mod screen;
mod transcript;

pub use screen::{Passed, Screen};
pub use transcript::Transcript;
