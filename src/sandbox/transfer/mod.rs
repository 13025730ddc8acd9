//! Copies files and commits between a guest and the host.

pub mod cp;
pub mod fetch;
pub use cp::{copy_in, copy_out};
pub(crate) use fetch::{fetch_all_work, nested_work, unfetched_work};
pub use fetch::{fetch_commits, unfetched};
