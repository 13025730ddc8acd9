//! rustup's toolchain file, and the oldest compiler that `Cargo.toml` accepts.

use super::Source;
use crate::claim::Strength;
use crate::formats::{self, content_lines, one_or_many, scalar};
use crate::{VersionReq, quoted};
use anyhow::Result;

/// What each toolchain has, or only an editor needs.
const INCLUDED: &[&str] =
    &["cargo", "clippy", "rust-analyzer", "rust-docs", "rust-src", "rust-std", "rustc", "rustfmt"];

/// TOML, or in the older form only a channel.
pub fn toolchain(source: &mut Source<'_>) -> Result<()> {
    let text = source.text()?;
    let channel = if source.name.ends_with(".toml") || text.contains('=') {
        let settings = formats::toml(&text)?;
        if !settings["toolchain"].is_object() {
            source.note("has no [toolchain] table");
        }
        if !settings["toolchain"]["path"].is_null() {
            source.note("names a toolchain by its path, which sbx ignores");
        }
        let extras = ["targets", "components"].into_iter().flat_map(|key| one_or_many(&settings["toolchain"][key]));
        let own_target = format!("{}-unknown-linux-gnu", sbx_base::arch::Arch::HOST.machine());
        let lacking =
            extras.filter_map(scalar).filter(|name| !INCLUDED.contains(&name.as_str()) && *name != own_target);
        if let Some(names) = sbx_base::text::some_of(lacking.map(|name| quoted(&name)), 5) {
            source.note(format_args!("asks for {names}, which sbx does not install"));
        }
        source.version_in(&settings["toolchain"]["channel"])
    } else {
        content_lines(&text).next().map(String::from)
    };
    let Some(channel) = channel else { return Ok(()) };
    // A date or a host's triple may follow.
    let mut words = channel.trim().split('-');
    match (words.next().unwrap_or_default(), words.next().unwrap_or_default()) {
        (first, second) if first == "nightly" || first == "beta" || second.starts_with("beta") => {
            source.note(format_args!("asks for {}, but sbx installs only stable releases of Rust", quoted(&channel)));
        }
        (version, _) => source.pin("rust", version),
    }
    Ok(())
}

pub fn manifest(source: &mut Source<'_>) -> Result<()> {
    let manifest = formats::toml(&source.text()?)?;
    for package in [&manifest["package"], &manifest["workspace"]["package"]] {
        if let Some(oldest) = package["rust-version"].as_str() {
            source.claim_parsed("rust", Strength::Range, oldest.parse().map(|oldest| VersionReq::at_least(&oldest)));
        }
    }
    Ok(())
}
