//! The files of asdf, mise and SDKMAN, which pin any number of tools.

use super::Source;
use crate::formats::{self, content_lines, entries, one_or_many};
use crate::tool::canonical_name;
use crate::{KNOWN_TOOLS, ToolSpec, quoted};
use anyhow::Result;

/// mise's names, with a backend, for tools that sbx knows.
const WITH_BACKEND: &[(&str, &str)] = &[
    ("aqua:astral-sh/uv", "uv"),
    ("aqua:cli/cli", "gh"),
    ("aqua:pnpm/pnpm", "pnpm"),
    ("cargo:just", "just"),
    ("npm:npm", "npm"),
    ("npm:pnpm", "pnpm"),
    ("npm:yarn", "yarn"),
    ("pipx:pdm", "pdm"),
    ("pipx:pipenv", "pipenv"),
    ("pipx:poetry", "poetry"),
    ("pipx:uv", "uv"),
];

/// Each line has a tool, its version, and fallbacks.
pub fn tool_versions(source: &mut Source<'_>) -> Result<()> {
    for line in content_lines(&source.text()?) {
        let mut words = line.split_whitespace();
        pin(source, words.next().unwrap_or_default(), words.next().unwrap_or("latest"));
    }
    Ok(())
}

/// A tool has a version, a table with a `version`, or a list of those whose first is the default.
pub fn mise(source: &mut Source<'_>) -> Result<()> {
    let settings = formats::toml(&source.text()?)?;
    for (name, versions) in entries(&settings["tools"]) {
        let first = one_or_many(versions).first();
        let version = first.and_then(|first| source.version_in(first.get("version").unwrap_or(first)));
        let version = version.as_deref().unwrap_or("latest");
        pin(source, name, version.strip_prefix("prefix:").unwrap_or(version));
    }
    Ok(())
}

pub fn sdkmanrc(source: &mut Source<'_>) -> Result<()> {
    for line in content_lines(&source.text()?) {
        match line.split_once('=') {
            Some((name, version)) => pin(source, name, version),
            None => source.note(format_args!("has {}, which is not NAME=VERSION", quoted(line))),
        }
    }
    Ok(())
}

fn pin(source: &mut Source<'_>, name: &str, version: &str) {
    let name = canonical_name(name.strip_prefix("core:").unwrap_or(name));
    let name = WITH_BACKEND.iter().find(|(long, _)| *long == name).map_or(name.as_str(), |(_, short)| short);
    match (KNOWN_TOOLS.iter().find(|known| **known == name), name.parse::<ToolSpec>()) {
        (Some(tool), _) => source.pin(tool, version),
        (None, Ok(ToolSpec { name, .. })) => {
            let flag = if matches!(&*name, "postgres" | "redis" | "mariadb") { "--service" } else { "--tool" };
            source.note(format_args!("names {name}, which sbx installs only with {flag} {name}"));
        }
        (None, Err(_)) => source.note(format_args!("names {}, which sbx does not install", quoted(name))),
    }
}
