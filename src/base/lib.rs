//! What every crate needs: errors with hints, sizes and times, versioned files, and text that is safe to print.

pub mod arch;
pub mod decompress;
pub mod disk_reserve;
pub mod env;
pub mod error;
pub mod hash;
pub mod home;
pub mod path;
pub mod path_patterns;
pub mod progress;
pub mod random;
pub mod runtime;
pub mod size;
pub mod sync;
pub mod text;
pub mod time;
pub mod versioned_file;
