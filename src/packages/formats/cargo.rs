//! A sparse index's listing of a crate: a line of JSON for each version.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Deserializer, Map, Value};

use super::listing::{Listing, Page, Release};
use crate::{Digest, Ecosystem, PackageName};

#[derive(Deserialize)]
struct Line {
    vers: String,
    cksum: String,
    #[serde(default)]
    deps: Vec<Dependency>,
    pubtime: Option<String>,
}

#[derive(Deserialize)]
struct Dependency {
    name: String,
    /// Its true name, if it is used under another.
    package: Option<String>,
    kind: Option<String>,
}

pub fn parse(text: &[u8]) -> Result<Listing> {
    let mut releases = Vec::new();
    let mut needs = BTreeSet::new();
    for line in Deserializer::from_slice(text).into_iter() {
        let Line { vers, cksum, deps, pubtime } = line?;
        let used = deps.into_iter().filter(|it| it.kind.as_deref() != Some("dev"));
        needs.extend(used.filter_map(|it| PackageName::new(Ecosystem::Cargo, &it.package.unwrap_or(it.name))));
        let digest = Digest::from_hex("sha256", &cksum);
        let published = pubtime.and_then(|time| time.parse().ok());
        releases.push(Release { version: vers, digest, published, ..Release::default() });
    }
    Ok(Listing { releases, needs: needs.into_iter().collect() })
}

/// Cargo passes over a yanked version, unless its lock file has it.
pub fn withhold(text: &[u8], reasons: &BTreeMap<&str, &str>) -> Result<Page> {
    let mut page = Page { content_type: "text/plain".into(), text: Vec::new() };
    for line in Deserializer::from_slice(text).into_iter() {
        let mut line: Map<String, Value> = line?;
        if line.get("vers").and_then(Value::as_str).is_some_and(|version| reasons.contains_key(version)) {
            line.insert("yanked".into(), true.into());
        }
        page.text.extend([serde_json::to_vec(&line)?, b"\n".into()].concat());
    }
    Ok(page)
}
