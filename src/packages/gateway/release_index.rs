//! What a listing said of its files, kept so that a download can be checked without fetching the listing again.

use super::request::canonical;
use crate::formats::listing::{Listing, Release};
use crate::{Ecosystem, Package};
use sbx_base::time::Timestamp;
use serde::{Deserialize, Serialize};
use std::time::Duration;
use url::Url;

/// For so long a listing vouches for its files. After that it is fetched again, since a private registry may replace one.
const MAX_AGE: Duration = Duration::from_secs(600);

/// Each URL in it is [`canonical`].
#[derive(Serialize, Deserialize)]
pub struct ReleaseIndex {
    made: Timestamp,
    releases: Vec<Release>,
}

impl ReleaseIndex {
    pub fn of(listing: &Listing, url: &Url) -> Self {
        let absolute = |release: &Release| Release {
            url: url.join(&release.url).map(|url| canonical(&url)).unwrap_or_default(),
            ..release.clone()
        };
        Self { made: Timestamp::now(), releases: listing.releases.iter().map(absolute).collect() }
    }

    pub fn is_fresh(&self) -> bool {
        Timestamp::now().since(self.made) < MAX_AGE
    }

    /// One version may have many wheels.
    pub fn find(&self, package: &Package, url: &Url) -> Option<Release> {
        let url = canonical(url);
        let is_it = |release: &&Release| match package.name.ecosystem {
            Ecosystem::Pypi => release.url == url.strip_suffix(".metadata").unwrap_or(&url),
            _ => release.version == package.version,
        };
        self.releases.iter().find(is_it).cloned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cache::{Cache, Key};
    use crate::gateway::fetch::CacheEntry;

    #[test]
    fn the_fixture_of_a_cache_leads_from_an_entry_to_its_file() {
        let fixtures = sbx_testing::Fixtures::new();
        let cache = Cache::new(&fixtures.home().cache, None);
        let index: ReleaseIndex = cache.get(&Key::of(["sheet"])).unwrap();
        let entry: CacheEntry = cache.get(&Key::of(["file"])).unwrap();
        assert_eq!((&*index.releases[0].version, entry.contents.has_scripts), ("1.0.0", Some(false)));
        let file = cache.file(&entry.sha256, Some(index.releases[0].digest.as_ref().unwrap())).unwrap();
        assert_eq!(file.metadata().unwrap().len(), entry.size);
    }
}
