//! What registries serve: how to tell a package by its address, read its listing and its file, and keep both.

pub mod address;
pub mod apt;
mod cache;
mod cargo;
mod contents;
pub mod deb;
mod digest;
pub mod download_grants;
mod group;
pub mod locks;
pub mod name;
mod npm;
mod pypi;
pub mod registries;
pub mod rules;
#[cfg(test)]
mod tests;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

pub use cache::{Cache, Key, Spool};
pub use contents::Contents;
pub use digest::{Digest, Hasher};
pub use download_grants::DownloadGrants;
pub use group::Group;
pub use name::{Ecosystem, Package, PackageGlob, PackageName};
pub use registries::Registries;
pub use rules::{PackageRules, Unlisted, Withheld};

use sbx_base::time::Timestamp;

/// One file of one version, as its registry lists it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Release {
    pub version: String,
    /// It may be relative. Cargo lists none.
    pub url: String,
    pub digest: Option<Digest>,
    /// That of PyPI's `FILE.metadata`.
    pub metadata: Option<Digest>,
    pub published: Option<Timestamp>,
}

#[derive(Debug, Default)]
pub struct Listing {
    pub releases: Vec<Release>,
    /// What any of them depends on, where the listing says.
    pub needs: Vec<PackageName>,
}

/// A listing as it is sent.
pub struct Page {
    pub kind: String,
    pub text: Vec<u8>,
}

impl Listing {
    pub fn parse(name: &PackageName, text: &[u8]) -> Result<Self> {
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
        match name.ecosystem {
            Ecosystem::Npm => npm::parse(text),
            Ecosystem::Pypi => pypi::parse(name, text),
            Ecosystem::Cargo => cargo::parse(text),
            Ecosystem::Apt => bail!("apt lists no package alone"),
        }
    }

    pub fn has_files(&self) -> bool {
        self.releases.iter().any(|release| release.version != pypi::UNKNOWN)
    }

    /// What to ask a registry for, on behalf of a client that `accepts` this.
    pub fn accept(ecosystem: Ecosystem, accepts: &str, needs_dates: bool) -> &'static str {
        match ecosystem {
            Ecosystem::Npm if accepts.contains("install-v1") && !needs_dates => npm::BRIEF,
            Ecosystem::Npm => "application/json",
            Ecosystem::Pypi if accepts.contains("+json") || needs_dates => pypi::JSON_FIRST,
            Ecosystem::Pypi => "text/html",
            Ecosystem::Cargo | Ecosystem::Apt => "text/plain, */*",
        }
    }

    /// The `text` that this was parsed from, so that a client passes over each release for which there is a reason.
    /// `None` if it can go as it is.
    pub fn withhold(
        &self,
        name: &PackageName,
        text: &[u8],
        reasons: &[Option<String>],
        accepts: &str,
    ) -> Result<Option<Page>> {
        let (text, is_whole) =
            (text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text), reasons.iter().all(Option::is_none));
        let withheld = || {
            self.releases
                .iter()
                .zip(reasons)
                .filter_map(|(release, reason)| Some((&*release.version, reason.as_deref()?)))
        };
        match name.ecosystem {
            Ecosystem::Pypi if is_whole && (accepts.contains("+json") || !pypi::is_json(text)) => Ok(None),
            Ecosystem::Pypi => pypi::withhold(text, reasons, accepts.contains("+json")).map(Some),
            _ if is_whole => Ok(None),
            Ecosystem::Npm => npm::withhold(text, &withheld().collect()).map(Some),
            Ecosystem::Cargo | Ecosystem::Apt => cargo::withhold(text, &withheld().collect()).map(Some),
        }
    }
}
