//! `doctor` and its bug report, `df`, `stats` and `selftest`.

pub mod disk_usage;
pub mod doctor;
pub mod report;
pub mod selftest;
pub mod stats;
pub use disk_usage::{disk_usage, prune_cache};
