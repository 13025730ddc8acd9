//! What the tests of several crates share. It is no part of the executable.

#![allow(clippy::disallowed_methods, reason = "tests read their own environment")]

mod fixtures;
mod mounts;
#[cfg(test)]
mod ordinary_user;

pub use fixtures::Fixtures;
pub use mounts::with_mounts;
use proptest::test_runner::{Config, RngSeed};

/// A fixed seed, so that a failure repeats, and no files written beside the source.
pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(0x5b8), failure_persistence: None, ..Config::default() }
}
