//! Reads registry addresses from the host's own npm, pip, cargo and apt settings.

use super::{Registries, apt};
use std::path::PathBuf;
use url::Url;

pub struct Host<'a> {
    pub variable: &'a dyn Fn(&str) -> Option<String>,
    pub root: PathBuf,
    pub home: Option<PathBuf>,
}

impl Host<'_> {
    pub fn registries(&self) -> Registries {
        let parts = std::fs::read_dir(self.root.join("etc/apt/sources.list.d")).into_iter().flatten().flatten();
        let mut lists: Vec<PathBuf> = parts.map(|entry| entry.path()).collect();
        lists.retain(|path| path.extension().is_some_and(|kind| kind == "list" || kind == "sources"));
        lists.sort();
        let lists = [self.root.join("etc/apt/sources.list")].into_iter().chain(lists).filter_map(read);
        let (apt, apt_security) = apt::debian_archives(lists);
        Registries { apt, apt_security, npm: self.npm(), pypi: self.pypi(), cargo: self.cargo() }
    }

    fn variable(&self, name: &str) -> Option<String> {
        (self.variable)(name).filter(|value| !value.trim().is_empty())
    }

    fn in_home(&self, path: &str) -> Option<PathBuf> {
        Some(self.home.as_ref()?.join(path))
    }

    /// The first of `variables`, else `key` in the first of `files` that has it.
    fn setting(&self, variables: &[&str], files: &[Option<PathBuf>], key: &str) -> Option<Url> {
        let in_files = || files.iter().flatten().cloned().filter_map(read).find_map(|text| ini_value(&text, key));
        variables.iter().find_map(|name| self.variable(name)).or_else(in_files)?.trim().parse().ok()
    }

    fn npm(&self) -> Option<Url> {
        let user = self.variable("NPM_CONFIG_USERCONFIG").map(Into::into).or(self.in_home(".npmrc"));
        let system = ["usr/local/etc/npmrc", "usr/etc/npmrc", "etc/npmrc"].map(|path| Some(self.root.join(path)));
        self.setting(&["NPM_CONFIG_REGISTRY", "npm_config_registry"], &[&[user][..], &system].concat(), "registry")
    }

    fn pypi(&self) -> Option<Url> {
        let config = self.variable("XDG_CONFIG_HOME").map(PathBuf::from).or(self.in_home(".config"));
        let files = [
            self.variable("PIP_CONFIG_FILE").map(Into::into),
            config.map(|folder| folder.join("pip/pip.conf")),
            self.in_home(".pip/pip.conf"),
            Some(self.root.join("etc/pip.conf")),
        ];
        self.setting(&["PIP_INDEX_URL", "UV_DEFAULT_INDEX", "UV_INDEX_URL"], &files, "index-url")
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

fn read(path: PathBuf) -> Option<String> {
    crate::text::read(&path).ok().flatten()
}

/// The last value of `key`, in whatever section.
fn ini_value(text: &str, key: &str) -> Option<String> {
    let pairs = text.lines().rev().filter_map(|line| line.split_once(['=', ':']));
    let mut values = pairs.filter(|(name, _)| name.trim().replace('_', "-").eq_ignore_ascii_case(key));
    Some(values.next()?.1.split_whitespace().next()?.trim_matches(['"', '\'']).into())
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
            ("etc/pip.conf", "[global]\nextra-index-url = https://extra.test\nindex_url: https://pip.test/simple\n"),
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
            Host { variable, root: folder.path().into(), home: Some(folder.path().join("home")) }.registries()
        };
        let Registries { npm, pypi, cargo, apt, .. } = found(&|_| None);
        assert_eq!(
            [npm, pypi, cargo].map(|url| url.unwrap().to_string()),
            ["https://npm.test/r", "https://pip.test/simple", "https://cargo.test/"]
        );
        assert_eq!(apt, None);
        let overridden = found(&|name| (name == "PIP_INDEX_URL").then(|| "https://env.test/".into()));
        assert_eq!(overridden.pypi.unwrap().as_str(), "https://env.test/");
    }
}
