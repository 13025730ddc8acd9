//! Finds the digest of a `.deb`, and fetches apt's lists for that if the guest has not.

use super::apt_lists::{self, MAX_LISTS};
use super::download::Expected;
use super::request::{RegistryRequest, blocking, segments};
use crate::DEBIAN_SUITE;
use crate::formats::listing::Release;
use http_body_util::BodyExt;
use sbx_base::arch::Arch;
use sbx_base::sync::lock;
use std::time::Duration;
use url::Url;

/// apt gives up on a silent server after twice as long.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(15);

impl RegistryRequest<'_> {
    /// Notes the suite that this request is about, if any.
    pub fn note_suite(&self) {
        let Some(root) = &self.root else { return };
        let mut suites = lock(&self.gateway.apt_suites);
        if let [first, suite, ..] = &segments(&self.url, root.path())[..]
            && first == "dists"
            && suites.len() < MAX_LISTS
        {
            suites.entry((root.clone(), suite.clone())).or_default();
        }
    }

    pub async fn find_in_apt_lists(&self) -> Option<Release> {
        self.gateway.cache.as_ref()?;
        let deadline = tokio::time::Instant::now() + LOOKUP_TIMEOUT;
        loop {
            if let Some(release) = self.find_in_cached_lists().await {
                return Some(release);
            }
            tokio::time::timeout_at(deadline, self.fetch_list(self.untried_list()?)).await.ok()?;
        }
    }

    async fn find_in_cached_lists(&self) -> Option<Release> {
        let cache = self.gateway.cache.clone()?;
        let archive = self.apt_archive_key()?;
        let file = segments(&self.url, self.root.as_ref()?.path()).join("/");
        let _permit = self.gateway.listing_readers.acquire().await;
        blocking(move || apt_lists::find(&cache, &archive, &file)).await.ok()?
    }

    /// A guest comes with lists, or patches those that it has, and so may never fetch one. Each is tried once.
    fn untried_list(&self) -> Option<Url> {
        let root = self.root.as_ref()?;
        let path = segments(&self.url, root.path());
        let (default_suite, component) = match &Vec::from_iter(path.iter().map(String::as_str))[..] {
            ["pool", "updates", component, ..] => (format!("{DEBIAN_SUITE}-security"), component.to_string()),
            ["pool", component, ..] => (DEBIAN_SUITE.into(), component.to_string()),
            _ => return None,
        };
        // A package for all architectures is in each one's list.
        let is_its_own = |arch: &Arch| self.url.path().ends_with(&format!("_{arch}.deb"));
        let list = format!("{component}/binary-{}", Arch::ALL.into_iter().find(is_its_own).unwrap_or(Arch::HOST));
        let mut suites = lock(&self.gateway.apt_suites);
        if suites.keys().all(|(known, _)| known != root) {
            suites.insert((root.clone(), default_suite), Vec::new());
        }
        let ((_, suite), tried) = suites
            .iter_mut()
            .find(|((known, _), tried)| known == root && !tried.contains(&list) && tried.len() < MAX_LISTS)?;
        tried.push(list.clone());
        root.join(&format!("dists/{suite}/{list}/Packages.xz")).ok()
    }

    /// Reads it through, which puts it in the cache. If that fails, the next list is tried.
    async fn fetch_list(&self, url: Url) {
        let request = RegistryRequest { url, ..self.clone() };
        if let Ok(response) = request.download(Expected::default()).await {
            let mut body = response.into_body();
            while let Some(Ok(_)) = body.frame().await {}
        }
    }
}
