//! The names of packages, and patterns for them.

use std::fmt;
use std::str::FromStr;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::Group;
use sbx_base::error::hinted;
use sbx_base::text::fits_glob;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ecosystem {
    Npm,
    Pypi,
    Cargo,
    Apt,
}

/// Such as `npm:left-pad`. It holds nothing that a URL, a header or a shell would act on.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PackageName {
    pub ecosystem: Ecosystem,
    name: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Package {
    pub name: PackageName,
    pub version: String,
}

/// `ECOSYSTEM:NAME[@VERSION]`, in which `*` stands for any text.
#[derive(Clone, Debug, PartialEq)]
pub struct PackageGlob {
    ecosystem: Ecosystem,
    name: String,
    version: Option<String>,
}

impl Ecosystem {
    const ALL: [Self; 4] = [Self::Npm, Self::Pypi, Self::Cargo, Self::Apt];

    pub fn of(group: Group) -> Option<Self> {
        Self::ALL.into_iter().find(|ecosystem| ecosystem.group() == group)
    }

    pub fn group(self) -> Group {
        match self {
            Self::Npm => Group::Npm,
            Self::Pypi => Group::Pypi,
            Self::Cargo => Group::Cargo,
            Self::Apt => Group::Apt,
        }
    }

    /// The one spelling of all that its registry, or one on Windows, takes for the same name.
    fn fold(self, name: &str) -> String {
        let name = name.to_ascii_lowercase();
        match self {
            Self::Pypi => Vec::from_iter(name.split(['-', '_', '.']).filter(|word| !word.is_empty())).join("-"),
            Self::Cargo => name.replace('_', "-"),
            Self::Npm | Self::Apt => name,
        }
    }
}

impl fmt::Display for Ecosystem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.group().name())
    }
}

impl PackageName {
    pub fn new(ecosystem: Ecosystem, name: &str) -> Option<Self> {
        let is_plain = |part: &str| {
            part.contains(|c: char| c.is_ascii_alphanumeric())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.+~".contains(c))
        };
        let scoped =
            name.strip_prefix('@').and_then(|rest| rest.split_once('/')).filter(|_| ecosystem == Ecosystem::Npm);
        let is_valid =
            name.len() <= 214 && scoped.map_or(is_plain(name), |(scope, rest)| is_plain(scope) && is_plain(rest));
        is_valid.then(|| Self {
            ecosystem,
            name: if ecosystem == Ecosystem::Pypi { ecosystem.fold(name) } else { name.into() },
        })
    }

    /// As its registry spells it.
    pub fn as_str(&self) -> &str {
        &self.name
    }

    /// As rules see it.
    pub fn key(&self) -> String {
        self.ecosystem.fold(&self.name)
    }

    pub fn folded(&self) -> Self {
        Self { ecosystem: self.ecosystem, name: self.key() }
    }
}

impl Package {
    pub fn new(name: PackageName, version: &str) -> Option<Self> {
        let is_plain = version.chars().all(|c| c.is_ascii_alphanumeric() || "-_.+~:!".contains(c));
        (is_plain && (1..=256).contains(&version.len())).then(|| Self { name, version: version.into() })
    }
}

impl PackageGlob {
    pub fn has_name(&self, name: &PackageName) -> bool {
        self.ecosystem == name.ecosystem && fits_glob(&self.name, &name.key())
    }

    pub fn has_version(&self) -> bool {
        self.version.is_some()
    }

    pub fn has(&self, package: &Package) -> bool {
        let version = package.version.to_ascii_lowercase();
        // To Python, 1.2 and 1.2.0 are one version.
        let is_same = |glob: &str| {
            self.ecosystem == Ecosystem::Pypi && glob.trim_end_matches(".0") == version.trim_end_matches(".0")
        };
        self.has_name(&package.name) && self.version.iter().all(|glob| fits_glob(glob, &version) || is_same(glob))
    }
}

impl From<&PackageName> for PackageGlob {
    fn from(name: &PackageName) -> Self {
        Self { ecosystem: name.ecosystem, name: name.key(), version: None }
    }
}

impl FromStr for PackageGlob {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let (kind, rest) = text.trim().split_once(':')?;
            let ecosystem =
                Ecosystem::ALL.into_iter().find(|known| known.group().name().eq_ignore_ascii_case(kind.trim()))?;
            let (name, version) = match rest.trim().rsplit_once('@') {
                Some((name, version)) if !name.is_empty() => (name, Some(version.to_ascii_lowercase())),
                _ => (rest.trim(), None),
            };
            let example = PackageName::new(ecosystem, &name.replace('*', "a"))?;
            Package::new(example, &version.as_deref().unwrap_or("*").replace('*', "a"))?;
            Some(Self { ecosystem, name: ecosystem.fold(name), version })
        };
        let hint = "npm, pypi, cargo or apt, and a name, as in npm:left-pad, 'npm:@corp/*' or pypi:requests@2.32.0";
        parse().ok_or_else(|| hinted(format!("`{}` is not a package", text.escape_debug()), hint))
    }
}

impl FromStr for PackageName {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let ecosystem = text.parse::<PackageGlob>()?.ecosystem;
        let name = text.split_once(':').and_then(|(_, name)| Self::new(ecosystem, name.trim()));
        name.ok_or_else(|| {
            hinted(format!("`{}` is not one package's name", text.escape_debug()), "one like npm:left-pad")
        })
    }
}

impl FromStr for Package {
    type Err = anyhow::Error;

    /// With no version, that is empty.
    fn from_str(text: &str) -> Result<Self> {
        match text.parse::<PackageGlob>()?.version.zip(text.rsplit_once('@')) {
            Some((version, (name, _))) => Ok(Self { name: name.parse()?, version }),
            None => Ok(Self { name: text.parse()?, version: String::new() }),
        }
    }
}

impl fmt::Display for PackageGlob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.ecosystem, self.name)?;
        self.version.iter().try_for_each(|version| write!(f, "@{version}"))
    }
}

impl fmt::Display for PackageName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.ecosystem, self.name)
    }
}

impl fmt::Display for Package {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}{}", self.name, if self.version.is_empty() { "" } else { "@" }, self.version)
    }
}

sbx_base::serde_as_text!(PackageGlob);
sbx_base::serde_as_text!(PackageName);

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn has(glob: &str, package: &str) -> bool {
        glob.parse::<PackageGlob>().unwrap().has(&package.parse().unwrap())
    }

    #[test]
    fn a_pattern_covers_each_spelling_of_its_name_and_no_other() {
        assert!(has(" PyPI:Zope.Event ", "pypi:zope_event@1") && has("cargo:serde_json", "cargo:Serde-Json@1"));
        assert!(
            has("npm:@corp/*", "npm:@corp/a@1")
                && has("npm:@corp/a@1.*", "npm:@corp/a@1.2")
                && has("apt:g++", "apt:g++@4:1~a")
        );
        assert!(
            !has("npm:a", "pypi:a@1")
                && !has("npm:a_b", "npm:a-b@1")
                && !has("npm:a@1", "npm:a@10")
                && !has("npm:a", "npm:@b/a@1")
        );
        assert!(has("pypi:a@1.2", "pypi:a@1.2.0") && !has("pypi:a@1.2", "pypi:a@1.20"));
        for text in ["left-pad", "gem:a", "npm:", "npm:a b", "npm:a@", "pypi:@a/b", "npm:..", "npm:a@'", "npm:a/b"] {
            assert!(text.parse::<PackageGlob>().is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(sbx_testing::seeded(2000))]

        #[test]
        fn what_parses_is_written_as_it_is_read(text in r"(npm|PYPI|cargo|apt):[@aB*/._ -]{0,8}(@[1*.:]{0,3})?") {
            if let Ok(glob) = text.parse::<PackageGlob>() {
                prop_assert_eq!(glob.to_string().parse::<PackageGlob>().unwrap(), glob);
            }
            if let Ok(name) = text.parse::<PackageName>() {
                prop_assert!(PackageGlob::from(&name).has_name(&name));
            }
        }
    }
}
