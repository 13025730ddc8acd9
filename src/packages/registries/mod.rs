//! Where each package registry is. sbx names none itself: it asks the user's settings,
//! then the host's own clients, then the clients in the base image.

mod apt;
mod clients;
mod conda;
mod docker;
mod gems;
mod go;
mod guest;
mod logins;
mod maven;
mod mirrors;

pub use apt::{list_path as apt_list_path, security_archive};

use crate::Group;
use anyhow::Result;
use clients::HostClients;
use sbx_base::env::Env;
use sbx_base::error::hinted;
use sbx_net::{Destination, Host};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use url::Url;

/// For a host with no Debian sources of its own. What it serves is checked against Debian's keys.
const FALLBACK_MIRROR: &str = "https://mirrors.kernel.org/debian/";

/// URLs from one source. It is also `[registries]` in `config.toml`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Registries {
    pub apt: Option<Url>,
    pub apt_security: Option<Url>,
    pub npm: Option<Url>,
    /// By scope, such as `@company`.
    pub npm_scopes: BTreeMap<String, Url>,
    /// Other names of the default registry, which lock files use.
    pub npm_aliases: Vec<Url>,
    pub pypi: Option<Url>,
    pub pypi_extra: Vec<Url>,
    pub cargo: Option<Url>,
    /// Module proxies, in the order that they are tried.
    pub go: Vec<Url>,
    /// `GOSUMDB`, `GOPRIVATE` and the like.
    pub go_settings: BTreeMap<String, String>,
    pub maven: Option<Url>,
    /// The repositories that `maven` stands in for, as Maven writes them.
    pub maven_mirror_of: Option<String>,
    /// Further repositories, such as the one for Gradle's plugins.
    pub maven_extra: Vec<Url>,
    /// A mirror, which takes the place of `docker_default`.
    pub docker: Option<Url>,
    pub docker_default: Option<Url>,
    /// Those that images' names spell out.
    pub docker_extra: Vec<Url>,
    /// The archives from which images install packages.
    pub docker_packages: Vec<Url>,
    /// The conda-forge channel.
    pub conda: Option<Url>,
    /// RubyGems' source: a mirror, or `gems_default`.
    pub gems: Option<Url>,
    /// The source that Gemfiles name, which is the `gems` that the image reported.
    pub gems_default: Option<Url>,
    /// For each public URL of npm's and PyPI's, the mirror that takes its place.
    pub mirrored: BTreeMap<Url, Url>,
}

impl Registries {
    /// `self`, completed from the host's clients. A workspace's files are never read.
    pub fn or_from_host(self, env: &Env) -> Result<Self> {
        let host = HostClients { variable: &|name| env.var(name), root: "/".into(), home: env.home_dir.clone() };
        let mut found = self.or(&host.registries());
        found.apt = found.apt.or(FALLBACK_MIRROR.parse().ok());
        for url in found.all() {
            *url = as_folder(url)?;
        }
        Ok(found)
    }

    /// The `Authorization` that the host's own clients would send to each of `in_use` that needs one.
    /// `self` is from the user's settings, logins and all.
    pub fn logins(&self, env: &Env, in_use: &Self) -> Vec<(Url, String)> {
        let host = HostClients { variable: &|name| env.var(name), root: "/".into(), home: env.home_dir.clone() };
        let written = Vec::from_iter(self.clone().or(&host.registries()).all().map(|url| url.clone()));
        let login = |url: &mut Url| {
            let own = written.iter().find(|written| as_folder(written).is_ok_and(|folder| folder == *url));
            Some((url.clone(), host.login(own.unwrap_or(url))?))
        };
        in_use.clone().all().filter_map(login).collect()
    }

    fn all(&mut self) -> impl Iterator<Item = &mut Url> {
        let Self {
            apt, apt_security, npm, pypi, cargo, maven, docker, docker_default, conda, gems, gems_default, ..
        } = self;
        let single = [apt, apt_security, npm, pypi, cargo, maven, docker, docker_default, conda, gems, gems_default];
        let lists = [
            &mut self.npm_aliases,
            &mut self.pypi_extra,
            &mut self.go,
            &mut self.maven_extra,
            &mut self.docker_extra,
            &mut self.docker_packages,
        ];
        single.into_iter().flatten().chain(self.npm_scopes.values_mut()).chain(lists.into_iter().flatten())
    }

    /// `self`, completed with the defaults that the image's clients reported.
    pub fn or_defaults(self, image: &Self) -> Self {
        let mirrored = self.mirrors_of(image);
        self.or(image).or(&Self {
            cargo: default_cargo(),
            gems_default: image.gems.clone(),
            mirrored,
            ..Self::default()
        })
    }

    fn or(self, other: &Self) -> Self {
        let other = other.clone();
        let either = |own: Vec<Url>, other| if own.is_empty() { other } else { own };
        // A company's mirror has no such names.
        let is_same_npm = self.npm.is_none() || other.npm.is_none() || self.npm == other.npm;
        Self {
            // The two archives come as a pair: a company's mirror is not mixed with a public one.
            apt_security: if self.apt.is_some() && other.apt.is_some() {
                self.apt_security
            } else {
                self.apt_security.or(other.apt_security)
            },
            apt: self.apt.or(other.apt),
            npm: self.npm.or(other.npm),
            npm_scopes: other.npm_scopes.into_iter().chain(self.npm_scopes).collect(),
            npm_aliases: either(self.npm_aliases, if is_same_npm { other.npm_aliases } else { Vec::new() }),
            pypi: self.pypi.or(other.pypi),
            pypi_extra: either(self.pypi_extra, other.pypi_extra),
            cargo: self.cargo.or(other.cargo),
            go: either(self.go, other.go),
            go_settings: other.go_settings.into_iter().chain(self.go_settings).collect(),
            maven_mirror_of: self.maven_mirror_of.or(other.maven_mirror_of.filter(|_| self.maven.is_none())),
            maven: self.maven.or(other.maven),
            maven_extra: either(self.maven_extra, other.maven_extra),
            docker: self.docker.or(other.docker),
            docker_default: self.docker_default.or(other.docker_default),
            docker_extra: either(self.docker_extra, other.docker_extra),
            docker_packages: either(self.docker_packages, other.docker_packages),
            conda: self.conda.or(other.conda),
            gems: self.gems.or(other.gems),
            gems_default: self.gems_default.or(other.gems_default),
            mirrored: other.mirrored.into_iter().chain(self.mirrored).collect(),
        }
    }

    /// The registry that a request is for, and its root. One server may hold several, one of them at its own root.
    pub fn serving(&self, destination: &Destination, path: &str) -> Option<(Group, Url)> {
        let path = sbx_net::RequestPath::new(path);
        let serves = |root: &Url| destination.is_of_host_url(root) && path.below(root.path()).is_some();
        let roots = Group::all().flat_map(|group| self.of(group).into_iter().map(move |root| (group, root)));
        roots
            .filter(|(_, root)| serves(root))
            .min_by_key(|(group, root)| (std::cmp::Reverse(root.path().len()), *group == Group::Npm))
    }

    pub fn of(&self, group: Group) -> Vec<Url> {
        match group {
            Group::Apt => self.apt.iter().chain(&self.apt_security).cloned().collect(),
            Group::Npm => self.npm.iter().chain(self.npm_scopes.values()).chain(&self.npm_aliases).cloned().collect(),
            Group::Pypi => self.pypi.iter().chain(&self.pypi_extra).cloned().collect(),
            Group::Cargo => self.cargo.iter().cloned().collect(),
            Group::Go => self.go.iter().cloned().chain(go::checksum_database(&self.go_settings)).collect(),
            Group::Maven => self.maven.iter().chain(&self.maven_extra).cloned().collect(),
            Group::Docker => {
                let images =
                    self.docker.as_ref().or(self.docker_default.as_ref()).into_iter().chain(&self.docker_extra);
                images.filter_map(|root| root.join("v2/").ok()).chain(self.docker_packages.clone()).collect()
            }
            Group::Conda => self.conda.iter().cloned().collect(),
            Group::Gems => {
                let default = self.gems.as_ref().filter(|_| self.gems == self.gems_default);
                self.gems.iter().cloned().chain(default.and_then(gems::compact_index)).collect()
            }
        }
    }
}

/// One of a client's settings files. One that cannot be read is passed over, as if the client had none.
fn read(path: std::path::PathBuf) -> Option<String> {
    sbx_base::text::read(&path).ok().flatten()
}

/// A client's setting may also name a folder on the host.
fn http_url(text: &str) -> Option<Url> {
    text.trim().parse().ok().filter(|url| Destination::of_url(url).is_some())
}

fn default_cargo() -> Option<Url> {
    crates_index::sparse::URL.trim_start_matches("sparse+").parse().ok()
}

/// With a final slash and no login, which must never reach a guest or a log.
fn as_folder(url: &Url) -> Result<Url> {
    let mut folder = url.clone();
    // These fail only for a URL that has no host, and so no login. That is refused below.
    let _ = folder.set_username("");
    let _ = folder.set_password(None);
    folder.set_query(None);
    folder.set_fragment(None);
    if Destination::of_url(&folder).is_none() {
        return Err(hinted(
            format!("the registry {folder} is not an http or https address"),
            "set it under [registries] in config.toml",
        ));
    }
    folder.set_path(&format!("{}/", url.path().trim_end_matches('/')));
    Ok(folder)
}

/// `url` as the guest must write it: its own loopback is not the host's.
pub fn seen_from_guest(url: &Url) -> Url {
    let mut url = url.clone();
    if Destination::of_url(&url).is_some_and(|to| to.host.is_loopback()) {
        // An HTTP URL takes any valid name.
        let _ = url.set_host(Some(Host::GUEST_NAME_FOR_HOST));
    }
    url
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mirror_takes_the_place_of_a_default_and_of_its_other_names() {
        let parse = |text: &str| toml::from_str::<Registries>(text).unwrap();
        let image =
            parse("npm = 'https://n.test/'\nnpm_aliases = ['https://y.test/']\ndocker_default = 'https://d.test/'");
        let found = |own: &str, group| {
            Vec::from_iter(parse(own).or_defaults(&image).of(group).into_iter().map(String::from)).join(" ")
        };
        assert_eq!(found("", Group::Npm), "https://n.test/ https://y.test/");
        assert_eq!(found("npm = 'https://m.test/'", Group::Npm), "https://m.test/");
        assert_eq!(found("docker_extra = ['https://e.test/']", Group::Docker), "https://d.test/v2/ https://e.test/v2/");
        assert_eq!(found("docker = 'https://m.test/hub/'", Group::Docker), "https://m.test/hub/v2/");
    }

    #[test]
    fn only_the_default_gem_source_has_its_index_on_another_host() {
        let parse = |text: &str| toml::from_str::<Registries>(text).unwrap();
        let image = Registries::default().or_defaults(&parse("gems = 'https://g.test/'"));
        let found =
            |own: &str| Vec::from_iter(parse(own).or_defaults(&image).of(Group::Gems).into_iter().map(String::from));
        assert_eq!(found(""), ["https://g.test/", "https://index.g.test/"]);
        assert_eq!(found("gems = 'https://m.test/gems/'"), ["https://m.test/gems/"]);
    }

    #[test]
    fn a_login_is_dropped_and_loopback_becomes_the_host() {
        let folder = as_folder(&"http://me:hush@127.0.0.1:4873/npm?token=hush".parse().unwrap()).unwrap();
        assert_eq!(seen_from_guest(&folder).as_str(), "http://host.sbx.internal:4873/npm/");
    }
}
