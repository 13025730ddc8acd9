//! Each ecosystem's formats: its URLs, its listings and its package files.

pub(crate) mod apt;
mod cargo;
pub(crate) mod contents;
pub mod deb;
pub(crate) mod listing;
pub(crate) mod npm;
pub mod npm_audit;
pub(crate) mod pypi;
pub mod pypi_api;
pub(crate) mod url_path;

use crate::{Ecosystem, PackageName};
use anyhow::{Result, bail};
use listing::{Listing, Page};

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
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
        let is_whole = reasons.iter().all(Option::is_none);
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
