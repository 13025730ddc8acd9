//! The built-in starting points, from `policies/presets.toml`.

use super::Target;
use crate::error::hinted;
use anyhow::Result;
use serde::Deserialize;
use std::collections::BTreeMap;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Preset {
    /// Whether the agent's own hosts are allowed.
    pub agent: bool,
    pub allow: Vec<Target>,
}

impl Preset {
    pub const DEFAULT: &str = "balanced";

    pub fn find(name: &str) -> Result<Self> {
        let mut all: BTreeMap<String, Self> =
            crate::text::parse_toml(include_str!("../../policies/presets.toml"), "policies/presets.toml")?;
        all.remove(&name.trim().to_ascii_lowercase()).ok_or_else(|| {
            hinted(
                format!("there is no preset `{name}`"),
                format!("one of {}", all.into_keys().collect::<Vec<_>>().join(", ")),
            )
        })
    }
}
