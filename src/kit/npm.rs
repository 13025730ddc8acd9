//! A program that is published on npm as one archive. The host fetches and checks it, and a guest unpacks it,
//! so an image needs neither Node nor curl.

use anyhow::{Context, Result};
use aws_lc_rs::digest::{SHA512, digest};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use sbx_base::error::{Hinted, hinted};
use sbx_base::progress::Progress;
use sbx_image::Downloader;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use url::Url;

const MAX_INDEX: u64 = 256 << 20;
const MAX_ARCHIVE: u64 = 1 << 30;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Package {
    pub package: String,
    /// A version or a tag.
    version: String,
    /// The optional dependency that is taken in its place, and the one for an image with musl.
    native: Option<String>,
    musl: Option<String>,
    pub into: String,
}

pub struct Registry<'a> {
    pub downloader: Downloader,
    pub registries: &'a sbx_packages::Registries,
    /// `Authorization`, by the URL that it is for.
    pub logins: &'a [(Url, String)],
    pub progress: &'a dyn Progress,
}

#[derive(Deserialize)]
struct Index {
    #[serde(default, rename = "dist-tags")]
    tags: BTreeMap<String, String>,
    versions: BTreeMap<String, serde_json::Value>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Release {
    version: String,
    dist: Archive,
    #[serde(default)]
    optional_dependencies: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct Archive {
    tarball: Url,
    integrity: String,
}

impl Registry<'_> {
    fn get(&self, url: &Url, accept: &str, limit: u64) -> Result<Vec<u8>> {
        let login = self.logins.iter().find(|(registry, _)| registry.origin() == url.origin());
        let headers =
            Vec::from_iter(login.map(|(_, login)| ("authorization", &**login)).into_iter().chain([("accept", accept)]));
        self.downloader
            .with_headers(url, &headers, limit)
            .hint("check the network, or set `npm` under [registries] in config.toml")
    }

    fn index(&self, name: &str) -> Result<Index> {
        let scoped = name.split_once('/').and_then(|(scope, _)| self.registries.npm_scopes.get(scope));
        let registry = scoped.or(self.registries.npm.as_ref()).context("no npm registry is known")?;
        let index =
            self.get(&registry.join(&name.replace('/', "%2f"))?, "application/vnd.npm.install-v1+json", MAX_INDEX)?;
        serde_json::from_slice(&index).context("the registry's response is not a package index")
    }

    pub fn versions(&self, name: &str) -> Result<Vec<String>> {
        Ok(self.index(name)?.versions.into_keys().collect())
    }

    fn release(&self, name: &str, wanted: &str) -> Result<Release> {
        let Index { tags, mut versions } = self.index(name)?;
        let found = versions.remove(tags.get(wanted).map_or(wanted.trim_start_matches('v'), String::as_str));
        let newest = || format!("another, such as {}", tags.get("latest").map_or("latest", String::as_str));
        Ok(serde_json::from_value(found.ok_or_else(|| hinted(format!("{name} has no version {wanted}"), newest()))?)?)
    }

    /// Its version, and a gzipped tar with one folder.
    pub fn fetch(&self, package: &Package, has_musl: bool) -> Result<(String, Vec<u8>)> {
        let mut release = self.release(&package.package, &package.version)?;
        let version = release.version.clone();
        let label = format!("{} {version}", package.package);
        if let Some(native) = package.musl.as_ref().filter(|_| has_musl).or(package.native.as_ref()) {
            let lack = || hinted(format!("{label} has no {native}"), "a newer version");
            let wanted = release.optional_dependencies.get(native).ok_or_else(lack)?;
            let (name, version) =
                wanted.strip_prefix("npm:").and_then(|it| it.rsplit_once('@')).unwrap_or((native, wanted));
            release = self.release(name, version)?;
        }
        let _step = self.progress.step(&format!("Downloading {label}"), None);
        let bytes = self.get(&release.dist.tarball, "*/*", MAX_ARCHIVE)?;
        let found = format!("sha512-{}", BASE64_STANDARD.encode(digest(&SHA512, &bytes)));
        if !release.dist.integrity.split(' ').any(|listed| listed == found) {
            return Err(hinted(
                format!("{label} does not match its checksum"),
                "run this again, or use another registry",
            ));
        }
        Ok((version, bytes))
    }
}
