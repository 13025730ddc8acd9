//! The packages in Debian's index, and the dependency closure of a list of them.

use super::stanza::Stanza;
use crate::download::Expected;
use anyhow::{Context, Result};
use debversion::Version;
use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use url::Url;

#[derive(Clone, Copy)]
pub struct Package<'a> {
    pub name: &'a str,
    pub fields: Stanza<'a>,
    archive: &'a Url,
}

impl<'a> Package<'a> {
    pub fn url(&self) -> Result<Url> {
        Ok(self.archive.join(self.fields.get("Filename"))?)
    }

    pub fn expected(&self) -> Expected {
        Expected { sha256: self.fields.get("SHA256").into(), size: self.fields.get("Size").parse().unwrap_or(0) }
    }

    /// Each requirement as its alternatives. Versions are left out: a stable suite's newest agree.
    pub fn relations(&self, field: &str) -> impl Iterator<Item = Vec<&'a str>> + use<'a> {
        let name = |relation: &'a str| relation.trim().split([' ', ':', '(']).next().unwrap_or_default();
        let listed = self.fields.get(field).split(',').filter(|relation| !relation.trim().is_empty());
        listed.map(move |relation| relation.split('|').map(name).collect())
    }

    fn version(&self) -> Option<Version> {
        self.fields.get("Version").parse().ok()
    }
}

pub struct Catalogue<'a>(HashMap<&'a str, Package<'a>>);

impl<'a> Catalogue<'a> {
    /// The newest version of each package in any of the `Packages` files.
    pub fn new(indexes: impl Iterator<Item = (&'a Url, &'a str)>) -> Self {
        let mut newest: HashMap<&str, Package> = HashMap::new();
        for (archive, text) in indexes {
            for fields in Stanza::all(text) {
                let package = Package { name: fields.get("Package"), fields, archive };
                if newest.get(package.name).is_none_or(|known| known.version() < package.version()) {
                    newest.insert(package.name, package);
                }
            }
        }
        Self(newest)
    }

    pub fn get(&self, name: &str) -> Result<Package<'a>> {
        self.0.get(name).copied().with_context(|| format!("the Debian mirror has no package {name}"))
    }

    /// What every Debian system has.
    pub fn required(&self) -> impl Iterator<Item = &'a str> {
        self.0.values().filter(|package| package.fields.get("Priority") == "required").map(|package| package.name)
    }

    /// `wanted` and all that it depends on, by name, but for `unwanted` and what only that depends on.
    pub fn closure(&self, wanted: impl Iterator<Item = &'a str>, unwanted: &[&'a str]) -> Result<Vec<Package<'a>>> {
        let mut wanted: Vec<&str> = wanted.collect();
        wanted.sort_unstable();
        let mut needs: VecDeque<Vec<&str>> = wanted.into_iter().map(|name| vec![name]).collect();
        let mut chosen = BTreeMap::new();
        let mut met: HashSet<&str> = unwanted.iter().copied().collect();
        while let Some(alternatives) = needs.pop_front() {
            if alternatives.iter().any(|name| met.contains(name)) {
                continue;
            }
            let real = alternatives.iter().find_map(|name| self.0.get(name).copied());
            let package = real.or_else(|| self.provider(&alternatives));
            let package = package.with_context(|| format!("the Debian mirror has no package {}", alternatives[0]))?;
            met.extend(package.relations("Provides").flatten().chain([package.name]));
            for need in package.relations("Pre-Depends").chain(package.relations("Depends")) {
                // A choice waits its turn, since something that has no alternative may settle it.
                if need.len() == 1 && self.0.contains_key(need[0]) {
                    needs.push_front(need);
                } else {
                    needs.push_back(need);
                }
            }
            chosen.insert(package.name, package);
        }
        Ok(chosen.into_values().collect())
    }

    fn provider(&self, names: &[&str]) -> Option<Package<'a>> {
        let provides = |package: &&Package| package.relations("Provides").flatten().any(|name| names.contains(&name));
        self.0.values().filter(provides).min_by_key(|package| package.name).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAIN: &str = "Package: app\nVersion: 1.0-1\nPre-Depends: lib (>= 2)\nDepends: big | small, awk, perl:any\n\n\
        Package: lib\nVersion: 2.9\n\nPackage: big\nVersion: 1\n\nPackage: small\nVersion: 1\n\n\
        Package: perl\nVersion: 1:5\nDepends: small, app\n\nPackage: mawk\nVersion: 1\nProvides: awk\n";
    const SECURITY: &str = "Package: lib\nVersion: 2.10\n\nPackage: perl\nVersion: 6\n";

    #[test]
    fn closure_takes_the_newest_and_no_more_than_it_needs() {
        let url: Url = "http://mirror.test/".parse().unwrap();
        let catalogue = Catalogue::new([(&url, MAIN), (&url, SECURITY)].into_iter());
        let chosen = catalogue.closure(["app"].into_iter(), &[]).unwrap();
        let chosen: Vec<_> = chosen.iter().map(|package| (package.name, package.fields.get("Version"))).collect();
        assert_eq!(chosen, [("app", "1.0-1"), ("lib", "2.10"), ("mawk", "1"), ("perl", "1:5"), ("small", "1")]);
        assert!(catalogue.closure(["absent"].into_iter(), &[]).is_err());
    }

    #[test]
    fn an_unwanted_package_brings_in_nothing() {
        let url: Url = "http://mirror.test/".parse().unwrap();
        let catalogue = Catalogue::new([(&url, MAIN)].into_iter());
        let chosen = catalogue.closure(["perl"].into_iter(), &["app"]).unwrap();
        assert_eq!(Vec::from_iter(chosen.iter().map(|package| package.name)), ["perl", "small"]);
    }
}
