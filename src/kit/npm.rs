//! A program that is published on npm as one archive. The host fetches and checks it, and a guest unpacks it,
//! so an image needs neither Node nor curl.

use anyhow::{Context, Result, ensure};
use aws_lc_rs::digest::{SHA512, digest};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use sbx_base::arch::Arch;
use sbx_base::error::{Hinted, hinted};
use sbx_base::progress::Progress;
use sbx_detect::{Version, VersionReq};
use sbx_image::Downloader;
use sbx_packages::{Ecosystem, PackageName};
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
    native: Option<Builds>,
    musl: Option<Builds>,
    pub into: String,
    /// Those that go in its `node_modules`. Each has the version that it, or one before it here, asks for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    dependencies: Vec<String>,
}

/// The name of a package that is for one CPU, or one for each.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged, expecting = "a package's name, or a list of them")]
enum Builds {
    One(String),
    ForEachCpu(Vec<String>),
}

impl Builds {
    fn names(&self) -> &[String] {
        match self {
            Self::One(name) => std::slice::from_ref(name),
            Self::ForEachCpu(names) => names,
        }
    }
}

impl Package {
    /// Of all the packages that may be downloaded for it.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let builds = self.native.iter().chain(&self.musl).flat_map(Builds::names);
        [&self.package].into_iter().chain(builds).chain(&self.dependencies).map(String::as_str)
    }
}

/// One archive to download, and the folder that it is for.
pub struct Download {
    label: String,
    archive: Archive,
    pub into: String,
}

pub struct Registry<'a> {
    pub downloader: Downloader,
    pub registries: &'a sbx_packages::Registries,
    /// `Authorization`, by the URL that it is for.
    pub logins: &'a [(Url, String)],
    /// The guest's.
    pub arch: Arch,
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
    /// npm takes a list or a single name, and a `!` excludes one.
    #[serde(default)]
    cpu: serde_json::Value,
    #[serde(default)]
    dependencies: BTreeMap<String, String>,
    #[serde(default)]
    optional_dependencies: BTreeMap<String, String>,
}

#[derive(Clone, Deserialize)]
struct Archive {
    tarball: Url,
    integrity: String,
}

impl Index {
    /// `wanted` is a tag, a version or a range.
    fn choose<'a>(&'a self, wanted: &'a str) -> Option<&'a serde_json::Value> {
        let newest_in_range = || {
            let range: VersionReq = wanted.parse().ok()?;
            let all = self.versions.iter().filter_map(|(text, release)| Some((text.parse::<Version>().ok()?, release)));
            all.filter(|(version, _)| range.matches(version)).max_by(|a, b| a.0.cmp(&b.0)).map(|(_, release)| release)
        };
        let exact = self.tags.get(wanted).map_or(wanted.trim_start_matches('v'), String::as_str);
        self.versions.get(exact).or_else(newest_in_range)
    }
}

impl Release {
    fn runs_on(&self, arch: Arch) -> bool {
        let own = match arch {
            Arch::Amd64 => "x64",
            Arch::Arm64 => "arm64",
        };
        let listed = self.cpu.as_array().map_or(std::slice::from_ref(&self.cpu), Vec::as_slice);
        let (excluded, included): (Vec<_>, Vec<_>) =
            listed.iter().filter_map(|name| name.as_str()).partition(|name| name.starts_with('!'));
        let is_included = included.is_empty() || included.contains(&own) || included.contains(&"any");
        is_included && excluded.iter().all(|name| &name[1..] != own)
    }

    fn wants(&self, name: &str) -> Option<&String> {
        self.optional_dependencies.get(name).or(self.dependencies.get(name))
    }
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

    pub fn index_url(&self, name: &str) -> Result<Url> {
        ensure!(PackageName::new(Ecosystem::Npm, name).is_some(), "`{name}` cannot be the name of a package on npm");
        let scoped = name.split_once('/').and_then(|(scope, _)| self.registries.npm_scopes.get(scope));
        let registry = scoped.or(self.registries.npm.as_ref()).context("no npm registry is known")?;
        Ok(registry.join(&name.replace('/', "%2f"))?)
    }

    fn index(&self, name: &str) -> Result<Index> {
        let index = self.get(&self.index_url(name)?, "application/vnd.npm.install-v1+json", MAX_INDEX)?;
        serde_json::from_slice(&index).context("the registry's response is not a package index")
    }

    pub fn versions(&self, name: &str) -> Result<Vec<String>> {
        Ok(self.index(name)?.versions.into_keys().collect())
    }

    fn release(&self, name: &str, wanted: &str) -> Result<Release> {
        let index = self.index(name)?;
        let newest = || format!("another, such as {}", index.tags.get("latest").map_or("latest", String::as_str));
        let found = index.choose(wanted).ok_or_else(|| hinted(format!("{name} has no version {wanted}"), newest()))?;
        Ok(Release::deserialize(found)?)
    }

    /// `wanted` may be an alias: `npm:NAME@VERSION`.
    fn dependency(&self, of: &Package, name: &str, wanted: &str) -> Result<Release> {
        let (name, version) = wanted.strip_prefix("npm:").and_then(|it| it.rsplit_once('@')).unwrap_or((name, wanted));
        // The user has approved these names, and their registry login may open others.
        if !of.names().any(|listed| listed == name) {
            let problem =
                format!("{} has an alias for {}, which its kit does not list", of.package, name.escape_debug());
            return Err(hinted(problem, "add that name to the kit's `dependencies`"));
        }
        self.release(name, version)
    }

    fn build_for_guest(&self, package: &Package, release: &Release, builds: &Builds) -> Result<Release> {
        for name in builds.names() {
            let Some(wanted) = release.wants(name) else { continue };
            let build = self.dependency(package, name, wanted)?;
            if build.runs_on(self.arch) {
                return Ok(build);
            }
        }
        let (label, names) = (format!("{} {}", package.package, release.version), builds.names().join(" or "));
        Err(hinted(format!("{label} has no {names} for {}", self.arch), "a newer version, or another --arch"))
    }

    /// Its version, and what makes it up.
    pub fn resolve(&self, package: &Package, has_musl: bool) -> Result<(String, Vec<Download>)> {
        let release = self.release(&package.package, &package.version)?;
        let version = release.version.clone();
        let label = format!("{} {version}", package.package);
        let archive = match package.musl.as_ref().filter(|_| has_musl).or(package.native.as_ref()) {
            Some(builds) => self.build_for_guest(package, &release, builds)?.dist,
            None => release.dist.clone(),
        };
        let mut downloads = vec![Download { label, archive, into: package.into.clone() }];
        let mut releases = vec![release];
        for name in &package.dependencies {
            // One list serves all of a package's versions, and not each has all of these.
            let Some(wanted) = releases.iter().find_map(|release| release.wants(name)) else { continue };
            let release = self.dependency(package, name, wanted)?;
            if !release.runs_on(self.arch) {
                continue;
            }
            downloads.push(Download {
                label: format!("{name} {}", release.version),
                archive: release.dist.clone(),
                into: format!("{}/node_modules/{name}", package.into),
            });
            releases.push(release);
        }
        Ok((version, downloads))
    }

    /// A gzipped tar with one folder.
    pub fn fetch(&self, Download { label, archive, .. }: &Download) -> Result<Vec<u8>> {
        let _step = self.progress.step(&format!("Downloading {label}"), None);
        let bytes = self.get(&archive.tarball, "*/*", MAX_ARCHIVE)?;
        let found = format!("sha512-{}", BASE64_STANDARD.encode(digest(&SHA512, &bytes)));
        if !archive.integrity.split(' ').any(|listed| listed == found) {
            return Err(hinted(
                format!("{label} does not match its checksum"),
                "run this again, or use another registry",
            ));
        }
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_release_runs_where_npm_would_install_it() {
        for (cpu, expected) in [
            ("null", [true, true]),
            ("[]", [true, true]),
            (r#"["x64"]"#, [true, false]),
            (r#""arm64""#, [false, true]),
            (r#"["!arm64"]"#, [true, false]),
            (r#"["any"]"#, [true, true]),
            (r#"["arm", "ia32"]"#, [false, false]),
        ] {
            let text = format!(r#"{{"version": "1", "cpu": {cpu}, "dist": {{"tarball": "a:b", "integrity": ""}}}}"#);
            let release: Release = serde_json::from_str(&text).unwrap();
            assert_eq!(Arch::ALL.map(|arch| release.runs_on(arch)), expected, "{cpu}");
        }
    }

    #[test]
    fn a_tag_a_version_or_a_range_chooses_a_release() {
        let versions = ["1.9.0", "1.10.0", "1.11.0-beta.1", "2.0.0"].map(|version| (version.into(), version.into()));
        let index = Index { tags: [("latest".into(), "1.9.0".into())].into(), versions: versions.into() };
        for (wanted, chosen) in [
            ("latest", Some("1.9.0")),
            ("v2.0.0", Some("2.0.0")),
            ("1.11.0-beta.1", Some("1.11.0-beta.1")),
            ("^1.2.0", Some("1.10.0")),
            ("1.9", Some("1.9.0")),
            ("1.9.1", None),
            ("1.9.0-beta.1", None),
            ("next", None),
        ] {
            assert_eq!(index.choose(wanted).and_then(|release| release.as_str()), chosen, "{wanted}");
        }
    }
}
