//! Finds what a registry has promised of a file: its hash, and when it was published.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use url::Url;

use super::{RegistryRequest, Stop, place};
use sbx_base::time::Timestamp;
use sbx_packages::{Ecosystem, Key, Listing, Package, PackageName, Release};

/// For so long a listing vouches for its files. After that it is fetched again, since a private registry may replace one.
const FRESH: Duration = Duration::from_secs(600);

/// What a listing said, whichever form it came in. Each address in it is a [`place`].
#[derive(Serialize, Deserialize)]
pub struct ReleaseIndex {
    made: Timestamp,
    releases: Vec<Release>,
}

impl ReleaseIndex {
    pub fn of(listing: &Listing, url: &Url) -> Self {
        let whole = |release: &Release| Release {
            url: url.join(&release.url).map(|url| place(&url)).unwrap_or_default(),
            ..release.clone()
        };
        Self { made: Timestamp::now(), releases: listing.releases.iter().map(whole).collect() }
    }

    /// One version may have many wheels.
    fn find(&self, package: &Package, url: &Url) -> Option<Release> {
        let at = place(url);
        let is_it = |release: &&Release| match package.name.ecosystem {
            Ecosystem::Pypi => release.url == at.strip_suffix(".metadata").unwrap_or(&at),
            _ => release.version == package.version,
        };
        self.releases.iter().find(is_it).cloned()
    }
}

impl RegistryRequest<'_> {
    pub(super) fn key_in(&self, root: &Url, name: &str) -> Option<Key> {
        Some(self.key(root, &self.head(root, "").ok()?).ok()?.and(name))
    }

    pub(super) fn keep_sheet(&self, root: &Url, name: &PackageName, sheet: &ReleaseIndex) -> Option<()> {
        self.depot().cache.as_ref()?.put(&self.key_in(root, &name.to_string())?, sheet)
    }

    /// `None` if no listing has it. The error is why one could not be had, if that matters.
    pub(super) async fn promise(&self, package: &Package) -> Result<Option<Release>, Stop> {
        let (rules, cache) = (&self.access.policy.packages, self.depot().cache.as_ref());
        let (needs_dates, mut failure) = (rules.needs_dates(self.ecosystem), None);
        if self.ecosystem == Ecosystem::Apt {
            return Ok(self.in_any_list().await);
        }
        let kept = |root: &Url| {
            let sheet: ReleaseIndex = cache?.get(&self.key_in(root, &package.name.to_string())?)?;
            let is_fresh = rules.is_offline() || Timestamp::now().since(sheet.made) < FRESH;
            sheet.find(package, &self.url).filter(|release| is_fresh && (release.published.is_some() || !needs_dates))
        };
        if let Some(release) = self.roots().iter().find_map(kept) {
            return Ok(Some(release));
        }
        for root in self.roots().iter().filter(|_| cache.is_some() || needs_dates) {
            match self.look_up(root, &package.name).await {
                Ok(sheet) if let Some(release) = sheet.find(package, &self.url) => return Ok(Some(release)),
                Err(stop @ (Stop::Unusable(_) | Stop::Offline)) if needs_dates => failure = Some(stop),
                _ => {}
            }
        }
        failure.map_or(Ok(None), Err)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::packages::fetch::Entry;
    use sbx_packages::Cache;

    #[test]
    fn the_fixture_of_a_cache_leads_from_an_entry_to_its_file() {
        let fixtures = sbx_testing::Fixtures::new();
        let cache = Cache::new(&fixtures.home().cache, None);
        let (sheet, entry): (ReleaseIndex, Entry) =
            cache.get(&Key::of(["sheet"])).zip(cache.get(&Key::of(["file"]))).unwrap();
        assert_eq!((&*sheet.releases[0].version, entry.contents.has_scripts), ("1.0.0", Some(false)));
        let file = cache.file(&entry.sha256, Some(sheet.releases[0].digest.as_ref().unwrap())).unwrap();
        assert_eq!(file.metadata().unwrap().len(), entry.size);
    }
}
