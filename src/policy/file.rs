//! `policy.toml`: the user's rules, for all sandboxes or for one.

use super::{Destination, Effect, Group, Host, Method, PathGlob, Pattern, Reach, Rule, Target};
use crate::{stored, text};
use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use std::path::Path;
use toml_edit::{Array, ArrayOfTables, DocumentMut, Item, Table, value};
use url::Url;

const VERSION: u32 = 1;

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PolicyFile {
    version: Option<u32>,
    pub preset: Option<String>,
    #[serde(rename = "rule")]
    pub entries: Vec<Entry>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entry {
    pub effect: Effect,
    pub network: Target,
    #[serde(default)]
    pub methods: Vec<Method>,
    #[serde(default)]
    pub paths: Vec<PathGlob>,
    /// The name may resolve to a private address.
    #[serde(default)]
    pub private: bool,
}

impl Entry {
    pub fn new(effect: Effect, network: Target) -> Self {
        Self { effect, network, methods: Vec::new(), paths: Vec::new(), private: false }
    }

    /// The rules that this stands for, given the addresses of each registry.
    pub fn rules(&self, origin: &str, registries: &dyn Fn(Group) -> Vec<Url>) -> Vec<Rule> {
        let rule = |hosts: Pattern, private: bool, origin: String| Rule {
            effect: self.effect,
            reach: hosts.written_reach().max(if private { Reach::Private } else { Reach::Public }),
            hosts,
            methods: self.methods.clone(),
            paths: self.paths.clone(),
            origin,
        };
        let for_registry = |url: &Url| {
            let mut destination = Destination::of_url(url)?;
            if matches!(destination.host, Host::Address(address) if address.is_loopback()) {
                destination.host = Host::GUEST_NAME_FOR_HOST.parse().ok()?;
            }
            let mut rule = rule(destination.into(), true, format!("{origin}, {}", self.network));
            if rule.paths.is_empty() {
                rule.paths.push(PathGlob::below(url.path())?);
            }
            if rule.methods.is_empty() && self.effect == Effect::Allow {
                rule.methods = Method::DOWNLOAD.into();
            }
            Some(rule)
        };
        match &self.network {
            Target::Pattern(hosts) => vec![rule(hosts.clone(), self.private, origin.into())],
            Target::Group(group) => registries(*group).iter().filter_map(for_registry).collect(),
        }
    }

    fn to_table(&self) -> Table {
        let mut table = Table::new();
        table["effect"] = value(self.effect.to_string());
        table["network"] = value(self.network.to_string());
        let methods = Array::from_iter(self.methods.iter().map(Method::to_string));
        for (key, list) in [("methods", methods), ("paths", self.paths.iter().map(PathGlob::to_string).collect())] {
            if !list.is_empty() {
                table[key] = value(list);
            }
        }
        if self.private {
            table["private"] = value(true);
        }
        table
    }
}

impl PolicyFile {
    /// A missing file has no rules.
    pub fn load(path: &Path) -> Result<Self> {
        Self::parse(&text::read(path)?.unwrap_or_default(), path)
    }

    fn parse(content: &str, path: &Path) -> Result<Self> {
        stored::parse_toml(content, path, VERSION)
    }

    /// Changes the file in place, keeping the user's comments.
    fn edit<T>(path: &Path, change: impl FnOnce(Self, &mut DocumentMut) -> Result<T>) -> Result<T> {
        let _lock = stored::lock_folder(path.parent().context("a policy file needs a folder")?, || ())?;
        let content = text::read(path)?.unwrap_or_default();
        let (file, mut document) = (Self::parse(&content, path)?, content.parse::<DocumentMut>()?);
        if file.version.is_none() {
            document["version"] = value(i64::from(VERSION));
        }
        let result = change(file, &mut document)?;
        stored::write(path, document.to_string().as_bytes())?;
        Ok(result)
    }

    pub fn set_preset(path: &Path, preset: &str) -> Result<()> {
        Self::edit(path, |_, document| {
            document["preset"] = value(preset);
            Ok(())
        })
    }

    /// Adds those of `entries` that are not there yet.
    pub fn add(path: &Path, entries: &[Entry]) -> Result<()> {
        Self::edit(path, |mut file, document| {
            let tables = rule_tables(document)?;
            for entry in entries {
                if !file.entries.contains(entry) {
                    tables.push(entry.to_table());
                    file.entries.push(entry.clone());
                }
            }
            Ok(())
        })
    }

    /// Removes every rule about `network`, and says how many there were.
    pub fn remove(path: &Path, network: &Target) -> Result<usize> {
        Self::edit(path, |file, document| {
            let mut keep = file.entries.iter().map(|entry| entry.network != *network);
            let tables = rule_tables(document)?;
            tables.retain(|_| keep.next().unwrap_or(true));
            Ok(file.entries.len() - tables.len())
        })
    }
}

/// The rules as `[[rule]]` tables, however the user wrote them.
fn rule_tables(document: &mut DocumentMut) -> Result<&mut ArrayOfTables> {
    let item = document.entry("rule").or_insert(Item::ArrayOfTables(ArrayOfTables::new()));
    let is_empty = item.as_array().is_some_and(Array::is_empty);
    let tables = std::mem::take(item).into_array_of_tables();
    ensure!(is_empty || tables.is_ok(), "`rule` must be a list of tables");
    *item = Item::ArrayOfTables(tables.unwrap_or_default());
    item.as_array_of_tables_mut().context("`rule` must be a list of tables")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn editing_keeps_comments_and_reads_a_file_saved_on_windows() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("policy.toml");
        std::fs::write(&path, "\u{feff}# why\r\n[[rule]]\r\neffect = 'deny'\r\n\r\nnetwork = ' A.test '\r\n").unwrap();
        let entry = |effect, network: &str| Entry::new(effect, network.parse().unwrap());
        let narrow = Entry { methods: Method::DOWNLOAD.into(), private: true, ..entry(Effect::Allow, "b.test") };
        PolicyFile::add(&path, &[narrow.clone(), narrow.clone(), entry(Effect::Allow, "@npm")]).unwrap();
        assert_eq!(PolicyFile::remove(&path, &"@NPM".parse().unwrap()).unwrap(), 1);
        assert_eq!(PolicyFile::load(&path).unwrap().entries, [entry(Effect::Deny, "a.test"), narrow]);
        assert!(std::fs::read_to_string(&path).unwrap().contains("# why"));
    }

    #[test]
    fn a_mistake_is_an_error_with_its_line() {
        for mistake in ["netwrok = 'a.test'", "network = 'a b'"] {
            let error =
                PolicyFile::parse(&format!("[[rule]]\neffect = 'deny'\n{mistake}\n"), Path::new("p")).unwrap_err();
            assert!(crate::error::causes(&error).starts_with("p, line 3"), "{error:#}");
        }
    }
}
