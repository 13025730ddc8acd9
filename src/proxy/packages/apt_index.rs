//! apt's lists of packages, which have the hash of each `.deb`.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::time::Duration;

use http_body_util::BodyExt;
use url::Url;

use super::fetch::blocking;
use super::{RegistryRequest, segments};
use sbx_base::sync::lock;
use sbx_image::debian::SUITE;
use sbx_packages::address::Asked;
use sbx_packages::{Key, Release, Spool, apt};

/// apt gives up on a silent server after twice as long.
const PATIENCE: Duration = Duration::from_secs(15);
const MAX_LISTS: usize = 100;

/// The hash of the newest list for each folder of an archive.
type Lists = BTreeMap<String, String>;

impl RegistryRequest<'_> {
    /// Notes the suite that it is about, if any.
    pub(super) fn note_suite(&self) -> Option<()> {
        let (root, mut suites) = (self.root.clone()?, lock(&self.depot().suites));
        let path = segments(&self.url, root.path());
        (path.first()? == "dists" && suites.len() < MAX_LISTS).then_some(())?;
        suites.entry((root, path.get(1)?.clone())).or_default();
        Some(())
    }

    /// A guest comes with lists, or patches those that it has, and so may never fetch one. Each is tried once.
    fn untried_list(&self) -> Option<Url> {
        let (root, mut suites) = (self.root.as_ref()?, lock(&self.depot().suites));
        let path = segments(&self.url, root.path());
        let (usual, component) = match &Vec::from_iter(path.iter().map(String::as_str))[..] {
            ["pool", "updates", component, ..] => (format!("{SUITE}-security"), component.to_string()),
            ["pool", component, ..] => (SUITE.into(), component.to_string()),
            _ => return None,
        };
        if suites.keys().all(|(known, _)| known != root) {
            suites.insert((root.clone(), usual), Vec::new());
        }
        let ((_, suite), tried) = suites
            .iter_mut()
            .find(|((known, _), tried)| known == root && !tried.contains(&component) && tried.len() < MAX_LISTS)?;
        tried.push(component.clone());
        root.join(&format!("dists/{suite}/{component}/binary-amd64/Packages.xz")).ok()
    }

    fn fetch_list(&self, url: Url) -> Pin<Box<dyn Future<Output = Option<()>> + Send + '_>> {
        Box::pin(async move {
            let mut body = RegistryRequest { url, root: self.root.clone(), ..*self }
                .file(&Asked::Index(None), true)
                .await
                .ok()?
                .into_body();
            while body.frame().await?.is_ok() {}
            None
        })
    }

    pub(super) async fn in_any_list(&self) -> Option<Release> {
        let deadline = tokio::time::Instant::now() + PATIENCE;
        loop {
            if let Some(release) = self.in_kept_lists().await {
                return Some(release);
            }
            let url = self.depot().cache.as_ref().and_then(|_| self.untried_list())?;
            tokio::time::timeout_at(deadline, self.fetch_list(url)).await.ok()?;
        }
    }

    /// Where it belongs among apt's lists, if it is one.
    pub(super) fn list_place(&self) -> Option<(Key, String)> {
        Some((self.key_in(self.root.as_ref()?, "lists")?, apt::listed_folder(self.url.path())?.into()))
    }

    async fn in_kept_lists(&self) -> Option<Release> {
        let (cache, root) = self.depot().cache.clone().zip(self.root.as_ref())?;
        let (lists, file) =
            (cache.get::<Lists>(&self.key_in(root, "lists")?)?, segments(&self.url, root.path()).join("/"));
        let _turn = self.session.proxy.index_readers.acquire().await;
        let search = move |list: String| {
            let key = Key::of(["table", &list]);
            let table = match cache.get::<String>(&key).and_then(|table| cache.file(&table, None)) {
                Some(table) => std::io::read_to_string(table).ok()?,
                None => {
                    let (mut table, mut spool) = (Vec::new(), Spool::new(Some(&cache), None));
                    apt::tabulate(cache.file(&list, None)?, &mut table).ok()?;
                    spool.add(&table);
                    cache.put(&key, &spool.finish().ok()?.0);
                    String::from_utf8(table).ok()?
                }
            };
            apt::find(&table, &file)
        };
        blocking(move || lists.into_values().find_map(search)).await.ok()?
    }
}

pub fn note_list(cache: &sbx_packages::Cache, (key, folder): (Key, String), sha256: &str) {
    let mut lists: Lists = cache.get(&key).unwrap_or_default();
    let has_room = lists.len() < MAX_LISTS || lists.contains_key(&folder);
    if has_room && lists.insert(folder, sha256.into()).as_deref() != Some(sha256) {
        cache.put(&key, &lists);
    }
}
