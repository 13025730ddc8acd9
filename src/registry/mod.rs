//! Where each package registry is. sbx names none itself: it asks the user's settings,
//! then the host's own clients, then the clients in the base image.

mod apt;
mod clients;
mod logins;

use crate::error::hinted;
use crate::policy::{Destination, Group, Host};
use anyhow::Result;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use url::Url;

/// For a host with no Debian sources of its own. What it serves is checked against Debian's keys.
const FALLBACK_MIRROR: &str = "https://mirrors.kernel.org/debian/";

/// Addresses from one source. It is also `[registries]` in `config.toml`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Registries {
    pub apt: Option<Url>,
    pub apt_security: Option<Url>,
    pub npm: Option<Url>,
    /// By scope, such as `@company`.
    pub npm_scopes: BTreeMap<String, Url>,
    pub pypi: Option<Url>,
    pub pypi_extra: Vec<Url>,
    pub cargo: Option<Url>,
}

impl Registries {
    /// `self`, completed from the host's clients. A workspace's files are never read.
    pub fn or_from_host(self) -> Result<Self> {
        let mut found = self.or(&clients::Host::this_one().registries());
        found.apt = found.apt.or(FALLBACK_MIRROR.parse().ok());
        for url in found.all() {
            *url = as_folder(url)?;
        }
        Ok(found)
    }

    /// The `Authorization` that the host's own clients would send to each of `in_use` that needs one.
    /// `self` is from the user's settings, logins and all.
    pub fn logins(&self, in_use: &Self) -> Vec<(Url, String)> {
        let host = clients::Host::this_one();
        let written = Vec::from_iter(self.clone().or(&host.registries()).all().map(|url| url.clone()));
        let login = |url: &mut Url| {
            let own = written.iter().find(|written| as_folder(written).is_ok_and(|folder| folder == *url));
            Some((url.clone(), host.login(own.unwrap_or(url))?))
        };
        in_use.clone().all().filter_map(login).collect()
    }

    fn all(&mut self) -> impl Iterator<Item = &mut Url> {
        let single = [&mut self.apt, &mut self.apt_security, &mut self.npm, &mut self.pypi, &mut self.cargo];
        single.into_iter().flatten().chain(self.npm_scopes.values_mut()).chain(&mut self.pypi_extra)
    }

    /// `self`, completed with the defaults that the image's clients reported.
    pub fn or_defaults(self, image: &Self) -> Self {
        let cargo = crates_index::sparse::URL.trim_start_matches("sparse+").parse().ok();
        self.or(image).or(&Self { cargo, ..Self::default() })
    }

    fn or(self, other: &Self) -> Self {
        let other = other.clone();
        Self {
            // The two archives come as a pair: a company's mirror is not mixed with a public one.
            apt_security: if self.apt.is_some() { self.apt_security } else { self.apt_security.or(other.apt_security) },
            apt: self.apt.or(other.apt),
            npm: self.npm.or(other.npm),
            npm_scopes: other.npm_scopes.into_iter().chain(self.npm_scopes).collect(),
            pypi: self.pypi.or(other.pypi),
            pypi_extra: if self.pypi_extra.is_empty() { other.pypi_extra } else { self.pypi_extra },
            cargo: self.cargo.or(other.cargo),
        }
    }

    pub fn of(&self, group: Group) -> Vec<Url> {
        match group {
            Group::Apt => self.apt.iter().chain(&self.apt_security).cloned().collect(),
            Group::Npm => self.npm.iter().chain(self.npm_scopes.values()).cloned().collect(),
            Group::Pypi => self.pypi.iter().chain(&self.pypi_extra).cloned().collect(),
            Group::Cargo => self.cargo.iter().cloned().collect(),
        }
    }
}

/// With a final slash and no login, which must never reach a guest or a log.
fn as_folder(url: &Url) -> Result<Url> {
    let mut folder = url.clone();
    let _ = (folder.set_username(""), folder.set_password(None));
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
        let _ = url.set_host(Some(Host::GUEST_NAME_FOR_HOST));
    }
    url
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_is_dropped_and_loopback_becomes_the_host() {
        let folder = as_folder(&"http://me:hush@127.0.0.1:4873/npm?token=hush".parse().unwrap()).unwrap();
        assert_eq!(seen_from_guest(&folder).as_str(), "http://host.sbx.internal:4873/npm/");
    }
}
