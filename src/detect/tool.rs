//! A tool's name and version, as in `node@22`, and the names that version managers have for both.

use crate::{Version, VersionReq, quoted};
use anyhow::{Context, Result};
use sbx_base::error::hinted;
use std::fmt;
use std::str::FromStr;

/// The tools that a project's own files may ask for. Each runtime comes before what needs it.
pub const KNOWN_TOOLS: &[&str] = &[
    "node",
    "npm",
    "pnpm",
    "yarn",
    "bun",
    "deno",
    "python",
    "uv",
    "poetry",
    "pdm",
    "pipenv",
    "rust",
    "go",
    "ruby",
    "java",
    "maven",
    "gradle",
    "gh",
    "php",
    "dotnet",
    "erlang",
    "elixir",
    "zig",
    "terraform",
    "just",
];

const ALIASES: &[(&str, &str)] = &[
    ("cargo", "rust"),
    ("dotnet-core", "dotnet"),
    ("dotnet-sdk", "dotnet"),
    ("github-cli", "gh"),
    ("golang", "go"),
    ("jdk", "java"),
    ("mvn", "maven"),
    ("node.js", "node"),
    ("nodejs", "node"),
    ("openjdk", "java"),
    ("postgresql", "postgres"),
    ("python3", "python"),
];

/// Node's long-term releases, oldest first.
const NODE_LTS: &[(&str, u64)] = &[
    ("argon", 4),
    ("boron", 6),
    ("carbon", 8),
    ("dubnium", 10),
    ("erbium", 12),
    ("fermium", 14),
    ("gallium", 16),
    ("hydrogen", 18),
    ("iron", 20),
    ("jod", 22),
    ("krypton", 24),
    ("lithium", 26),
];

/// Java's long-term releases, oldest first.
pub(crate) const JAVA_LTS: [u64; 5] = [8, 11, 17, 21, 25];
const MAX_NAME: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ToolSpec {
    pub name: String,
    pub version: VersionReq,
}

/// In lower case, and with an alias resolved.
pub(crate) fn canonical_name(name: &str) -> String {
    let name = name.trim().to_ascii_lowercase();
    ALIASES.iter().find(|(alias, _)| *alias == name).map_or(name, |(_, tool)| (*tool).into())
}

/// A version of `tool` as a version manager takes it: a range, a channel such as `lts`, or a distribution's name
/// such as `temurin-21`.
pub(crate) fn parse_version(tool: &str, text: &str) -> Result<VersionReq> {
    let text = text.trim().to_ascii_lowercase();
    let is_digit = |c: char| c.is_ascii_digit();
    let version = match (tool, text.as_str()) {
        // The base's is years behind.
        ("node", "latest" | "stable" | "current" | "node") => {
            return format!(">={}", NODE_LTS[NODE_LTS.len() - 1].1).parse();
        }
        (_, "latest" | "stable" | "system" | "current" | "default") => return Ok(VersionReq::any()),
        ("node", lts) if lts.starts_with("lts") => return node_lts(lts),
        ("java", "lts") => return Ok(VersionReq::series(&JAVA_LTS[JAVA_LTS.len() - 1].into())),
        ("java", name) if !name.starts_with(['<', '>', '=', '^', '~', '*']) && !name.contains('|') => {
            let version = java_version(name).with_context(|| format!("{} is not a version of Java", quoted(name)))?;
            return Ok(VersionReq::series(&version));
        }
        ("go", text) => text.strip_prefix("go").unwrap_or(text),
        ("python", text) => {
            let rest = text.strip_prefix("cpython").or(text.strip_prefix("python")).unwrap_or(text);
            let rest = rest.trim_start_matches(['-', '@']);
            rest.split_once("-linux").or(rest.split_once("-macos")).map_or(rest, |(version, _platform)| version)
        }
        ("ruby", text) => {
            let rest = text.strip_prefix("ruby-").unwrap_or(text);
            // RVM's gemset, and then a patch level.
            let rest = rest.split_once('@').map_or(rest, |(version, _)| version);
            let patched = rest.split_once('p').filter(|(_, level)| level.starts_with(is_digit));
            patched.map_or(rest, |(version, _)| version.trim_end_matches('-'))
        }
        ("elixir", text) => text.split_once("-otp-").map_or(text, |(version, _)| version),
        (_, text) => text,
    };
    version.parse()
}

/// `lts`, `lts/*`, `lts/jod`, or `lts/-1` for the one before the newest.
fn node_lts(text: &str) -> Result<VersionReq> {
    let mut newest_first = NODE_LTS.iter().rev();
    let found = match &text["lts".len()..] {
        "" | "/*" | "/latest" | "-latest" => newest_first.next(),
        rest => match rest.strip_prefix("/-") {
            Some(back) => back.parse().ok().and_then(|back| newest_first.nth(back)),
            None => newest_first.find(|(name, _)| rest.strip_prefix(['/', '-']) == Some(name)),
        },
    };
    let (_, major) = found.with_context(|| format!("{} is not a release of Node that sbx knows", quoted(text)))?;
    Ok(VersionReq::series(&Version::from(*major)))
}

/// The version in `21`, `1.8`, `temurin-21.0.2+13.0.LTS`, `openjdk64-17.0.2` or `21.0.2-tem`.
pub(crate) fn java_version(text: &str) -> Option<Version> {
    let mut words = text.split('-');
    let word = words.find(|word| word.trim_start_matches('v').starts_with(|c: char| c.is_ascii_digit()))?;
    let word = word.trim_start_matches('v');
    let numbers = word.split(|c: char| !c.is_ascii_digit() && c != '.').next()?.trim_end_matches('.');
    let version: Version = numbers.strip_prefix("1.").unwrap_or(numbers).parse().ok()?;
    // Vendors number their updates of Java 8, and their builds, each in their own way. Zulu does so for every update.
    let has_own_numbers = version.major() <= 8 || text.starts_with("zulu");
    Some(version.with_precision(if has_own_numbers { 1 } else { version.precision().min(3) }))
}

impl FromStr for ToolSpec {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, version) = text.split_once('@').unwrap_or((text, "*"));
        let name = canonical_name(name);
        let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
        if !is_plain || name.len() > MAX_NAME || !name.starts_with(|c: char| c.is_ascii_alphanumeric()) {
            return Err(hinted(
                format!("{} is not a tool's name", quoted(text)),
                "NAME or NAME@VERSION, as in node@22",
            ));
        }
        let version = parse_version(&name, version)?;
        Ok(Self { name, version })
    }
}

impl fmt::Display for ToolSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.version.is_any() { f.pad(&self.name) } else { f.pad(&format!("{}@{}", self.name, self.version)) }
    }
}

sbx_base::serde_as_text!(ToolSpec);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn aliases_of_names_and_versions_are_resolved() {
        for (text, canonical) in [
            ("uv", "uv"),
            ("ripgrep@latest", "ripgrep"),
            ("NodeJS@v22", "node@22"),
            ("node@lts/Jod", "node@22"),
            ("node@lts", "node@26"),
            ("node@lts/-1", "node@24"),
            ("golang@go1.23.4", "go@1.23.4"),
            ("jdk@temurin-21.0.2+13.0.LTS", "java@21.0.2"),
            ("java@1.8", "java@8"),
            ("java@8.0.392-tem", "java@8"),
            ("java@zulu-17.46.19", "java@17"),
            ("java@>=17", "java@>=17"),
            ("python@cpython-3.12.3-linux-x86_64-gnu", "python@3.12.3"),
            ("ruby@ruby-3.2.2-p53", "ruby@3.2.2"),
            ("elixir@1.17.2-otp-27", "elixir@1.17.2"),
            ("rust@stable", "rust"),
        ] {
            let spec: ToolSpec = text.parse().unwrap();
            assert_eq!(spec.to_string(), canonical);
            assert_eq!(canonical.parse::<ToolSpec>().unwrap(), spec);
        }
    }

    #[test]
    fn a_name_cannot_be_a_path_an_option_or_a_command() {
        for text in ["", "@22", "-x", "../a", "a/b", "a b", "a;b", "node@", "node@lts/x", "uv@lts", &"a".repeat(65)] {
            assert!(text.parse::<ToolSpec>().is_err(), "{text}");
        }
    }
}
