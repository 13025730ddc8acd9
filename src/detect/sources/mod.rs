//! The files that say what a project needs, and the reader for each.

mod compose;
mod go;
mod java;
mod javascript;
mod python;
mod ruby;
mod rust;
mod version_managers;

use crate::claim::{Claim, Findings, Strength};
use crate::project::Folder;
use crate::{VersionReq, formats, tool};
use anyhow::Result;
use serde_json::Value;

type Reader = fn(&mut Source<'_>) -> Result<()>;

/// Each file, the tool that it calls for whatever it says, and its reader. Of two pins in a folder, the first wins.
const SOURCES: &[(&str, Option<&str>, Reader)] = &[
    ("mise.local.toml", None, version_managers::mise),
    (".mise.local.toml", None, version_managers::mise),
    ("mise.toml", None, version_managers::mise),
    (".mise.toml", None, version_managers::mise),
    ("mise/config.toml", None, version_managers::mise),
    (".mise/config.toml", None, version_managers::mise),
    (".config/mise.toml", None, version_managers::mise),
    (".config/mise/config.toml", None, version_managers::mise),
    (".rtx.toml", None, version_managers::mise),
    (".tool-versions", None, version_managers::tool_versions),
    (".sdkmanrc", None, version_managers::sdkmanrc),
    (".nvmrc", Some("node"), version_file),
    (".node-version", Some("node"), version_file),
    (".bun-version", Some("bun"), version_file),
    (".python-version", Some("python"), version_file),
    (".go-version", Some("go"), version_file),
    (".ruby-version", Some("ruby"), version_file),
    (".java-version", Some("java"), version_file),
    (".terraform-version", Some("terraform"), version_file),
    ("package.json", Some("node"), javascript::package_json),
    ("pnpm-lock.yaml", Some("pnpm"), javascript::pnpm_lock),
    ("pnpm-workspace.yaml", Some("pnpm"), by_name),
    ("yarn.lock", Some("yarn"), javascript::yarn_lock),
    ("bun.lock", Some("bun"), by_name),
    ("bun.lockb", Some("bun"), by_name),
    ("deno.lock", Some("deno"), by_name),
    ("deno.json", Some("deno"), by_name),
    ("deno.jsonc", Some("deno"), by_name),
    ("uv.lock", Some("uv"), by_name),
    ("poetry.lock", Some("poetry"), python::poetry_lock),
    ("pdm.lock", Some("pdm"), by_name),
    ("pyproject.toml", None, python::pyproject),
    ("uv.toml", Some("uv"), python::uv_toml),
    ("Pipfile", Some("pipenv"), python::pipfile),
    ("Pipfile.lock", Some("pipenv"), by_name),
    ("requirements.txt", Some("python"), by_name),
    ("setup.py", Some("python"), by_name),
    ("rust-toolchain", Some("rust"), rust::toolchain),
    ("rust-toolchain.toml", Some("rust"), rust::toolchain),
    ("Cargo.toml", Some("rust"), rust::manifest),
    ("go.work", Some("go"), go::module),
    ("go.mod", Some("go"), go::module),
    ("Gemfile", Some("ruby"), ruby::gemfile),
    ("gems.rb", Some("ruby"), ruby::gemfile),
    ("pom.xml", Some("maven"), java::pom),
    ("gradlew", Some("java"), by_name),
    ("build.gradle", Some("java"), java::gradle),
    ("build.gradle.kts", Some("java"), java::gradle),
    ("settings.gradle", Some("java"), java::gradle),
    ("settings.gradle.kts", Some("java"), java::gradle),
    ("composer.json", Some("php"), by_name),
    ("mix.exs", Some("elixir"), by_name),
    ("build.zig", Some("zig"), by_name),
    ("justfile", Some("just"), by_name),
    ("Justfile", Some("just"), by_name),
    ("compose.yaml", None, compose::file),
    ("compose.yml", None, compose::file),
    ("docker-compose.yaml", None, compose::file),
    ("docker-compose.yml", None, compose::file),
];

/// One file, and where what it says is recorded.
struct Source<'a> {
    folder: &'a Folder<'a>,
    name: &'static str,
    tool: Option<&'static str>,
    findings: &'a mut Findings,
}

pub fn read_folder(folder: &Folder<'_>, findings: &mut Findings) {
    for &(name, tool, reader) in SOURCES.iter().filter(|(name, ..)| folder.has(name)) {
        let mut source = Source { folder, name, tool, findings };
        if let Some(tool) = tool {
            source.uses(tool);
        }
        if let Err(error) = reader(&mut source) {
            source.note(format_args!("cannot be read: {error:#}"));
        }
    }
}

impl Source<'_> {
    fn text(&self) -> Result<String> {
        self.folder.read(self.name)
    }

    fn head(&self) -> Result<String> {
        self.folder.read_head(self.name)
    }

    fn label(&self) -> String {
        self.folder.label(self.name)
    }

    /// A sentence whose subject is the file.
    fn note(&mut self, predicate: impl std::fmt::Display) {
        self.findings.note(&format!("`{}` {predicate}", self.label()));
    }

    fn uses(&mut self, tool: &'static str) {
        self.claim(tool, Strength::Range, VersionReq::any());
    }

    fn claim(&mut self, tool: &'static str, strength: Strength, version: VersionReq) {
        self.findings.claims.push(Claim { tool, version, strength, place: self.folder.place, file: self.label() });
    }

    /// A version that is not understood is noted, and the tool is still wanted.
    fn claim_parsed(&mut self, tool: &'static str, strength: Strength, version: Result<VersionReq>) {
        match version {
            Ok(version) => self.claim(tool, strength, version),
            Err(error) => {
                self.note(format_args!("has a version of {tool} that sbx ignores: {error}"));
                if strength != Strength::IfUsed {
                    self.uses(tool);
                }
            }
        }
    }

    fn pin(&mut self, tool: &'static str, version: &str) {
        self.claim_parsed(tool, Strength::Pin, tool::parse_version(tool, version));
    }

    /// Without quotes, `3.10` is the same number as `3.1`, so it gives `None` and a note.
    fn version_in(&mut self, value: &Value) -> Option<String> {
        if value.is_f64() {
            self.note("has a version without quotes, which sbx ignores");
            return None;
        }
        formats::scalar(value)
    }
}

/// For a file whose name says it all.
fn by_name(_: &mut Source<'_>) -> Result<()> {
    Ok(())
}

/// A file that holds only a version. pyenv takes several, of which the first is the default, and nvm takes `key=value`
/// lines besides.
fn version_file(source: &mut Source<'_>) -> Result<()> {
    let text = source.text()?;
    let is_setting =
        |line: &str| line.split_once('=').is_some_and(|(key, _)| key.trim_end().ends_with(char::is_alphabetic));
    let line = formats::content_lines(&text).find(|line| !is_setting(line));
    let Some((tool, line)) = source.tool.zip(line) else {
        source.note("has no version");
        return Ok(());
    };
    let is_list = tool == "python" && line.starts_with(char::is_alphanumeric);
    source.pin(tool, if is_list { line.split_whitespace().next().unwrap_or(line) } else { line });
    Ok(())
}
