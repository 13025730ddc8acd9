//! The package gateway: requests to npm, PyPI, cargo and apt are decided by package, answered from the cache, and logged.

mod apt_index;
mod authorize;
mod expected_digest;
mod fetch;
mod file;
mod hosts;
mod metadata;
mod refusal;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use hyper::http::request::Parts;
use hyper::{HeaderMap, Method, Response};
use rustls::pki_types::CertificateDer;
use tokio::sync::OnceCell;
use url::Url;

use crate::body::Body;
pub use hosts::{find_link, is_file_host};
use refusal::Stop;

use crate::refusal::Failure;
use crate::session::Session;
use crate::{Access, IsLocked};
use sbx_base::sync::lock;
use sbx_net::{Destination, RequestPath};
use sbx_packages::address::{self, Asked};
use sbx_packages::registries::seen_from_guest;
use sbx_packages::{Cache, Ecosystem, Group, Key, Package, PackageName, Registries};

/// Of each thing that a guest or a registry can make the gateway remember.
const MAX_REMEMBERED: usize = 50_000;

/// What the gateway of one sandbox has and knows.
pub struct PackageGateway {
    cache: Option<Cache>,
    /// Since the cache was last trimmed.
    stored: AtomicU64,
    /// Stands for the authorities that the host trusts.
    roots: Key,
    /// Stands for a login that no other sandbox is known to share.
    nonce: String,
    is_locked: Option<IsLocked>,
    /// By the user, with all that those need.
    approved: Mutex<HashSet<PackageName>>,
    /// The hosts that listings have linked to.
    hosts: Mutex<HashSet<(Destination, Ecosystem)>>,
    /// Whether those from earlier have been added; and whether the registries have been asked for theirs.
    recalled: OnceCell<()>,
    probed: OnceCell<()>,
    /// The files whose addresses do not tell what they are, with their registries.
    unnamed: Mutex<HashMap<String, (Package, Url)>>,
    /// Of each of apt's archives, those that the guest uses, with the components whose lists the gateway has asked for.
    suites: Mutex<BTreeMap<(Url, String), Vec<String>>>,
}

/// One request to a registry, the guest's or one that it makes necessary.
struct RegistryRequest<'a> {
    session: &'a Session,
    access: &'a Access,
    ecosystem: Ecosystem,
    url: Url,
    /// As the guest writes it. Absent for a file on another host.
    root: Option<Url>,
    /// The client's own.
    headers: &'a HeaderMap,
}

impl PackageGateway {
    pub fn new(
        cache: Option<Cache>,
        is_locked: Option<IsLocked>,
        roots: &[CertificateDer<'static>],
    ) -> anyhow::Result<Self> {
        let (approved, hosts, recalled, probed, unnamed, suites) = Default::default();
        let mut roots = Vec::from_iter(roots.iter().map(AsRef::<[u8]>::as_ref));
        roots.sort_unstable();
        Ok(Self {
            cache,
            stored: u64::MAX.into(),
            roots: Key::of(roots),
            nonce: sbx_base::random::hex::<16>()?,
            is_locked,
            approved,
            hosts,
            recalled,
            probed,
            unnamed,
            suites,
        })
    }

    /// Trims the cache after the first file, and then now and again.
    fn grew(&self, size: u64) {
        let stored = self.stored.load(Relaxed).saturating_add(size);
        let due = self.cache.clone().filter(|cache| stored >= cache.slack());
        self.stored.store(if due.is_some() { 0 } else { stored }, Relaxed);
        due.map(|cache| tokio::task::spawn_blocking(move || cache.trim()));
    }
}

/// The same for each spelling of one address.
fn place(url: &Url) -> String {
    let path = percent_encoding::percent_decode_str(url.path()).decode_utf8_lossy();
    format!("{}{path}", Destination::of_url(url).map(|to| to.to_string()).unwrap_or_default())
}

fn segments(url: &Url, root: &str) -> Vec<String> {
    RequestPath::new(url.path()).below(root).unwrap_or_default().into()
}

/// By the end of its address alone.
fn file_at(ecosystem: Ecosystem, url: &Url) -> Option<Asked> {
    address::file(ecosystem, &Vec::from_iter(segments(url, "/").iter().map(String::as_str)))
}

pub fn is_registry(registries: &Registries, destination: &Destination) -> bool {
    let mut roots = Group::all().filter(|group| Ecosystem::of(*group).is_some()).flat_map(|group| registries.of(group));
    roots.any(|root| Destination::of_host_url(&root).as_ref() == Some(destination))
}

/// Whether it is what a client asks a registry in order to install. Any other page might print the login that it gets.
pub fn is_for_package(registries: &Registries, destination: &Destination, path: &str) -> bool {
    registries.serving(destination, path).is_some_and(|(group, root)| {
        let path = RequestPath::new(path);
        let below = path.below(root.path()).unwrap_or_default();
        address::is_for_package(group, &Vec::from_iter(below.iter().map(String::as_str)))
    })
}

/// The ecosystem, the root and the meaning of `url`. A registry's address may mean nothing that the gateway knows.
fn recognise(session: &Session, access: &Access, url: &Url) -> Option<(Ecosystem, Option<Url>, Option<Asked>)> {
    let (depot, at) = (&session.proxy.packages, place(url));
    if let Some((package, root)) = lock(&depot.unnamed).get(at.strip_suffix(".metadata").unwrap_or(&at)).cloned() {
        let (ecosystem, kind) =
            (package.name.ecosystem, if at.ends_with(".metadata") { Asked::Metadata } else { Asked::File });
        return Some((ecosystem, Some(root), Some(kind(package))));
    }
    let registry = access.registries.serving(&session.destination, url.path());
    let own = registry.and_then(|(group, root)| Some((Ecosystem::of(group)?, root))).map(|(ecosystem, root)| {
        let asked = address::within(ecosystem, &Vec::from_iter(segments(url, root.path()).iter().map(String::as_str)));
        (ecosystem, Some(seen_from_guest(&root)), asked)
    });
    let linked = || {
        let hosts = lock(&depot.hosts);
        let mut here = hosts.iter().filter(|(host, _)| *host == session.destination);
        here.find_map(|(_, ecosystem)| Some((*ecosystem, None, Some(file_at(*ecosystem, url)?))))
    };
    if matches!(own, Some((.., Some(_)))) { own } else { linked().or(own) }
}

/// `None` if the request, which the network's rules allow, is to be sent as it is.
pub async fn serve(session: &Session, head: &Parts, access: &Access) -> Result<Option<Response<Body>>, Failure> {
    let Some(url) = session.url(&head.uri) else { return Ok(None) };
    let Some((ecosystem, root, asked)) = recognise(session, access, &url) else { return Ok(None) };
    let order = RegistryRequest { session, access, ecosystem, url, root, headers: &head.headers };
    let is_offline = access.policy.packages.is_offline();
    let served = match &asked {
        _ if head.method != Method::GET && !is_offline => return Ok(None),
        Some(Asked::About(name)) if !is_offline => match order.admit(name, None).await {
            Ok(()) => return Ok(None),
            Err(stop) => Err(stop),
        },
        None if !is_offline => return Ok(None),
        Some(Asked::Listing(name)) if head.method == Method::GET => order.listing(name).await,
        Some(Asked::Index(_)) if head.method == Method::GET && ecosystem == Ecosystem::Cargo => {
            order.cargo_settings().await
        }
        Some(asked @ (Asked::File(_) | Asked::Metadata(_) | Asked::Index(_)))
            if [Method::GET, Method::HEAD].contains(&head.method) =>
        {
            order.file(asked, head.method == Method::GET).await
        }
        _ => Err(Stop::Offline),
    };
    served.or_else(|stop| order.refuse(asked.as_ref(), stop)).map(Some)
}

impl RegistryRequest<'_> {
    fn depot(&self) -> &PackageGateway {
        &self.session.proxy.packages
    }

    /// Those that may list what it asks for. No other of npm's hears the name, which may be a private one.
    fn roots(&self) -> Vec<Url> {
        let all = self.access.registries.of(self.ecosystem.group());
        match self.root.clone() {
            Some(root) if self.ecosystem != Ecosystem::Pypi => vec![root],
            _ => all.iter().map(seen_from_guest).collect(),
        }
    }
}
