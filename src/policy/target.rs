//! What a rule is about, as the user types it.

use crate::Push;
use anyhow::{Context, Result};
use sbx_base::error::hinted;
use sbx_net::Pattern;
use sbx_packages::Group;
use std::fmt;
use std::str::FromStr;

#[derive(Clone, Debug, PartialEq)]
pub enum Target {
    Pattern(Pattern),
    Group(Group),
    /// A group from `policies/groups.toml`.
    Listed(&'static str),
    Push(Push),
}

const PUSH: &str = "push:";

impl Target {
    pub fn groups() -> impl Iterator<Item = Self> {
        Group::all().map(Self::Group).chain(crate::groups::names().map(Self::Listed))
    }
}

fn group(typed: &str) -> Result<Target> {
    let found = Target::groups().find(|group| group.to_string().eq_ignore_ascii_case(&format!("@{typed}")));
    let names = || Vec::from_iter(Target::groups().map(|group| group.to_string())).join(", ");
    found.ok_or_else(|| hinted("there is no such group", names()))
}

impl FromStr for Target {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        let parsed = match (text.strip_prefix('@'), text.strip_prefix(PUSH).filter(|rest| rest.contains('/'))) {
            (Some(name), _) => group(name),
            (_, Some(push)) => push.parse().map(Self::Push),
            _ => text.parse().map(Self::Pattern),
        };
        parsed.with_context(|| format!("`{}` is not a network rule", text.escape_debug()))
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pattern(pattern) => pattern.fmt(f),
            Self::Group(group) => {
                write!(f, "@{}", group.name())
            }
            Self::Listed(name) => write!(f, "@{name}"),
            Self::Push(push) => write!(f, "{PUSH}{push}"),
        }
    }
}

sbx_base::serde_as_text!(Target);

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn a_malformed_rule_has_a_next_step() {
        for text in
            ["", "*", "a.*.test", "a.test:0", "a.test:x", "https://a.test/x", "a.test/x", "@nope", "10.0.0.0/33"]
        {
            assert!(sbx_base::error::Report::from(&text.parse::<Target>().unwrap_err()).hint.is_some(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(sbx_testing::seeded(4000))]
        #[test]
        fn a_rule_that_parses_is_stored_unchanged(
            text in r"(\*\*?\.?|@|\[)?([aB1é]{1,2}\.?|10\.0\.0\.1|fd00::1?|npm){0,3}(/8)?\]?(:[0-9]{0,5})?",
        ) {
            if let Ok(target) = text.parse::<Target>() {
                prop_assert_eq!(target.to_string().parse::<Target>().unwrap(), target);
            }
        }
    }
}
