//! `package.json`, and the lock files that say which package manager wrote them.

use super::Source;
use crate::claim::Strength;
use crate::formats::{self, one_or_many, scalar};
use crate::{Version, VersionReq, quoted};
use anyhow::Result;
use serde_json::Value;

const PACKAGE_MANAGERS: [&str; 4] = ["npm", "pnpm", "yarn", "bun"];

pub fn package_json(source: &mut Source<'_>) -> Result<()> {
    let package = formats::json(&source.text()?)?;
    if let Some(field) = package["packageManager"].as_str() {
        let (name, version) = field.trim().split_once('@').unwrap_or((field, "*"));
        match PACKAGE_MANAGERS.into_iter().find(|known| *known == name) {
            Some(tool) => source.pin(tool, version),
            None => source.note(format_args!("names the package manager {}, which sbx does not know", quoted(name))),
        }
    }
    for tool in ["node", "npm", "pnpm", "yarn"] {
        if let Some(version) = scalar(&package["volta"][tool]) {
            source.pin(tool, &version);
        }
    }
    dev_engine(source, &package["devEngines"]["runtime"], &["node", "bun", "deno"]);
    dev_engine(source, &package["devEngines"]["packageManager"], &PACKAGE_MANAGERS);
    for tool in ["node", "npm", "pnpm", "yarn", "bun"] {
        // Words such as `please-use-yarn` are there to make a package manager fail.
        let range = scalar(&package["engines"][tool]).filter(|range| range.contains(|c: char| c.is_ascii_digit()));
        if let Some(range) = range {
            let is_used = tool == "npm" && source.folder.has("package-lock.json");
            source.claim_parsed(tool, if is_used { Strength::Range } else { Strength::IfUsed }, range.parse());
        }
    }
    Ok(())
}

/// One engine, or a list of those that will do.
fn dev_engine(source: &mut Source<'_>, engines: &Value, known: &[&'static str]) {
    let with_tool = |engine| {
        Some((*known.iter().find(|tool| Value::get(engine, "name").is_some_and(|name| name == **tool))?, engine))
    };
    if let Some((tool, engine)) = one_or_many(engines).iter().find_map(with_tool) {
        source.claim_parsed(tool, Strength::Range, scalar(&engine["version"]).as_deref().unwrap_or("*").parse());
    }
}

/// pnpm installs from a frozen lock file only if that has its own format.
pub fn pnpm_lock(source: &mut Source<'_>) -> Result<()> {
    let head = source.head()?;
    let format = head.lines().find_map(|line| field(line, "lockfileVersion:"));
    let major = match format.map(|format| format.to_string()).as_deref() {
        // Later ones can read it, but ignore the `pnpm` settings in `package.json`.
        Some("9" | "9.0") => 10,
        Some("6" | "6.0" | "6.1") => 8,
        Some("5.4") => 7,
        Some("5.3") => 6,
        _ => return Ok(()),
    };
    source.claim("pnpm", Strength::Hint, VersionReq::series(&major.into()));
    Ok(())
}

pub fn yarn_lock(source: &mut Source<'_>) -> Result<()> {
    let head = source.head()?;
    let metadata = head.split_once("__metadata:").map(|(_, rest)| rest);
    let format = metadata.and_then(|metadata| metadata.lines().find_map(|line| field(line, "version:")));
    let major = match format.map(|format| format.major()) {
        Some(..=4) => 2,
        Some(5 | 6) => 3,
        Some(7..) => 4,
        None if source.folder.has(".yarnrc.yml") && !head.contains("yarn lockfile v1") => 4,
        None => 1,
    };
    source.claim("yarn", Strength::Hint, VersionReq::series(&major.into()));
    Ok(())
}

fn field(line: &str, key: &str) -> Option<Version> {
    line.trim().strip_prefix(key)?.trim().trim_matches(['\'', '"']).parse().ok()
}
