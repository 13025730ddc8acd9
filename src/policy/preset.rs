//! The built-in starting points, from `policies/presets.toml`.

use crate::Target;
use anyhow::Result;
use sbx_base::error::hinted;
use serde::Deserialize;
use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::sync::LazyLock;

#[derive(Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
struct Contents {
    agent: bool,
    allow: Vec<Target>,
}

static ALL: LazyLock<BTreeMap<String, Contents>> =
    LazyLock::new(|| toml::from_str(include_str!("presets.toml")).expect("it is tested"));

#[derive(Clone, Debug, PartialEq)]
pub struct Preset(&'static str, &'static Contents);

impl Preset {
    pub fn names() -> impl Iterator<Item = &'static str> {
        ALL.keys().map(String::as_str)
    }

    /// Whether the agent's own hosts are allowed.
    pub fn allows_agent(&self) -> bool {
        self.1.agent
    }

    pub fn allows(&self) -> &'static [Target] {
        &self.1.allow
    }

    pub fn is_within(&self, other: &Self) -> bool {
        self.1.agent <= other.1.agent && self.allows().iter().all(|target| other.allows().contains(target))
    }
}

impl Default for Preset {
    fn default() -> Self {
        "balanced".parse().expect("it is tested")
    }
}

impl FromStr for Preset {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = ALL.get_key_value(&text.trim().to_ascii_lowercase()).map(|(name, contents)| Self(name, contents));
        let names = || Vec::from_iter(Self::names()).join(", ");
        found.ok_or_else(|| hinted(format!("there is no preset `{text}`"), format!("one of {}", names())))
    }
}

impl fmt::Display for Preset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

sbx_base::serde_as_text!(Preset);
