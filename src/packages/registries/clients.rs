//! Reads registry URLs from the host's own npm, pip, uv, cargo and apt settings.

use super::{apt, read};
use crate::Registries;
use std::collections::BTreeMap;
use std::path::PathBuf;
use url::Url;

pub struct HostClients<'a> {
    pub variable: &'a dyn Fn(&str) -> Option<String>,
    pub root: PathBuf,
    pub home: Option<PathBuf>,
}

/// One of uv's indexes.
pub struct Index {
    pub name: Option<String>,
    pub url: Url,
    is_default: bool,
}

impl HostClients<'_> {
    pub fn registries(&self) -> Registries {
        let (apt, apt_security) = apt::debian_archives(&self.root);
        let npm = self.setting(&["NPM_CONFIG_REGISTRY", "npm_config_registry"], &self.npm_files(), "registry");
        let npm_scopes = self.npm_scopes();
        let (pypi, pypi_extra) = self.pypi();
        let (maven, maven_mirror_of) = self.maven_mirror().map(|mirror| (mirror.url, mirror.of)).unzip();
        Registries {
            apt,
            apt_security,
            npm: npm.into_iter().next(),
            npm_scopes,
            pypi,
            pypi_extra,
            cargo: self.cargo(),
            go: self.go_proxies(),
            go_settings: self.go_settings(),
            maven,
            maven_mirror_of,
            docker: self.docker_mirror(),
            conda: self.conda_channel(),
            gems: self.gem_source(),
            ..Registries::default()
        }
    }

    pub fn variable(&self, name: &str) -> Option<String> {
        (self.variable)(name).filter(|value| !value.trim().is_empty())
    }

    pub fn in_home(&self, path: &str) -> Option<PathBuf> {
        Some(self.home.as_ref()?.join(path))
    }

    pub fn in_config(&self, path: &str) -> Option<PathBuf> {
        Some(self.variable("XDG_CONFIG_HOME").map(PathBuf::from).or(self.in_home(".config"))?.join(path))
    }

    /// Where pip and Go keep their settings on macOS.
    pub fn in_application_support(&self, path: &str) -> Option<PathBuf> {
        Some(self.in_home("Library/Application Support")?.join(path))
    }

    /// The URLs in the first of the environment `variables`, else under `key` in the first of `files` that has it.
    fn setting(&self, variables: &[&str], files: &[String], key: &str) -> Vec<Url> {
        let in_files = || files.iter().find_map(|text| ini_value(text, key));
        let value = variables.iter().find_map(|name| self.variable(name)).or_else(in_files).unwrap_or_default();
        value.split_whitespace().filter_map(|word| self.expand(word.trim_matches(['"', '\''])).parse().ok()).collect()
    }

    /// Fills in `${NAME}`, as npm and pip do, and Maven's `${env.NAME}`.
    pub fn expand(&self, text: &str) -> String {
        let mut parts = text.split("${");
        let start = parts.next().unwrap_or_default().to_owned();
        parts.fold(start, |done, part| {
            let (name, rest) = part.split_once('}').unwrap_or((part, ""));
            done + &self.variable(name.trim_start_matches("env.").trim_end_matches('?')).unwrap_or_default() + rest
        })
    }

    /// The strongest first.
    fn npm_files(&self) -> Vec<String> {
        let user = self.variable("NPM_CONFIG_USERCONFIG").map(Into::into).or(self.in_home(".npmrc"));
        let system = ["opt/homebrew/etc/npmrc", "usr/local/etc/npmrc", "usr/etc/npmrc", "etc/npmrc"]
            .map(|path| self.root.join(path));
        user.into_iter().chain(system).filter_map(read).collect()
    }

    pub fn npm_settings(&self) -> BTreeMap<String, String> {
        let files = self.npm_files();
        let pairs = files.iter().rev().flat_map(|text| text.lines()).filter_map(|line| line.split_once('='));
        pairs
            .map(|(key, value)| (self.expand(key.trim()), self.expand(value.trim().trim_matches(['"', '\'']))))
            .collect()
    }

    fn npm_scopes(&self) -> BTreeMap<String, Url> {
        let scope = |(key, value): (String, String)| {
            Some((
                key.strip_suffix(":registry").filter(|scope| scope.starts_with('@'))?.to_owned(),
                value.parse().ok()?,
            ))
        };
        self.npm_settings().into_iter().filter_map(scope).collect()
    }

    /// From its environment variables, and then from its files.
    pub fn uv_indexes(&self) -> Vec<Index> {
        let index = |text: &str, is_default| {
            let named = text.split_once('=').filter(|(name, _)| !name.contains(':'));
            Some(Index {
                name: named.map(|(name, _)| name.into()),
                url: named.map_or(text, |(_, url)| url).trim().parse().ok()?,
                is_default,
            })
        };
        let mut found = Vec::new();
        for (name, is_default) in
            [("UV_DEFAULT_INDEX", true), ("UV_INDEX_URL", true), ("UV_INDEX", false), ("UV_EXTRA_INDEX_URL", false)]
        {
            found.extend(
                self.variable(name).unwrap_or_default().split_whitespace().filter_map(|text| index(text, is_default)),
            );
        }
        let files = [
            self.variable("UV_CONFIG_FILE").map(Into::into),
            self.in_config("uv/uv.toml"),
            Some(self.root.join("etc/uv/uv.toml")),
        ];
        for file in files.into_iter().flatten().filter_map(|path| read(path)?.parse::<toml::Table>().ok()) {
            let list = |key: &str| file.get(key).and_then(toml::Value::as_array).into_iter().flatten();
            found.extend(list("index").filter_map(|table| {
                let is_default = table.get("default").and_then(toml::Value::as_bool) == Some(true);
                let name = table.get("name").and_then(toml::Value::as_str).map(Into::into);
                Some(Index { name, ..index(table.get("url")?.as_str()?, is_default)? })
            }));
            found.extend(file.get("index-url").and_then(|url| index(url.as_str()?, true)));
            found.extend(list("extra-index-url").filter_map(|url| index(url.as_str()?, false)));
        }
        found
    }

    /// The main index, and the others.
    fn pypi(&self) -> (Option<Url>, Vec<Url>) {
        let paths = [
            self.variable("PIP_CONFIG_FILE").map(Into::into),
            self.in_application_support("pip/pip.conf"),
            self.in_config("pip/pip.conf"),
            self.in_home(".pip/pip.conf"),
            Some(self.root.join("Library/Application Support/pip/pip.conf")),
            Some(self.root.join("etc/pip.conf")),
        ];
        let files = Vec::from_iter(paths.into_iter().flatten().filter_map(read));
        let uv = self.uv_indexes();
        let of_uv = || uv.iter().find(|index| index.is_default).map(|index| index.url.clone());
        let of_pip = |files| self.setting(&["PIP_INDEX_URL"], files, "index-url").into_iter().next();
        let main = of_pip(&[]).or_else(of_uv).or_else(|| of_pip(&files));
        let mut others = self.setting(&["PIP_EXTRA_INDEX_URL"], &files, "extra-index-url");
        others.extend(uv.into_iter().map(|index| index.url));
        // An index may also be a folder on the host.
        others.retain(|url| Some(url) != main.as_ref() && url.scheme().starts_with("http"));
        others.dedup();
        (main, others)
    }

    /// The sparse registry that replaces cargo's default, if one does.
    fn cargo(&self) -> Option<Url> {
        let home = self.variable("CARGO_HOME").map(PathBuf::from).or(self.in_home(".cargo"))?;
        let config: toml::Table = read(home.join("config.toml")).or_else(|| read(home.join("config")))?.parse().ok()?;
        let field = |table: &str, name: &str, key: &str| config.get(table)?.get(name)?.get(key)?.as_str();
        let mirror = field("source", "crates-io", "replace-with")?;
        field("source", mirror, "registry")
            .or(field("registries", mirror, "index"))?
            .strip_prefix("sparse+")?
            .parse()
            .ok()
    }
}

/// The last value of `key`, in whatever section, with the indented URLs that follow it.
fn ini_value(text: &str, key: &str) -> Option<String> {
    let lines = Vec::from_iter(text.lines());
    let (at, value) = lines.iter().enumerate().rev().find_map(|(at, line)| {
        let (name, value) = line.split_once(['=', ':'])?;
        name.trim().replace('_', "-").eq_ignore_ascii_case(key).then_some((at, value))
    })?;
    let more = lines[at + 1..]
        .iter()
        .take_while(|line| line.starts_with([' ', '\t']) && line.trim_start().starts_with("http"));
    Some(more.fold(value.split([';', '#']).next()?.to_owned(), |all, line| all + line))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_company_mirror_is_found_in_each_clients_own_settings() {
        let folder = tempfile::tempdir().unwrap();
        for (path, content) in [
            (
                "home/.npmrc",
                "\u{feff}@a:registry=https://scope.test\r\n registry = \"https://npm.test/r\" \r\n; registry=https://old.test\r\n",
            ),
            (
                "etc/pip.conf",
                "[global]\nextra-index-url =\n  https://extra.test\n\thttps://more.test\nindex_url: https://pip.test/simple\n",
            ),
            (
                "home/.config/go/env",
                "GOPROXY=https://go.test/a|https://go.test/b,direct\r\nGOPRIVATE=git.test\r\nGOOS=js\r\n",
            ),
            (
                "home/.m2/settings.xml",
                "\u{feff}<settings><mirrors><mirror><mirrorOf>*</mirrorOf><url> https://mvn.test/ </url></mirror></mirrors></settings>",
            ),
            ("etc/docker/daemon.json", r#"{"registry-mirrors": ["https://images.test"]}"#),
            (
                "home/.cargo/config.toml",
                "source.crates-io.replace-with='m'\nsource.m.registry='sparse+https://cargo.test/'",
            ),
        ] {
            let path = folder.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, content).unwrap();
        }
        let found = |variable| {
            HostClients { variable, root: folder.path().into(), home: Some(folder.path().join("home")) }.registries()
        };
        let Registries { npm, npm_scopes, pypi, pypi_extra, cargo, apt, .. } = found(&|_| None);
        assert_eq!(
            [npm, pypi, cargo].map(|url| url.unwrap().to_string()),
            ["https://npm.test/r", "https://pip.test/simple", "https://cargo.test/"]
        );
        assert_eq!((apt, npm_scopes["@a"].as_str()), (None, "https://scope.test/"));
        assert_eq!(Vec::from_iter(pypi_extra.iter().map(Url::as_str)), ["https://extra.test/", "https://more.test/"]);
        let Registries { go, go_settings, maven, docker, .. } = found(&|_| None);
        assert_eq!(
            Vec::from_iter(go.iter().chain(&maven).chain(&docker).map(Url::as_str)),
            ["https://go.test/a", "https://go.test/b", "https://mvn.test/", "https://images.test/"]
        );
        assert_eq!(go_settings, [("GOPRIVATE".into(), "git.test".into())].into());
        let overridden = found(&|name| (name == "PIP_INDEX_URL").then(|| "https://env.test/".into()));
        assert_eq!(overridden.pypi.unwrap().as_str(), "https://env.test/");
    }
}
