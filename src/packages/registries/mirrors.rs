//! Where a mirror has what a client asks the public registry for.

use super::seen_from_guest;
use crate::{Registries, pypi_api};
use sbx_net::Destination;
use std::collections::BTreeMap;
use url::Url;

impl Registries {
    /// Each of the `defaults` that `self` replaces, with its replacement.
    pub(super) fn mirrors_of(&self, defaults: &Self) -> BTreeMap<Url, Url> {
        let mut mirrors = BTreeMap::new();
        if let (Some(mirror), Some(public)) = (&self.npm, &defaults.npm)
            && mirror != public
        {
            let names = defaults.npm.iter().chain(&defaults.npm_aliases).filter(|name| *name != mirror);
            mirrors.extend(names.map(|name| (name.clone(), mirror.clone())));
        }
        if let (Some(mirror), Some(public)) = (&self.pypi, &defaults.pypi)
            && mirror != public
        {
            mirrors.insert(public.clone(), mirror.clone());
            mirrors.extend(pypi_api::root(public).map(|api| (api, pypi_api::root(mirror).unwrap_or(mirror.clone()))));
        }
        mirrors
    }

    /// The URL, as the guest must write it, of a request's `target` at a mirrored registry.
    pub fn at_mirror(&self, destination: &Destination, target: &str) -> Option<String> {
        self.mirrored.iter().find_map(|(public, mirror)| {
            let is_there = destination.is_of_host_url(public);
            let rest = target.strip_prefix(public.path()).filter(|_| is_there)?;
            Some(format!("{}{rest}", seen_from_guest(mirror)))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_public_url_has_a_place_at_the_mirror_only_if_there_is_one() {
        let parse = |text: &str| toml::from_str::<Registries>(text).unwrap();
        let image =
            parse("npm = 'https://n.test/'\nnpm_aliases = ['https://y.test/']\npypi = 'https://p.test/simple/'");
        let npm = "npm = 'http://127.0.0.1:4873/npm/'";
        let pypi = "pypi = 'https://m.test/all/simple/'";
        for (own, host, target, url) in [
            (npm, "y.test", "/@s%2fa?x", Some("http://host.sbx.internal:4873/npm/@s%2fa?x")),
            (npm, "n.test", "//b.test/", Some("http://host.sbx.internal:4873/npm//b.test/")),
            (pypi, "p.test", "/simple/a/", Some("https://m.test/all/simple/a/")),
            (pypi, "p.test", "/pypi/a/1/json", Some("https://m.test/all/pypi/a/1/json")),
            ("pypi = 'https://m.test/+simple/'", "p.test", "/pypi/a/1/json", Some("https://m.test/+simple/a/1/json")),
            (pypi, "p.test", "/project/a/", None),
            (pypi, "y.test", "/a", None),
            ("npm = 'https://n.test/'", "y.test", "/a", None),
        ] {
            let to = Destination::parse(host, 443).unwrap();
            assert_eq!(parse(own).or_defaults(&image).at_mirror(&to, target).as_deref(), url, "{own} {host}{target}");
        }
    }
}
