//! What npm, pnpm and Yarn post to ask for security advisories, reduced to packages' names and versions.

use serde::{Deserialize, Serialize};
use serde_json::json;
use std::collections::BTreeMap;

/// From the registry's root. npm and later Yarns use the first, and pnpm and Yarn 1 the others.
pub const PATHS: [&str; 3] =
    ["-/npm/v1/security/advisories/bulk", "-/npm/v1/security/audits", "-/npm/v1/security/audits/quick"];

const MAX_BODY: usize = 8 << 20;
/// Names, versions and ranges, all counted. A tree of 5,000 packages has about 40,000.
const MAX_WORDS: usize = 200_000;
const MAX_NAME: usize = 214;
const MAX_VERSION: usize = 128;

/// The versions of each package.
type Bulk = BTreeMap<String, Vec<String>>;

/// The project, or one of its packages. Other fields, such as hashes and URLs, are not read, and so not sent.
#[derive(Deserialize, Serialize)]
struct Tree {
    #[serde(skip_serializing_if = "Option::is_none")]
    version: Option<String>,
    #[serde(default)]
    dev: bool,
    #[serde(default)]
    requires: BTreeMap<String, Option<String>>,
    #[serde(default)]
    dependencies: BTreeMap<String, Tree>,
}

/// pnpm names a workspace's project by its folder, so this is wider than what a registry takes.
fn is_name(text: &str) -> bool {
    (1..=MAX_NAME).contains(&text.len()) && text.chars().all(|c| c.is_ascii_alphanumeric() || "@/._~+- ".contains(c))
}

fn is_version(text: &str) -> bool {
    text.len() <= MAX_VERSION && semver::Version::parse(text).is_ok()
}

fn is_range(text: &str) -> bool {
    text.len() <= MAX_VERSION && text.chars().all(|c| c.is_ascii_alphanumeric() || " .+-^~<>=|*".contains(c))
}

impl Tree {
    /// Drops each version or range that is something else, such as a git URL: no advisory is about that.
    /// Returns the number of words left, or `None` if a name is not one, since to drop that could hide an advisory.
    fn reduce(&mut self) -> Option<usize> {
        self.version.take_if(|version| !is_version(version));
        for range in self.requires.values_mut().filter(|range| !range.as_deref().is_some_and(is_range)) {
            *range = Some("*".into());
        }
        if !self.requires.keys().chain(self.dependencies.keys()).all(|name| is_name(name)) {
            return None;
        }
        let below: usize = self.dependencies.values_mut().map(Self::reduce).sum::<Option<_>>()?;
        Some(2 + 2 * self.requires.len() + below)
    }
}

fn reduce_bulk(mut bulk: Bulk) -> Option<Vec<u8>> {
    for versions in bulk.values_mut() {
        versions.retain(|version| is_version(version));
    }
    let words: usize = bulk.values().map(|versions| 1 + versions.len()).sum();
    if words > MAX_WORDS || !bulk.keys().all(|name| is_name(name)) {
        return None;
    }
    bulk.retain(|_, versions| !versions.is_empty());
    serde_json::to_vec(&bulk).ok()
}

fn reduce_tree(body: &[u8]) -> Option<Vec<u8>> {
    #[derive(Deserialize)]
    struct Project {
        name: Option<String>,
        #[serde(rename = "dependencies")]
        _required: serde::de::IgnoredAny,
    }
    let Project { name, .. } = serde_json::from_slice(body).ok()?;
    let mut tree: Tree = serde_json::from_slice(body).ok()?;
    tree.reduce().filter(|words| *words <= MAX_WORDS)?;
    let mut project = serde_json::to_value(tree).ok()?;
    let fields = project.as_object_mut()?;
    fields.extend(name.filter(|name| is_name(name)).map(|name| ("name".into(), name.into())));
    // Every client sends these, empty.
    fields.extend([("install".into(), json!([])), ("remove".into(), json!([])), ("metadata".into(), json!({}))]);
    serde_json::to_vec(&project).ok()
}

/// The JSON to send in place of `body`. `None` if that is not an audit, or is too large.
pub fn reduce(body: &[u8]) -> Option<Vec<u8>> {
    if body.len() > MAX_BODY {
        return None;
    }
    match serde_json::from_slice(body) {
        Ok(bulk) => reduce_bulk(bulk),
        Err(_) => reduce_tree(body),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::Value;

    fn reduced(body: &Value) -> Option<Value> {
        reduce(body.to_string().as_bytes()).map(|json| serde_json::from_slice(&json).unwrap())
    }

    #[test]
    fn a_list_keeps_only_what_are_versions() {
        let body = json!({ "@s/a": ["1.0.0", "2.0.0-rc.1", "the secret"], "b": ["file:../b"] });
        assert_eq!(reduced(&body), Some(json!({ "@s/a": ["1.0.0", "2.0.0-rc.1"] })));
    }

    #[test]
    fn a_tree_loses_all_but_its_names_and_versions() {
        let body = json!({
            "name": "app", "metadata": { "note": "the secret" }, "install": ["the secret"],
            "requires": { "a": "^1.0.0 || 2.x", "b": "git+https://u:token@git.test/b" },
            "dependencies": { "a": { "version": "1.0.0", "dev": true, "integrity": "sha512-c2VjcmV0" } },
        });
        let expected = json!({
            "name": "app", "dev": false, "metadata": {}, "install": [], "remove": [],
            "requires": { "a": "^1.0.0 || 2.x", "b": "*" },
            "dependencies": { "a": { "version": "1.0.0", "dev": true, "requires": {}, "dependencies": {} } },
        });
        assert_eq!(reduced(&body), Some(expected));
    }

    #[test]
    fn anything_else_is_no_audit() {
        let many = |count| Value::from_iter((0..count).map(|n| (format!("p{n}"), json!(["1.0.0"]))));
        let deep = (0..100).fold(json!({}), |tree, _| json!({ "dependencies": { "a": tree } }));
        for body in [
            json!("text"),
            json!({ "notes": "text" }),
            json!({ "KEY=value\n": ["1.0.0"] }),
            json!({ "a".repeat(215): ["1.0.0"] }),
            json!({ "dependencies": { "a": { "dependencies": { "b:c": {} } } } }),
            json!({ "dependencies": {}, "padding": "x".repeat(MAX_BODY) }),
            many(MAX_WORDS / 2 + 1),
            deep,
        ] {
            assert_eq!(reduced(&body), None, "{:.100}", body.to_string());
        }
        assert!(reduced(&many(MAX_WORDS / 2)).is_some());
    }
}
