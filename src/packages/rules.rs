//! `[packages]`: which packages a guest may have.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use toml_edit::{Array, DocumentMut, table, value};

use crate::{Ecosystem, Package, PackageGlob, PackageName};
use sbx_base::text;
use sbx_base::time::{HumanDuration, Timestamp};

const TABLE: &str = "packages";

/// The default lets all through.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PackageRules {
    /// These need be in no lock file. One that names a version need not be old either.
    #[serde(deserialize_with = "text::items")]
    pub allow: Vec<PackageGlob>,
    #[serde(deserialize_with = "text::items")]
    pub deny: Vec<PackageGlob>,
    #[serde(alias = "min-age")]
    pub min_age: Option<HumanDuration>,
    #[serde(deserialize_with = "text::word", skip_serializing_if = "Option::is_none")]
    pub unlisted: Option<Unlisted>,
    pub offline: Option<bool>,
}

/// What becomes of a package that no lock file and no rule names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Unlisted {
    #[default]
    Allow,
    Ask,
    Deny,
}

/// Why a guest does not get a package.
#[derive(Clone, Debug, PartialEq)]
pub enum Withheld {
    Rule(PackageGlob),
    /// With the reason that its policy gives.
    Organisation(String),
    /// When it was published, if its registry says, and how old it must be.
    TooNew(Option<Timestamp>, HumanDuration),
    Unlisted,
}

impl fmt::Display for Unlisted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["allow", "ask", "deny"][*self as usize])
    }
}

impl fmt::Display for Withheld {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rule(glob) => write!(f, "the rule `deny package {glob}` forbids it"),
            Self::Organisation(veto) => veto.fmt(f),
            Self::TooNew(Some(published), min_age) => {
                write!(f, "it was published at {published}, and a release must be {min_age} old")
            }
            Self::TooNew(None, min_age) => {
                write!(f, "its registry does not say when it was published, and a release must be {min_age} old")
            }
            Self::Unlisted => f.write_str("it is in none of the project's lock files"),
        }
    }
}

impl PackageRules {
    pub fn allowing(allow: Vec<PackageGlob>) -> Self {
        Self { allow, ..Self::default() }
    }

    pub fn denying(deny: Vec<PackageGlob>) -> Self {
        Self { deny, ..Self::default() }
    }

    /// Lays `other` over it.
    pub fn join(&mut self, other: Self) {
        for (list, more) in [(&mut self.allow, other.allow), (&mut self.deny, other.deny)] {
            for glob in more {
                if !list.contains(&glob) {
                    list.push(glob);
                }
            }
        }
        self.min_age = other.min_age.or(self.min_age);
        self.unlisted = other.unlisted.or(self.unlisted);
        self.offline = other.offline.or(self.offline);
    }

    /// Takes from `other` only what is stricter.
    pub fn narrow(&mut self, other: &Self) {
        self.join(Self {
            allow: Vec::new(),
            deny: other.deny.clone(),
            min_age: other.min_age.filter(|span| span.0 > self.effective_min_age()),
            unlisted: other.unlisted.filter(|unlisted| *unlisted > self.unlisted.unwrap_or_default()),
            offline: other.offline.filter(|is_offline| *is_offline),
        });
    }

    fn effective_min_age(&self) -> Duration {
        self.min_age.map_or(Duration::ZERO, |span| span.0)
    }

    /// Whether a release's date matters. Only npm and PyPI give one.
    pub fn needs_dates(&self, ecosystem: Ecosystem) -> bool {
        matches!(ecosystem, Ecosystem::Npm | Ecosystem::Pypi) && !self.effective_min_age().is_zero()
    }

    pub fn is_offline(&self) -> bool {
        self.offline == Some(true)
    }

    pub fn allows(&self, name: &PackageName) -> bool {
        self.allow.iter().any(|glob| glob.has_name(name))
    }

    /// The rule that denies every version of it.
    pub fn denial(&self, name: &PackageName) -> Option<Withheld> {
        self.deny.iter().find(|glob| glob.has_name(name) && !glob.has_version()).cloned().map(Withheld::Rule)
    }

    /// If no lock file has it. apt has no such files. With no `version`, a rule for any one will do.
    pub fn unless_locked(&self, name: &PackageName, version: Option<&Package>) -> Unlisted {
        let is_allowed = version.map_or(self.allows(name), |package| self.allow.iter().any(|glob| glob.has(package)));
        self.unlisted.filter(|_| name.ecosystem != Ecosystem::Apt && !is_allowed).unwrap_or_default()
    }

    /// One line for each.
    pub fn describe(&self) -> Vec<String> {
        [
            text::lines("allow package ", &self.allow),
            text::lines("deny package ", &self.deny),
            text::lines("least age of a release: ", self.min_age),
            text::lines("packages in no lock file: ", self.unlisted),
            text::lines("packages from the cache alone: ", self.offline),
        ]
        .concat()
    }

    /// Makes `document`, which had the `old` ones, have these.
    pub fn write(&self, old: &Self, document: &mut DocumentMut) {
        let list = |globs: &[PackageGlob]| Some(value(Array::from_iter(globs.iter().map(ToString::to_string))));
        for (key, is_new, item) in [
            ("allow", self.allow != old.allow, list(&self.allow)),
            ("deny", self.deny != old.deny, list(&self.deny)),
            ("min_age", self.min_age != old.min_age, self.min_age.map(|span| value(span.to_string()))),
            ("unlisted", self.unlisted != old.unlisted, self.unlisted.map(|word| value(word.to_string()))),
            ("offline", self.offline != old.offline, self.offline.map(value)),
        ] {
            if let Some(item) = item.filter(|_| is_new)
                && let Some(table) = document.entry(TABLE).or_insert_with(table).as_table_like_mut()
            {
                if key.contains('_') {
                    table.remove(&key.replace('_', "-"));
                }
                table.insert(key, item);
            }
        }
    }

    /// Decides on one release, the lock files aside.
    pub fn admit(&self, package: &Package, published: Option<Timestamp>, now: Timestamp) -> Result<(), Withheld> {
        if let Some(glob) = self.deny.iter().find(|glob| glob.has(package)) {
            return Err(Withheld::Rule(glob.clone()));
        }
        let is_old = published.is_some_and(|published| now.since(published) >= self.effective_min_age());
        let is_exempt = || self.allow.iter().any(|glob| glob.has_version() && glob.has(package));
        if self.needs_dates(package.name.ecosystem) && !is_old && !is_exempt() {
            return Err(Withheld::TooNew(published, HumanDuration(self.effective_min_age())));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rules(text: &str) -> PackageRules {
        text::parse_toml(text, "test").unwrap()
    }

    #[test]
    fn a_young_release_needs_an_allow_that_names_a_version_and_a_deny_wins() {
        let policy = rules("min-age = '7d'\nallow = ['npm:a, npm:b@2', 'npm:c@*']\ndeny = ['npm:c@3']");
        let at = |day: u32| format!("2030-01-{day:02}T00:00:00Z").parse::<Timestamp>().unwrap();
        let admits =
            |package: &str, day: Option<u32>| policy.admit(&package.parse().unwrap(), day.map(at), at(10)).is_ok();
        assert!(
            admits("npm:a@1", Some(3))
                && admits("npm:b@2", Some(9))
                && admits("npm:c@1", None)
                && admits("cargo:a@1", None)
        );
        assert!(
            !admits("npm:a@1", Some(4))
                && !admits("npm:a@1", Some(20))
                && !admits("pypi:a@1", None)
                && !admits("npm:c@3", Some(1))
        );
        assert!(PackageRules::default().admit(&"npm:a@1".parse().unwrap(), None, at(1)).is_ok());
    }

    #[test]
    fn narrowing_takes_nothing_that_loosens() {
        let strict = rules("min_age = '7d'\nunlisted = 'ASK'\noffline = true\ndeny = ['apt:a']");
        let loose = rules("min_age = '1d'\nunlisted = 'allow'\noffline = false\nallow = ['npm:*']");
        let mut kept = strict.clone();
        let mut tightened = loose.clone();
        kept.narrow(&loose);
        tightened.narrow(&strict);
        assert_eq!(kept, strict);
        assert_eq!(tightened, PackageRules { allow: loose.allow, ..strict });
    }

    #[test]
    fn a_change_keeps_the_rest_of_the_file() {
        for text in [
            "# mine\n[packages]\nmin-age = '1d'\ndeny = ['npm:a']\n",
            "# mine\npackages = { min-age = '1d', deny = ['npm:a'] }\n",
        ] {
            let mut document = text.parse().unwrap();
            let old = rules("min_age = '1d'\ndeny = ['npm:a']");
            let new = rules("min_age = '2d'\ndeny = ['npm:a']\nallow = ['npm:b']");
            new.write(&old, &mut document);
            let read: std::collections::HashMap<String, PackageRules> =
                text::parse_toml(&document.to_string(), "test").unwrap();
            assert!(read[TABLE] == new && document.to_string().starts_with("# mine"));
        }
    }
}
