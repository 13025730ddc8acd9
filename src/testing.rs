//! What unit tests share.

#[path = "../tests/sbx/mounts.rs"]
mod mounts;

pub use mounts::with_mounts;
use proptest::test_runner::{Config, RngSeed};

/// A fixed seed, so that a failure repeats, and no files written beside the source.
pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(0x5b8), failure_persistence: None, ..Config::default() }
}
