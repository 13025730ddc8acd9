//! `doctor`, `df`, `stats` and `selftest`.

pub mod disk_usage;
pub mod doctor;
pub mod selftest;
pub mod stats;
