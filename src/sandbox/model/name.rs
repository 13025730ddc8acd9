//! A sandbox's name, which is safe as a folder, a host name and a word in a command.

use sbx_base::error::hinted;
use std::fmt;
use std::str::FromStr;

const MAX_LENGTH: usize = 63;
/// Leaves room for a suffix.
const MAX_DERIVED: usize = MAX_LENGTH - 8;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name(String);

fn is_allowed(c: char) -> bool {
    c.is_ascii_alphanumeric() || "._-".contains(c)
}

impl Name {
    /// `<agent>-<folder>`, with a dash for whatever a name cannot hold.
    pub fn derive(agent: &str, workspace: &str) -> Self {
        let folder = workspace.rsplit('/').next().unwrap_or_default();
        let words = [agent, folder].into_iter().flat_map(|part| part.split(|c| !is_allowed(c)));
        let mut name = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("-");
        name.truncate(MAX_DERIVED);
        Self(name)
    }

    pub fn with_suffix(&self, suffix: impl fmt::Display) -> Self {
        Self(format!("{}-{suffix}", self.0))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Name {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        if text.len() <= MAX_LENGTH
            && text.starts_with(|c: char| c.is_ascii_alphanumeric())
            && text.chars().all(is_allowed)
        {
            return Ok(Self(text.into()));
        }
        let hint = format!(
            "up to {MAX_LENGTH} ASCII letters, digits, dots, dashes and underscores, with a letter or digit first"
        );
        Err(hinted(format!("`{}` is not a sandbox name", text.escape_debug()), hint))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

sbx_base::serde_as_text!(Name);

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn a_derived_name_has_a_dash_for_what_a_name_cannot_hold() {
        assert_eq!(Name::derive("claude", "/home/a/My app, v2: é").as_str(), "claude-My-app-v2");
    }

    #[test]
    fn a_name_is_never_a_path_or_a_flag() {
        assert!(
            ["", "..", "a/b", "-f", ".new-1", "a b", &"a".repeat(64)].iter().all(|text| text.parse::<Name>().is_err())
        );
    }

    proptest! {
        #![proptest_config(sbx_testing::seeded(256))]
        #[test]
        fn any_folder_gives_a_valid_name(folder in "\\PC{0,100}") {
            prop_assert!(Name::derive("shell", &folder).with_suffix("abc123").as_str().parse::<Name>().is_ok());
        }
    }
}
