//! The hosts on which PyPI and cargo keep their files. A client with a lock file goes straight there, and asks no index.

use std::collections::BTreeSet;
use std::time::Duration;

use hyper::HeaderMap;
use url::Url;

use super::{RegistryRequest, file_at};
use crate::Access;
use crate::session::Session;
use sbx_base::sync::lock;
use sbx_net::Destination;
use sbx_packages::address::Asked;
use sbx_packages::registries::seen_from_guest;
use sbx_packages::{Ecosystem, Key, PackageName, PackageRules};
use sbx_policy::Request;

const PATIENCE: Duration = Duration::from_secs(10);
const MAX_KEPT: usize = 16;

fn key(session: &Session, access: &Access, ecosystem: Ecosystem) -> Key {
    let roots = access.registries.of(ecosystem.group());
    let is_used = |host| roots.iter().any(|root| Destination::of_host_url(root).is_some_and(|to| to.host == host));
    let redirects = access.redirects.iter().filter(|redirect| is_used(redirect.host.clone())).map(ToString::to_string);
    session.proxy.packages.roots.and("hosts").and_all(roots.iter().map(Url::to_string).chain(redirects).map(Into::into))
}

impl RegistryRequest<'_> {
    /// Also for later sandboxes that have the same registries.
    pub(super) fn note_host(&self, url: &Url) -> Option<()> {
        let (to, depot) = (Destination::of_url(url)?, self.depot());
        lock(&depot.hosts).insert((to.clone(), self.ecosystem)).then_some(())?;
        let (cache, key) = (depot.cache.as_ref()?, key(self.session, self.access, self.ecosystem));
        let mut kept: BTreeSet<Destination> = cache.get(&key).unwrap_or_default();
        (kept.len() < MAX_KEPT && kept.insert(to)).then(|| cache.put(&key, &kept))?
    }
}

/// Has the registries that the guest may ask say where the files of `name` are, which grants those.
async fn ask(session: &Session, name: &PackageName) -> Option<()> {
    let (access, headers, ecosystem) = (session.access(), HeaderMap::new(), name.ecosystem);
    for root in access.registries.of(ecosystem.group()).iter().map(seen_from_guest) {
        let (url, own) = (root.join("config.json").ok()?, session.beside(&root)?);
        let order = RegistryRequest {
            session: &own,
            access: &access,
            ecosystem,
            url,
            root: Some(root.clone()),
            headers: &headers,
        };
        let _ = if ecosystem == Ecosystem::Cargo {
            order.cargo_settings().await.map(drop)
        } else {
            order.look_up(&root, name).await.map(drop)
        };
    }
    Some(())
}

/// For a download that no rule allows.
pub async fn find_link(session: &Session, download: &Request) -> Option<()> {
    let url = session.url(&download.target.parse().ok()?).filter(|_| ["GET", "HEAD"].contains(&&*download.method))?;
    let is_crate = url.path().ends_with("/download") || url.path().ends_with(".crate");
    match file_at(if is_crate { Ecosystem::Cargo } else { Ecosystem::Pypi }, &url)? {
        Asked::File(package) | Asked::Metadata(package) => ask(session, &package.name).await,
        _ => None,
    }
}

/// For a host that a rule allows whole, and that would be tunnelled. The registries are asked only if rules are at stake.
pub async fn is_file_host(session: &Session, access: &Access) -> bool {
    let depot = &session.proxy.packages;
    let recall = || async {
        for ecosystem in [Ecosystem::Pypi, Ecosystem::Cargo] {
            let kept =
                depot.cache.as_ref().and_then(|cache| cache.get::<Vec<Destination>>(&key(session, access, ecosystem)));
            lock(&depot.hosts).extend(kept.into_iter().flatten().map(|to| (to, ecosystem)));
        }
    };
    let probe = || async {
        for name in ["pypi:pip", "cargo:cargo"].into_iter().flat_map(str::parse::<PackageName>) {
            if !lock(&depot.hosts).iter().any(|(_, known)| *known == name.ecosystem) {
                let _ = tokio::time::timeout(PATIENCE, ask(session, &name)).await;
            }
        }
    };
    depot.recalled.get_or_init(recall).await;
    if access.policy.packages != PackageRules::default() || access.policy.org.is_set() {
        depot.probed.get_or_init(probe).await;
    }
    lock(&depot.hosts).iter().any(|(to, _)| *to == session.destination)
}
