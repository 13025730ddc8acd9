//! Copies files and commits between a guest and the host.

pub mod cp;
pub mod fetch;
mod left_out;
pub mod merge;
pub use cp::{copy_in, copy_out};
pub use fetch::{cloning_of, fetch_commits, unfetched};
pub(crate) use fetch::{drop_merged_refs, fetch_all_work, nested_work, unfetched_work};
