//! Finds what a registry lists for a file: its digest, and when it was published.

use super::release_index::ReleaseIndex;
use super::request::{NotServed, RegistryRequest};
use crate::formats::listing::Release;
use crate::registries::seen_from_guest;
use crate::{Ecosystem, Package};
use url::Url;

impl RegistryRequest<'_> {
    /// `None` if no listing has it. The error is why one could not be had, if that matters.
    pub async fn listed_release(&self, package: &Package) -> Result<Option<Release>, NotServed> {
        if self.ecosystem == Ecosystem::Apt {
            return Ok(self.find_in_apt_lists().await);
        }
        let roots = self.candidate_roots();
        if let Some(release) = roots.iter().find_map(|root| self.cached_release(root, package)) {
            return Ok(Some(release));
        }
        let needs_dates = self.rules().needs_dates(self.ecosystem);
        if self.gateway.cache.is_none() && !needs_dates {
            return Ok(None);
        }
        let mut failure = None;
        for root in &roots {
            match self.look_up(root, &package.name).await {
                Ok(index) if let Some(release) = index.find(package, &self.url) => return Ok(Some(release)),
                Err(error @ (NotServed::BadResponse(_) | NotServed::Offline)) if needs_dates => failure = Some(error),
                // Another registry may list it. If none does, the file is served unverified.
                Err(error) => error.log_lookup(root),
                Ok(_) => {}
            }
        }
        failure.map_or(Ok(None), Err)
    }

    fn cached_release(&self, root: &Url, package: &Package) -> Option<Release> {
        let cache = self.gateway.cache.as_ref()?;
        let index: ReleaseIndex = cache.get(&self.cache_key_in(root, &package.name.to_string())?)?;
        if !index.is_fresh() && !self.rules().is_offline() {
            return None;
        }
        let needs_dates = self.rules().needs_dates(self.ecosystem);
        index.find(package, &self.url).filter(|release| release.published.is_some() || !needs_dates)
    }

    /// The registries that may list it. No other of npm's hears the name, which may be a private one.
    fn candidate_roots(&self) -> Vec<Url> {
        match self.root.clone() {
            Some(root) if self.ecosystem != Ecosystem::Pypi => vec![root],
            _ => self.egress.settings().registries.of(self.ecosystem.group()).iter().map(seen_from_guest).collect(),
        }
    }
}
