//! `go.mod` and `go.work`.

use super::Source;
use crate::claim::Strength;
use crate::{Version, VersionReq};
use anyhow::Result;

pub fn module(source: &mut Source<'_>) -> Result<()> {
    // Before this release the `go` line was advice, and newer toolchains build such modules.
    let first_enforced: Version = "1.21".parse()?;
    for line in source.text()?.lines() {
        let words: Vec<_> = line.split("//").next().unwrap_or_default().split_whitespace().collect();
        match words[..] {
            ["toolchain", "default"] => {}
            // A vendor's suffix may follow.
            ["toolchain", name] => source.pin("go", name.split('-').next().unwrap_or(name)),
            ["go", version] => match release(version).parse::<Version>() {
                Ok(oldest) if oldest >= first_enforced => {
                    source.claim("go", Strength::Range, VersionReq::at_least(&oldest));
                    source.claim("go", Strength::Hint, VersionReq::series(&oldest.with_precision(2)));
                }
                Ok(_) => {}
                Err(error) => source.claim_parsed("go", Strength::Range, Err(error)),
            },
            _ => {}
        }
    }
    Ok(())
}

/// `1.23` for `1.23rc1`.
fn release(version: &str) -> &str {
    version.split_once("rc").or(version.split_once("beta")).map_or(version, |(release, _)| release)
}
