//! Reads a project's lock files for the names of its packages.

use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::Ecosystem::{self, Cargo, Npm, Pypi};
use crate::{PackageName, npm};

const MAX_FILE: u64 = 64 << 20;
const MAX_DEPTH: usize = 5;
const MAX_ENTRIES: usize = 500_000;
/// Their lock files are those of other people's packages.
const NOT_SEARCHED: [&str; 6] = ["node_modules", "target", "vendor", "venv", "site-packages", "__pycache__"];

type Reader = fn(&str) -> Vec<PackageName>;

fn named<'a>(ecosystem: Ecosystem, names: impl IntoIterator<Item = &'a str>) -> Vec<PackageName> {
    names.into_iter().filter_map(|name| PackageName::new(ecosystem, name)).map(|name| name.folded()).collect()
}

/// The project in one of Python's requirements.
pub fn requirement(line: &str) -> Option<PackageName> {
    let line = line.trim_start();
    let (name, rest) =
        line.split_at(line.find(|c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c)).unwrap_or(line.len()));
    let is_plain = name.starts_with(|c: char| c.is_ascii_alphanumeric()) && !rest.starts_with([':', '/', '+']);
    PackageName::new(Pypi, name).filter(|_| is_plain)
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
    let (lock, mut names) = (serde_json::from_str(text).unwrap_or_default(), Vec::new());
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

pub(crate) fn reader(path: &Path) -> Option<Reader> {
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

/// PowerShell writes `pip freeze` in UTF-16.
pub(crate) fn decode(bytes: &[u8]) -> String {
    match bytes {
        [0xff, 0xfe, rest @ ..] => {
            String::from_utf16_lossy(&Vec::from_iter(rest.as_chunks().0.iter().map(|pair| u16::from_le_bytes(*pair))))
        }
        _ => String::from_utf8_lossy(bytes).trim_start_matches('\u{feff}').into(),
    }
}

/// Each lock file in `folder` or near its top, with its names. A guest may swap one for a link or a pipe meanwhile.
pub fn search(folder: &Path) -> Vec<(PathBuf, Vec<PackageName>)> {
    let is_searched = |entry: &walkdir::DirEntry| {
        entry.depth() == 0
            || entry.file_name().to_str().is_some_and(|name| !name.starts_with('.') && !NOT_SEARCHED.contains(&name))
    };
    let read = |entry: walkdir::DirEntry| {
        let (reader, mut bytes) = (reader(entry.path())?, Vec::new());
        let file = std::fs::File::options()
            .read(true)
            .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
            .open(entry.path())
            .ok()?;
        file.take(MAX_FILE).read_to_end(&mut bytes).ok()?;
        Some((entry.into_path(), reader(&decode(&bytes))))
    };
    let entries = walkdir::WalkDir::new(folder).max_depth(MAX_DEPTH).into_iter().filter_entry(is_searched);
    entries.take(MAX_ENTRIES).flatten().filter(|entry| entry.file_type().is_file()).filter_map(read).collect()
}
