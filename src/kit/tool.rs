//! How each tool is installed, from `kits/tools.toml`.

use crate::Endpoint;
use sbx_detect::VersionReq;
use sbx_policy::{Entry, Target};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::LazyLock;

/// `kits/tools.toml` explains the fields. Those that are serialized decide what its layer holds.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ToolRecipe {
    pub conda: String,
    pub with: Vec<String>,
    pub provided: Vec<String>,
    pub npm: Vec<String>,
    pub prefer: Option<VersionReq>,
    pub needs: Option<String>,
    pub provides: Vec<String>,
    pub probe: Option<String>,
    pub script: String,
    pub env: BTreeMap<String, String>,
    #[serde(skip_serializing, deserialize_with = "sbx_base::text::items")]
    pub allow: Vec<Target>,
    #[serde(skip_serializing)]
    network: Vec<Endpoint>,
}

static CATALOGUE: LazyLock<BTreeMap<String, ToolRecipe>> = LazyLock::new(|| {
    sbx_base::text::parse_toml(include_str!("kits/tools.toml"), "kits/tools.toml").expect("a test parses it")
});

impl ToolRecipe {
    /// Any name is taken for a conda package.
    pub fn of(name: &str) -> Self {
        let mut recipe = CATALOGUE.get(name).cloned().unwrap_or_default();
        if recipe.conda.is_empty() {
            recipe.conda = name.into();
        }
        recipe
    }

    pub fn is_known(name: &str) -> bool {
        CATALOGUE.contains_key(name) || sbx_detect::KNOWN_TOOLS.contains(&name)
    }

    /// What it downloads from while a sandbox runs.
    pub fn entries(&self) -> Vec<Entry> {
        let narrow = self.network.iter().filter_map(Endpoint::own_entry);
        let of_need = self.needs.iter().flat_map(|need| Self::of(need).entries());
        Entry::list(&self.allow, &[], &[]).into_iter().chain(narrow).chain(of_need).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_tool_needs_is_known_and_needs_nothing_itself() {
        for need in CATALOGUE.values().filter_map(|recipe| recipe.needs.as_ref()) {
            assert!(CATALOGUE[need].needs.is_none(), "{need}");
        }
        assert_eq!((ToolRecipe::of("node").conda, ToolRecipe::of("jq").conda), ("nodejs".into(), "jq".into()));
    }
}
