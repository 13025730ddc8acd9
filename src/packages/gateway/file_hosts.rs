//! Remembers the hosts on which PyPI and cargo keep their files, also for later sandboxes that have the same registries.

use super::egress::Settings;
use super::request::RegistryRequest;
use super::state::Gateway;
use crate::Ecosystem;
use crate::cache::Key;
use sbx_base::sync::lock;
use sbx_net::{Destination, Host};
use std::collections::BTreeSet;
use url::Url;

const MAX_CACHED: usize = 16;

impl Gateway {
    fn file_hosts_key(&self, settings: &Settings<'_>, ecosystem: Ecosystem) -> Key {
        let roots = settings.registries.of(ecosystem.group());
        let is_used = |host: &Host| roots.iter().filter_map(Destination::of_host_url).any(|to| to.host == *host);
        let overrides = settings.host_overrides.iter().filter(|it| is_used(&it.host)).map(ToString::to_string);
        self.trust_key.and("hosts").and_all(roots.iter().map(Url::to_string).chain(overrides).map(Into::into))
    }

    pub(super) fn load_file_hosts(&self, settings: &Settings<'_>) {
        let Some(cache) = &self.cache else { return };
        for ecosystem in [Ecosystem::Pypi, Ecosystem::Cargo] {
            let cached: Vec<Destination> = cache.get(&self.file_hosts_key(settings, ecosystem)).unwrap_or_default();
            lock(&self.file_hosts).extend(cached.into_iter().map(|to| (to, ecosystem)));
        }
    }
}

impl RegistryRequest<'_> {
    pub fn note_file_host(&self, url: &Url) {
        let Some(to) = Destination::of_url(url) else { return };
        let is_new = lock(&self.gateway.file_hosts).insert((to.clone(), self.ecosystem));
        if is_new && let Some(cache) = &self.gateway.cache {
            let key = self.gateway.file_hosts_key(&self.egress.settings(), self.ecosystem);
            let mut cached: BTreeSet<Destination> = cache.get(&key).unwrap_or_default();
            if cached.len() < MAX_CACHED && cached.insert(to) {
                cache.put(&key, &cached);
            }
        }
    }
}
