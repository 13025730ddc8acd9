//! Tells from a path what a client is asking a registry for.

use super::npm_audit;
use crate::{Digest, Ecosystem, Group, Package, PackageName};

const SOURCE_ARCHIVES: [&str; 5] = [".tar.gz", ".zip", ".tar.bz2", ".tar.xz", ".tgz"];

/// What a URL at a registry refers to.
#[derive(Clone, Debug, PartialEq)]
pub enum Resource {
    Listing(PackageName),
    /// JSON that is read in order to install, and grants no download: one version's at npm, a project's in PyPI's API.
    Manifest(PackageName),
    /// Some other page of a package's.
    About(PackageName),
    /// The page of one release in PyPI's JSON API.
    ReleasePage(Package),
    File(Package),
    /// PyPI's `FILE.metadata`.
    Metadata(Package),
    /// What a client reads before any package: cargo's settings and apt's lists. One of those may be named by its hash.
    Index(Option<Digest>),
}

fn package(ecosystem: Ecosystem, name: &str, version: &str) -> Option<Package> {
    Package::new(PackageName::new(ecosystem, name)?, version)
}

/// Splits `NAME-VERSION`, where either may hold a dash, at the first place where a version could start.
fn split(stem: &str, is_version: impl Fn(&str) -> bool) -> Option<(&str, &str)> {
    stem.match_indices('-').map(|(at, _)| (&stem[..at], &stem[at + 1..])).find(|(_, version)| is_version(version))
}

/// A wheel or a source archive.
pub fn python_file(file: &str) -> Option<Package> {
    let (name, version) = match file.strip_suffix(".whl").or(file.strip_suffix(".egg")) {
        Some(wheel) => wheel.split('-').next().zip(wheel.split('-').nth(1))?,
        None => SOURCE_ARCHIVES.iter().find_map(|ending| file.strip_suffix(ending))?.rsplit_once('-')?,
    };
    package(Ecosystem::Pypi, name, version)
}

/// By the end of its path alone, wherever it is.
pub fn file(ecosystem: Ecosystem, path: &[&str]) -> Option<Resource> {
    let (last, before) = path.split_last()?;
    let found = match ecosystem {
        Ecosystem::Pypi if let Some(file) = last.strip_suffix(".metadata") => {
            return python_file(file).map(Resource::Metadata);
        }
        Ecosystem::Pypi => python_file(last),
        Ecosystem::Npm => {
            let (name, short) = match before[..before.iter().rposition(|part| *part == "-")?] {
                [.., scope, name] if scope.starts_with('@') => (format!("{scope}/{name}"), name),
                [.., name] => (name.into(), name),
                [] => return None,
            };
            let stem = last.strip_suffix(".tgz")?;
            let version = stem.strip_prefix(short).and_then(|rest| rest.strip_prefix('-'));
            package(
                ecosystem,
                &name,
                version.or(split(stem, |rest| semver::Version::parse(rest).is_ok()).map(|parts| parts.1))?,
            )
        }
        Ecosystem::Cargo => {
            let is_version = |text: &str| semver::Version::parse(text).is_ok();
            let (name, version) = match path {
                [.., name, version, "download"] | [.., name, version] if is_version(version) => (*name, *version),
                _ => split(last.strip_suffix(".crate")?, is_version)?,
            };
            package(ecosystem, name, version)
        }
        Ecosystem::Apt => {
            let mut parts = last.strip_suffix(".deb").or(last.strip_suffix(".udeb"))?.split('_');
            package(ecosystem, parts.next()?, parts.next()?)
        }
    };
    found.map(Resource::File)
}

/// `path` is what follows the root of PyPI's JSON API.
pub fn within_pypi_api(path: &[&str]) -> Option<Resource> {
    match path {
        [name, "json"] => PackageName::new(Ecosystem::Pypi, name).map(Resource::Manifest),
        [name, version, "json"] => package(Ecosystem::Pypi, name, version).map(Resource::ReleasePage),
        _ => None,
    }
}

/// `path` is what follows the registry's root.
pub fn within(ecosystem: Ecosystem, path: &[&str]) -> Option<Resource> {
    let listing = |name: &str| PackageName::new(ecosystem, name).map(Resource::Listing);
    let npm_page = |name: &str, page: &str| {
        let is_version = page == "latest" || semver::Version::parse(page).is_ok();
        PackageName::new(ecosystem, name).map(if is_version { Resource::Manifest } else { Resource::About })
    };
    match (ecosystem, path) {
        (Ecosystem::Npm | Ecosystem::Pypi, [name]) => file(ecosystem, path).or_else(|| listing(name)),
        (Ecosystem::Npm, [scope, name]) if scope.starts_with('@') => listing(&format!("{scope}/{name}")),
        (Ecosystem::Npm, [scope, name, page]) if scope.starts_with('@') => npm_page(&format!("{scope}/{name}"), page),
        (Ecosystem::Npm, [name, page]) => npm_page(name, page),
        (Ecosystem::Pypi, [name, "index.html"]) => PackageName::new(ecosystem, name).map(Resource::About),
        // Where a client is sent for the API of a mirror that has no place for it.
        (Ecosystem::Pypi, [.., "json"]) => within_pypi_api(path),
        (Ecosystem::Cargo, ["config.json"]) => Some(Resource::Index(None)),
        (Ecosystem::Cargo, [.., name]) if cargo_path(name).eq_ignore_ascii_case(&path.join("/")) => listing(name),
        (Ecosystem::Apt, ["dists", .., "by-hash", algorithm, hex]) => {
            Some(Resource::Index(Digest::from_hex(algorithm, hex)))
        }
        (Ecosystem::Apt, ["dists", ..]) => file(ecosystem, path).or(Some(Resource::Index(None))),
        _ => file(ecosystem, path),
    }
}

/// Whether a client asks that in order to install. `path` is what follows the registry's root.
pub fn is_for_package(group: Group, path: &[&str]) -> bool {
    match (Ecosystem::of(group), group, path) {
        (_, Group::Npm, _) if npm_audit::PATHS.contains(&&*path.join("/")) => true,
        (Some(ecosystem), _, _) => match within(ecosystem, path) {
            Some(Resource::About(_)) => ecosystem != Ecosystem::Npm,
            asked => asked.is_some(),
        },
        (_, Group::Go, [.., "@v", _] | [.., "@latest"] | ["sumdb", _, ..] | ["lookup" | "tile", ..] | ["latest"]) => {
            true
        }
        (_, Group::Maven, [.., last]) if last.starts_with("maven-metadata.xml") || last.starts_with("prefixes.txt") => {
            true
        }
        (_, Group::Maven, [_, .., artifact, _, file]) => {
            file.starts_with(&format!("{artifact}-")) || file.starts_with("ivy-")
        }
        (_, Group::Docker, [] | [_, .., "manifests" | "blobs" | "referrers", _] | [_, .., "tags", "list"]) => true,
        // The archives from which images install.
        (_, Group::Docker, [.., last]) => {
            last.ends_with(".apk") || *last == "APKINDEX.tar.gz" || within(Ecosystem::Apt, path).is_some()
        }
        (_, Group::Conda, [_platform, file]) => {
            file.starts_with("repodata") || [".conda", ".tar.bz2", ".msgpack.zst"].iter().any(|end| file.ends_with(end))
        }
        (_, Group::Gems, [] | ["versions" | "names"] | ["info" | "gems", _] | ["quick", _, _]) => true,
        (_, Group::Gems, ["api", "v1", "dependencies"]) => true,
        (_, Group::Gems, [file]) => file.ends_with("specs.4.8.gz"),
        _ => false,
    }
}

fn cargo_path(name: &str) -> String {
    let name = name.to_ascii_lowercase();
    let part = |range: std::ops::Range<usize>| name.get(range).unwrap_or_default();
    match name.len() {
        length @ ..=2 => format!("{length}/{name}"),
        3 => format!("3/{}/{name}", part(0..1)),
        _ => format!("{}/{}/{name}", part(0..2), part(2..4)),
    }
}

/// From the registry's root.
pub fn of_listing(name: &PackageName) -> String {
    match name.ecosystem {
        Ecosystem::Npm => name.as_str().replace('/', "%2f"),
        Ecosystem::Cargo => cargo_path(name.as_str()),
        Ecosystem::Pypi | Ecosystem::Apt => format!("{}/", name.as_str()),
    }
}
