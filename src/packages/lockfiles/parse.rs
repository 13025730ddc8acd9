//! Reads the names of the packages out of each kind of lock file.

use crate::Ecosystem::{self, Cargo, Npm, Pypi};
use crate::PackageName;
use crate::formats::npm;
use crate::formats::pypi::requirement;
use serde_json::Value;
use std::path::Path;

type Reader = fn(&str) -> Vec<PackageName>;

fn named<'a>(ecosystem: Ecosystem, names: impl IntoIterator<Item = &'a str>) -> Vec<PackageName> {
    names.into_iter().filter_map(|name| PackageName::new(ecosystem, name)).map(|name| name.folded()).collect()
}

fn npm_lock(text: &str) -> Vec<PackageName> {
    fn collect<'a>(lock: &'a Value, names: &mut Vec<&'a str>) {
        for (path, it) in lock["packages"].as_object().into_iter().flatten().filter(|(_, it)| it["link"] != true) {
            names.extend(path.rsplit_once("node_modules/").map(|(_, name)| it["name"].as_str().unwrap_or(name)));
        }
        for (name, it) in lock["dependencies"].as_object().into_iter().flatten() {
            names.push(npm::target(name, it["version"].as_str().unwrap_or_default()));
            collect(it, names);
        }
    }
    let lock = serde_json::from_str(text).unwrap_or_default();
    let mut names = Vec::new();
    collect(&lock, &mut names);
    named(Npm, names)
}

/// The name in `NAME@RANGE`, where the range may name another package, or a folder.
fn specified(text: &str) -> Option<&str> {
    let text = text.trim_matches([' ', '"', '\'', '/', ':']);
    let (name, range) = text.split_at(text.get(1..)?.find('@')? + 1);
    let is_local = ["@workspace:", "@link:", "@file:", "@portal:"].iter().any(|start| range.starts_with(start));
    let is_alias = range.strip_prefix("@npm:").is_some_and(|rest| rest.get(1..).is_some_and(|rest| rest.contains('@')));
    (!is_local).then(|| if is_alias { npm::target(name, &range[1..]) } else { name })
}

/// Yarn's and pnpm's have a line for each package, with so many spaces before it.
fn headings(text: &str, indent: usize) -> Vec<PackageName> {
    let is_heading =
        |line: &&str| line.len() - line.trim_start().len() == indent && !line.trim_start().starts_with('#');
    named(Npm, text.lines().filter(is_heading).filter_map(|line| specified(line.split(',').next()?)))
}

fn bun_lock(text: &str) -> Vec<PackageName> {
    named(Npm, text.lines().filter_map(|line| specified(line.split_once(": [\"")?.1.split('"').next()?)))
}

/// The project's own packages are in these too, but are on no registry, where anyone could take their names.
fn toml_lock(ecosystem: Ecosystem, text: &str) -> Vec<PackageName> {
    let lock: Value = toml::from_str(text).unwrap_or_default();
    let is_fetched = |it: &&Value| match ecosystem {
        Cargo => it["source"].as_str().is_some_and(|source| !source.starts_with("git+")),
        _ => ["editable", "virtual", "directory"].iter().all(|key| it["source"][key].is_null() && it[key].is_null()),
    };
    let all = ["package", "packages"].into_iter().filter_map(|key| lock[key].as_array()).flatten();
    named(ecosystem, all.filter(is_fetched).filter_map(|it| it["name"].as_str()))
}

fn pipfile_lock(text: &str) -> Vec<PackageName> {
    let lock: Value = serde_json::from_str(text).unwrap_or_default();
    let groups = lock.as_object().into_iter().flatten().filter(|(name, _)| *name != "_meta");
    named(Pypi, groups.filter_map(|(_, group)| group.as_object()).flat_map(|group| group.keys().map(String::as_str)))
}

/// `None` if it is not a lock file.
pub fn reader(path: &Path) -> Option<Reader> {
    let name = path.file_name()?.to_str()?.to_ascii_lowercase();
    let is_requirements = name.contains("requirements") || path.parent()?.ends_with("requirements");
    Some(match &*name {
        "package-lock.json" | "npm-shrinkwrap.json" => npm_lock,
        "yarn.lock" => |text| headings(text, 0),
        "pnpm-lock.yaml" => |text| headings(text, 2),
        "bun.lock" => bun_lock,
        "cargo.lock" => |text| toml_lock(Cargo, text),
        "pipfile.lock" => pipfile_lock,
        "uv.lock" | "poetry.lock" | "pdm.lock" => |text| toml_lock(Pypi, text),
        _ if name.starts_with("pylock.") && name.ends_with(".toml") => |text| toml_lock(Pypi, text),
        _ if is_requirements && name.ends_with(".txt") => |text| text.lines().filter_map(requirement).collect(),
        _ => return None,
    })
}
