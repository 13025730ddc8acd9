//! `policy.toml`: the user's rules, for all sandboxes or for one.

use crate::{Entry, Preset, Target};
use anyhow::{Context, Result, ensure};
use sbx_base::{text, versioned_file};
use sbx_net::{Method, PathGlob};
use sbx_packages::{PackageGlob, PackageRules};
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use std::path::Path;
use toml_edit::{Array, ArrayOfTables, DocumentMut, Item, Table, value};

const VERSION: u32 = 1;
/// Each request is compared with every rule.
const MAX_RULES: usize = 20_000;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PolicyFile {
    version: Option<u32>,
    pub preset: Option<Preset>,
    #[serde(deserialize_with = "text::word")]
    pub inspect: Option<Inspect>,
    /// Refuse the request fields that make the agent's provider fetch a URL.
    #[serde(alias = "refuse-fetching")]
    pub refuse_fetching: bool,
    /// Refuse the intercepted requests that carry something shaped like a private key or a token.
    #[serde(alias = "refuse-credentials")]
    pub refuse_credentials: bool,
    pub packages: PackageRules,
    #[serde(rename = "rule", deserialize_with = "PolicyFile::rules")]
    pub entries: Vec<Entry>,
}

/// Whose TLS the proxy intercepts.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Inspect {
    Needed,
    All,
}

/// It is checked while it is read, so that the error has its line.
#[derive(Deserialize)]
#[serde(try_from = "Entry")]
struct Checked(Entry);

impl TryFrom<Entry> for Checked {
    type Error = String;

    fn try_from(entry: Entry) -> Result<Self, String> {
        entry.check().map(|()| Self(entry)).map_err(|error| sbx_base::error::with_hint(&error))
    }
}

fn to_table(entry: &Entry) -> Table {
    let mut table = Table::new();
    table["effect"] = value(entry.effect.to_string());
    table["network"] = value(entry.network.to_string());
    let methods = Array::from_iter(entry.methods.iter().map(Method::to_string));
    for (key, list) in [("methods", methods), ("paths", entry.paths.iter().map(PathGlob::to_string).collect())] {
        if !list.is_empty() {
            table[key] = value(list);
        }
    }
    if entry.read_only {
        table["read_only"] = value(true);
    }
    if entry.private {
        table["private"] = value(true);
    }
    table.extend(entry.expires.map(|moment| ("expires", value(moment.to_string()))));
    table.extend(entry.handler.as_ref().map(|handler| ("handler", value(handler.to_string()))));
    table
}

impl From<Vec<Entry>> for PolicyFile {
    fn from(entries: Vec<Entry>) -> Self {
        Self { entries, ..Self::default() }
    }
}

impl PolicyFile {
    /// Reads `[[rule]]` tables.
    pub fn rules<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<Entry>, D::Error> {
        match Vec::<Checked>::deserialize(input)? {
            all if all.len() > MAX_RULES => Err(Error::custom(format!("a file may hold {MAX_RULES} rules"))),
            all => Ok(all.into_iter().map(|Checked(entry)| entry).collect()),
        }
    }

    /// A missing file has no rules.
    pub fn load(path: &Path) -> Result<Self> {
        Self::parse(&text::read(path)?.unwrap_or_default(), path)
    }

    /// `--policy`: a preset, or else a file.
    pub fn named(name: &str, folder: &Path) -> Result<Self> {
        match (name.parse(), folder.join(name)) {
            (Ok(preset), _) => Ok(Self { preset: Some(preset), ..Self::default() }),
            (Err(_), path) if path.exists() => Self::load(&path),
            (Err(error), _) => Err(error.context("--policy names no file")),
        }
    }

    /// Lays `other` over it.
    pub fn join(&mut self, other: Self) {
        self.preset = other.preset.or(self.preset.take());
        self.inspect = other.inspect.or(self.inspect);
        self.refuse_fetching |= other.refuse_fetching;
        self.refuse_credentials |= other.refuse_credentials;
        self.packages.join(other.packages);
        self.entries.extend(other.entries);
    }

    fn parse(content: &str, path: &Path) -> Result<Self> {
        versioned_file::parse_toml(content, path, VERSION)
    }

    /// Changes the file in place, keeping the user's comments.
    fn edit<T>(path: &Path, change: impl FnOnce(Self, &mut DocumentMut) -> Result<T>) -> Result<T> {
        let _lock = versioned_file::lock_folder(path.parent().context("a policy file needs a folder")?, || ())?;
        let content = text::read(path)?.unwrap_or_default();
        let file = Self::parse(&content, path)?;
        let mut document = content.parse::<DocumentMut>()?;
        if file.version.is_none() {
            document["version"] = value(i64::from(VERSION));
        }
        let result = change(file, &mut document)?;
        versioned_file::write(path, document.to_string().as_bytes())?;
        Ok(result)
    }

    pub fn set_preset(path: &Path, preset: &Preset) -> Result<()> {
        Self { preset: Some(preset.clone()), ..Self::default() }.merge_into(path)
    }

    pub fn add(path: &Path, entries: &[Entry]) -> Result<()> {
        Self::from(entries.to_vec()).merge_into(path)
    }

    /// Adds what the file lacks. A rule that it has already gets the new expiry, and expired ones go.
    pub fn merge_into(&self, path: &Path) -> Result<()> {
        self.replace_in(path, &[])
    }

    /// The same, and in that one write the rules about the `removed` go.
    pub fn replace_in(&self, path: &Path, removed: &[Target]) -> Result<()> {
        self.entries.iter().try_for_each(Entry::check)?;
        if removed.is_empty() && *self == (Self { version: self.version, ..Self::default() }) {
            return Ok(());
        }
        Self::edit(path, |file, document| {
            document.extend(self.preset.as_ref().map(|preset| ("preset", value(preset.to_string()))));
            document.extend(
                self.inspect.map(|which| ("inspect", value(if which == Inspect::All { "all" } else { "needed" }))),
            );
            for (key, is_new) in [
                ("refuse_fetching", self.refuse_fetching && !file.refuse_fetching),
                ("refuse_credentials", self.refuse_credentials && !file.refuse_credentials),
            ] {
                if is_new {
                    // The file may have it under its other spelling, and could not be read with both.
                    document.remove(&key.replace('_', "-"));
                    document[key] = value(true);
                }
            }
            let mut packages = file.packages.clone();
            packages.join(self.packages.clone());
            packages.write(&file.packages, document);
            let is_renewed = |old: &Entry| {
                // A lasting rule is not cut short by a passing one.
                old.expires.is_some()
                    && self.entries.iter().any(|new| Entry { expires: new.expires, ..old.clone() } == *new)
            };
            let stays = |old: &Entry| !old.has_expired() && !is_renewed(old) && !removed.contains(&old.network);
            let keeps = Vec::from_iter(file.entries.iter().map(stays));
            let mut present =
                Vec::from_iter(file.entries.iter().zip(&keeps).filter(|(_, keep)| **keep).map(|(old, _)| old));
            let tables = rule_tables(document)?;
            let mut keeps = keeps.into_iter();
            tables.retain(|_| keeps.next().unwrap_or(true));
            for entry in &self.entries {
                if !present.contains(&entry) {
                    tables.push(to_table(entry));
                    present.push(entry);
                }
            }
            ensure!(tables.len() <= MAX_RULES, "a file may hold {MAX_RULES} rules");
            Ok(())
        })
    }

    /// Says whether there was a rule about just these packages.
    pub fn remove_packages(path: &Path, glob: &PackageGlob) -> Result<bool> {
        Self::edit(path, |file, document| {
            let mut kept = file.packages.clone();
            kept.allow.retain(|known| known != glob);
            kept.deny.retain(|known| known != glob);
            kept.write(&file.packages, document);
            Ok(kept != file.packages)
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
    use crate::Effect;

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
    fn a_setting_that_is_spelled_with_a_dash_is_not_written_twice() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("policy.toml");
        for before in ["", "refuse-credentials = false\n", "refuse-credentials = true\n", "refuse-fetching = false\n"] {
            std::fs::write(&path, before).unwrap();
            PolicyFile { refuse_credentials: true, refuse_fetching: true, ..PolicyFile::default() }
                .merge_into(&path)
                .unwrap();
            let after = PolicyFile::load(&path).unwrap();
            assert!(after.refuse_credentials && after.refuse_fetching, "{before}");
        }
    }

    #[test]
    fn a_mistake_is_an_error_with_its_line() {
        for mistake in ["netwrok = 'a.test'", "network = 'a b'", "expires = 'soon'", "handler = 'http://a.test'"] {
            let error =
                PolicyFile::parse(&format!("[[rule]]\neffect = 'deny'\n{mistake}\n"), Path::new("p")).unwrap_err();
            assert!(sbx_base::error::causes(&error).starts_with("p, line 3"), "{error:#}");
        }
    }
}
