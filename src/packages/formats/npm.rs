//! npm's listing of a package. Only what the registry itself fills in counts: a publisher's text may hold any URL.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use serde::Deserialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use super::listing::{Listing, Page, Release};
use crate::{Digest, Ecosystem, PackageName};

/// It has no dates.
pub const BRIEF: &str = "application/vnd.npm.install-v1+json; q=1.0, application/json; q=0.8, */*";

type Fields<'a> = BTreeMap<String, &'a RawValue>;

#[derive(Deserialize)]
struct Packument<'a> {
    /// A package that was withdrawn has none.
    #[serde(borrow)]
    versions: Option<BTreeMap<String, Version<'a>>>,
    #[serde(default)]
    time: Value,
}

/// Old releases have lists and strings where these should be.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Version<'a> {
    #[serde(default)]
    dist: Value,
    #[serde(borrow)]
    dependencies: Option<&'a RawValue>,
    optional_dependencies: Option<&'a RawValue>,
    peer_dependencies: Option<&'a RawValue>,
}

/// The package that a dependency stands for, which is another one if it is written as `npm:NAME@RANGE`.
pub fn target<'a>(name: &'a str, range: &'a str) -> &'a str {
    range
        .strip_prefix("npm:")
        .map_or(name, |alias| alias.rsplit_once('@').map(|parts| parts.0).filter(|it| !it.is_empty()).unwrap_or(alias))
}

pub fn parse(text: &[u8]) -> Result<Listing> {
    anyhow::ensure!(text.trim_ascii_start().starts_with(b"{"), "it is not a JSON object");
    let Packument { versions, time } = serde_json::from_slice(text)?;
    let mut needs = BTreeSet::new();
    anyhow::ensure!(versions.is_some() || time.is_object(), "it has no versions");
    let release = |(version, it): (String, Version<'_>)| {
        for list in [it.dependencies, it.optional_dependencies, it.peer_dependencies].into_iter().flatten() {
            let list: BTreeMap<&str, &str> = serde_json::from_str(list.get()).unwrap_or_default();
            needs.extend(
                list.into_iter().filter_map(|(name, range)| PackageName::new(Ecosystem::Npm, target(name, range))),
            );
        }
        let [tarball, integrity, shasum] =
            ["tarball", "integrity", "shasum"].map(|key| it.dist[key].as_str().unwrap_or_default());
        let digest = Digest::from_integrity(integrity).or_else(|| Digest::from_hex("sha1", shasum));
        let published = time[&version].as_str().and_then(|time| time.parse().ok());
        Release { version, url: tarball.into(), digest, metadata: None, published }
    };
    Ok(Listing { releases: versions.into_iter().flatten().map(release).collect(), needs: needs.into_iter().collect() })
}

/// npm picks a restricted version only if no other fits, and then shows the message. A tag goes to the version before.
pub fn withhold(text: &[u8], reasons: &BTreeMap<&str, &str>) -> Result<Page> {
    let mut all: Fields<'_> = serde_json::from_slice(text)?;
    let field = |name: &str| all.get(name).map_or("{}", |value| value.get());
    let (restricted, kept): (Fields<'_>, Fields<'_>) = serde_json::from_str::<Fields<'_>>(field("versions"))?
        .into_iter()
        .partition(|(version, _)| reasons.contains_key(&**version));
    let mut tags: BTreeMap<String, String> = serde_json::from_str(field("dist-tags")).unwrap_or_default();
    let ordered = BTreeSet::from_iter(kept.keys().filter_map(|version| semver::Version::parse(version).ok()));
    for (_, version) in tags.iter_mut().filter(|(_, version)| reasons.contains_key(version.as_str())).take(1000) {
        if let Ok(tagged) = semver::Version::parse(version)
            && let Some(older) =
                ordered.range(..&tagged).rev().find(|older| older.pre.is_empty() == tagged.pre.is_empty())
        {
            *version = older.to_string();
        }
    }
    let mut newest = Vec::from_iter(reasons.iter());
    newest.sort_by_cached_key(|(version, _)| std::cmp::Reverse(semver::Version::parse(version).ok()));
    let message = Vec::from_iter(newest.iter().take(5).map(|(_, reason)| **reason)).join("\n");
    let restrictions = json!({ "message": message, "versions": restricted });
    let changed = [
        ("versions", to_raw_value(&kept)?),
        ("dist-tags", to_raw_value(&tags)?),
        ("policyRestrictions", to_raw_value(&restrictions)?),
    ];
    all.extend(changed.iter().map(|(name, value)| (name.to_string(), &**value)));
    Ok(Page { content_type: "application/json".into(), text: serde_json::to_vec(&all)? })
}
