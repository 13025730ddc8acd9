//! What a user can vary about a kit. Values go into its text before that is parsed.

use anyhow::{Context, Result};
use sbx_base::error::hinted;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::str::FromStr;

const MAX_VALUE: usize = 1024;
/// Follows an argument's name where it has no value yet. So it passes for a host, a path or a word.
pub const UNSET: &str = ".unset.invalid";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Argument {
    pub description: String,
    /// Without one, it is required.
    pub default: Option<String>,
    pub choices: Vec<String>,
    /// A regular expression for the whole value.
    pub pattern: Option<String>,
    /// Its choices are services, and the first for which the user has a key outranks the default.
    #[serde(skip_serializing)]
    pub by_key: bool,
}

/// The part of a kit that can be read before its arguments have values.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Head {
    pub name: Option<String>,
    pub args: BTreeMap<String, Argument>,
}

/// `--kit-arg`.
#[derive(Clone, Debug, PartialEq)]
pub struct Assignment {
    /// If absent, it is for every kit that has such an argument.
    pub kit: Option<String>,
    pub name: String,
    pub value: String,
}

impl FromStr for Assignment {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let Some((key, value)) = text.split_once('=').filter(|(key, _)| !key.trim().is_empty()) else {
            return Err(hinted("a kit's argument needs a name and a value", "NAME=VALUE, or KIT.NAME=VALUE"));
        };
        let (kit, name) = key.trim().split_once('.').map_or((None, key.trim()), |(kit, name)| (Some(kit.into()), name));
        Ok(Self { kit, name: name.into(), value: value.trim().into() })
    }
}

impl std::fmt::Display for Assignment {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if let Some(kit) = &self.kit {
            write!(f, "{kit}.")?;
        }
        write!(f, "{}={}", self.name, self.value)
    }
}

sbx_base::serde_as_text!(Assignment);

impl Assignment {
    pub fn is_for(&self, kit: &str, name: &str) -> bool {
        self.name == name && self.kit.as_ref().is_none_or(|wanted| wanted == kit)
    }

    /// One that names the kit outranks one that does not, and a later one an earlier.
    pub fn value_for<'a>(all: &'a [Self], kit: &str, name: &str) -> Option<&'a String> {
        all.iter().filter(|it| it.is_for(kit, name)).max_by_key(|it| it.kit.is_some()).map(|it| &it.value)
    }
}

impl Argument {
    pub fn check(&self, name: &str, value: &str) -> Result<()> {
        let refuse = |problem: &str, hint: String| Err(hinted(format!("the argument {name} {problem}"), hint));
        // These would end the string that the value is put in, or run something in a script.
        if value.len() > MAX_VALUE || value.contains(|c: char| c.is_control() || "\"'`\\$;|&<>()".contains(c)) {
            return refuse("is not plain text", "at most 1024 bytes, with no quotes and none of \\$;|&<>()".into());
        }
        if !self.choices.is_empty() && !self.choices.iter().any(|choice| choice == value) {
            return refuse(&format!("cannot be `{value}`"), format!("one of {}", self.choices.join(", ")));
        }
        let Some(pattern) = &self.pattern else { return Ok(()) };
        let whole = regex::Regex::new(&format!("^(?:{pattern})$")).ok();
        if !whole.with_context(|| format!("the pattern of the argument {name} is not valid"))?.is_match(value) {
            return refuse(&format!("cannot be `{value}`"), format!("a value that matches {pattern}"));
        }
        Ok(())
    }

    /// What stands in for it while the kit is only looked at.
    pub(crate) fn sample(&self, name: &str) -> String {
        self.default.clone().or(self.choices.first().cloned()).unwrap_or(format!("{name}{UNSET}"))
    }
}

/// Replaces each `${args.NAME}`, and Docker's `${{ kit.args.NAME }}`. The error is the line and name of one that `value` lacks.
pub(crate) fn fill(text: &str, value: impl Fn(&str) -> Option<String>) -> Result<String, (usize, String)> {
    let mut done = String::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once("${") {
        done += before;
        let (inside, close) = match after.strip_prefix('{') {
            Some(inside) => (inside.trim_start_matches(' ').strip_prefix("kit.args."), "}}"),
            None => (after.strip_prefix("args."), "}"),
        };
        let named = inside.and_then(|inside| {
            let name = inside.split(|c: char| !c.is_ascii_alphanumeric() && !"_-".contains(c)).next()?;
            Some((name, inside[name.len()..].trim_start_matches(' ').strip_prefix(close)?))
        });
        let line = || text[..text.len() - after.len()].lines().count();
        (done, rest) = match named {
            Some((name, following)) => (done + &value(name).ok_or_else(|| (line(), name.to_owned()))?, following),
            None => (done + "${", after),
        };
    }
    Ok(done + rest)
}

/// For a kit's other files, in which what is no argument stays as it is.
pub(crate) fn fill_known(text: &str, values: &BTreeMap<String, String>) -> Option<String> {
    fill(text, |name| values.get(name).cloned()).ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn both_spellings_are_filled_once_and_nothing_else_is() {
        let value = |name: &str| (name == "a").then(|| "${args.a}".to_owned());
        assert_eq!(fill("${args.a} ${{ kit.args.a }} ${HOME} ${", value).unwrap(), "${args.a} ${args.a} ${HOME} ${");
        assert_eq!(fill("\n${args.b}", value), Err((2, "b".into())));
    }

    #[test]
    fn a_value_can_neither_leave_its_string_nor_its_pattern() {
        let any = Argument::default();
        assert!(["a\"b", "a\nb", "$(id)", "a; b", "a'"].iter().all(|value| any.check("x", value).is_err()));
        let digits = Argument { pattern: Some("[0-9]+|x".into()), ..any };
        assert!(digits.check("x", "12").is_ok() && digits.check("x", "12x").is_err());
    }

    #[test]
    fn an_assignment_for_one_kit_outranks_one_for_all() {
        let all = ["a.v=1", "v=2", "v=3"].map(|text| text.parse().unwrap());
        assert_eq!(["a", "b"].map(|kit| Assignment::value_for(&all, kit, "v").unwrap().as_str()), ["1", "3"]);
    }

    proptest! {
        #![proptest_config(sbx_testing::seeded(2000))]
        #[test]
        fn text_with_no_argument_stays_as_it_is(text in r"(\$|\{|\}| |kit\.|args\.|é|\n|a){0,12}") {
            if let Ok(filled) = fill(&text, |_| None) {
                prop_assert_eq!(filled, text);
            }
        }
    }
}
