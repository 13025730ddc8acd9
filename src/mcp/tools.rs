//! Which of a server's tools a guest may call.

use sbx_base::error::hinted;
use sbx_base::text::fits_glob;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::str::FromStr;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tools {
    /// If there are any, a tool that no list names is denied.
    pub allow: Vec<ToolGlob>,
    pub deny: Vec<ToolGlob>,
    pub ask: Vec<ToolGlob>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ToolDecision {
    Allow,
    Deny,
    Ask,
}

/// A name, in which `*` stands for any text.
#[derive(Clone, Debug, PartialEq)]
pub struct ToolGlob(String);

fn is_plain(name: &str) -> bool {
    (1..=128).contains(&name.len()) && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:".contains(c))
}

impl Tools {
    pub fn are_restricted(&self) -> bool {
        *self != Self::default()
    }

    /// Deny wins, and then ask. Both ignore letter case, as a server might.
    pub fn decide(&self, tool: &str) -> ToolDecision {
        let lower = tool.to_ascii_lowercase();
        let is_in = |list: &[ToolGlob]| list.iter().any(|glob| fits_glob(&glob.0.to_ascii_lowercase(), &lower));
        if is_in(&self.deny) || (self.are_restricted() && !is_plain(tool)) {
            ToolDecision::Deny
        } else if is_in(&self.ask) {
            ToolDecision::Ask
        } else if self.allow.is_empty() || self.allow.iter().any(|glob| fits_glob(&glob.0, tool)) {
            ToolDecision::Allow
        } else {
            ToolDecision::Deny
        }
    }
}

impl FromStr for ToolGlob {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        match is_plain(&text.trim().replace('*', "a")) {
            true => Ok(Self(text.trim().into())),
            false => Err(hinted(format!("`{}` is not a tool's name", text.escape_debug()), "one like 'delete_*'")),
        }
    }
}

impl fmt::Display for ToolGlob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

sbx_base::serde_as_text!(ToolGlob);

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn deny_wins_and_an_allow_list_denies_the_rest() {
        let list = |words: &str| words.split(' ').map(|word| word.parse().unwrap()).collect();
        let tools = Tools { allow: list("get_* send"), deny: list("*_secret"), ask: list("send") };
        let leaves = ["get_a", "get_SECRET", "Send", "GET_a", "other", "get_a\0"].map(|name| tools.decide(name));
        assert_eq!(
            leaves,
            [
                ToolDecision::Allow,
                ToolDecision::Deny,
                ToolDecision::Ask,
                ToolDecision::Deny,
                ToolDecision::Deny,
                ToolDecision::Deny
            ]
        );
        assert_eq!(Tools::default().decide("any name"), ToolDecision::Allow);
    }

    proptest! {
        #![proptest_config(sbx_testing::seeded(512))]

        #[test]
        fn a_glob_matches_as_its_regular_expression_does(glob in "[ab*]{1,6}", name in "[ab]{0,6}") {
            let expression = regex::Regex::new(&format!("^{}$", glob.replace('*', ".*"))).unwrap();
            prop_assert_eq!(fits_glob(&glob, &name), expression.is_match(&name));
        }
    }
}
