//! The URLs that allowed servers have pointed to, which one sandbox may then ask for.

use sbx_net::{Destination, Host, Method, PathGlob, Reach, RequestPath};
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use url::{Position, Url};

/// The newest this many links are always remembered, and at most twice as many.
const GENERATION: usize = 200_000;
/// The same, for follow-ups. Each is used within minutes.
const FOLLOW_UP_GENERATION: usize = 10_000;
const MAX_HOSTS: usize = 256;
const MAX_FOLDERS: usize = 16;

#[derive(Default)]
pub struct LinkGrants {
    hosts: HashMap<Destination, GrantedHost>,
    /// Digests rather than URLs: one index page can list ten thousand files.
    recent: HashSet<u128>,
    older: HashSet<u128>,
    /// The newer generation comes first.
    follow_ups: [FollowUps; 2],
}

#[derive(Default)]
struct FollowUps {
    hosts: HashSet<Destination>,
    /// By the digests of their methods and URLs.
    requests: HashMap<u128, FollowUp>,
}

/// One request that a server told its client to make next, such as the upload of a Git LFS object.
#[derive(Clone)]
pub struct FollowUp {
    pub referrer: Arc<Referrer>,
    pub reach: Reach,
}

/// The request whose response named a follow-up.
pub struct Referrer {
    pub destination: Destination,
    pub method: String,
    pub path: String,
}

struct GrantedHost {
    reach: Reach,
    folders: Vec<GrantedPaths>,
}

struct GrantedPaths {
    paths: PathGlob,
    /// As in [`Link`].
    is_same_host: bool,
}

/// What a link allows.
#[derive(Clone, Copy)]
pub struct Link {
    pub reach: Reach,
    /// The registry linked to its own host, where its login applies.
    pub is_same_host: bool,
}

/// `kind` tells apart the grants of one URL.
fn digest(destination: &Destination, target: &str, kind: impl std::fmt::Display) -> u128 {
    // Clients differ over which characters of a link they escape.
    let target = percent_encoding::percent_decode_str(target).decode_utf8_lossy();
    let hash =
        aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, format!("{kind} {destination} {target}").as_bytes());
    hash.as_ref().first_chunk().map_or(0, |bytes| u128::from_ne_bytes(*bytes))
}

impl LinkGrants {
    fn host(&mut self, destination: &Destination, registry: &Destination, reach: Reach) -> Option<&mut GrantedHost> {
        let fits = self.hosts.len() < MAX_HOSTS || self.hosts.contains_key(destination);
        // A link leads to the host only from the very server that it leads to.
        let reach = if destination == registry { reach } else { reach.min(Reach::Private) };
        fits.then(|| self.hosts.entry(destination.clone()).or_insert(GrantedHost { reach, folders: vec![] }))
    }

    /// `reach` is that of the address at which the `registry` responded.
    pub fn grant(&mut self, url: &Url, registry: &Destination, reach: Reach) {
        let Some(to) = Destination::of_url(url).filter(|to| self.host(to, registry, reach).is_some()) else { return };
        if self.recent.len() >= GENERATION {
            self.older = std::mem::take(&mut self.recent);
        }
        self.recent.insert(digest(&to, &url[Position::BeforePath..Position::AfterQuery], to == *registry));
    }

    /// Grants all below `url`, for a registry that names a folder instead of each file.
    pub fn grant_folder(&mut self, url: &Url, registry: &Destination, reach: Reach) {
        self.grant_paths(url, PathGlob::below(url.path()), registry, reach);
    }

    /// Grants the path of `url`, with any query.
    pub fn grant_path(&mut self, url: &Url, registry: &Destination, reach: Reach) {
        self.grant_paths(url, RequestPath::new(url.path()).exactly(), registry, reach);
    }

    fn grant_paths(&mut self, url: &Url, paths: Option<PathGlob>, registry: &Destination, reach: Reach) {
        if let Some((to, folder)) = Destination::of_url(url).zip(paths)
            && let Some(host) = self.host(&to, registry, reach)
            && host.folders.len() < MAX_FOLDERS
            && host.folders.iter().all(|known| known.paths != folder)
        {
            host.folders.push(GrantedPaths { paths: folder, is_same_host: to == *registry });
        }
    }

    /// Grants this method at this URL, query and all.
    pub fn grant_follow_up(&mut self, method: Method, url: &Url, follow_up: FollowUp) {
        let Some(to) = Destination::of_url(url) else { return };
        let [recent, older] = &mut self.follow_ups;
        if recent.requests.len() >= FOLLOW_UP_GENERATION || recent.hosts.len() >= MAX_HOSTS {
            *older = std::mem::take(recent);
        }
        recent.requests.insert(digest(&to, &url[Position::BeforePath..Position::AfterQuery], method), follow_up);
        recent.hosts.insert(to);
    }

    pub fn follow_up(&self, destination: &Destination, method: &str, target: &str) -> Option<&FollowUp> {
        let mut generations = self.follow_ups.iter().filter(|generation| generation.hosts.contains(destination));
        generations.find_map(|generation| generation.requests.get(&digest(destination, target, method)))
    }

    pub fn name(&self, host: &Host) -> bool {
        let of_follow_ups = self.follow_ups.iter().flat_map(|generation| &generation.hosts);
        self.hosts.keys().chain(of_follow_ups).any(|known| known.host == *host)
    }

    pub fn lead_to_follow_up(&self, destination: &Destination) -> bool {
        self.follow_ups.iter().any(|generation| generation.hosts.contains(destination))
    }

    pub fn lead_to(&self, destination: &Destination) -> bool {
        self.hosts.contains_key(destination)
    }

    pub fn cover(&self, destination: &Destination, target: &str, path: &RequestPath) -> Option<Link> {
        let host = self.hosts.get(destination)?;
        let covers = |is_same_host: &bool| {
            let listed = |target| {
                [&self.recent, &self.older]
                    .iter()
                    .any(|links| links.contains(&digest(destination, target, *is_same_host)))
            };
            // Python's indexes keep a file's metadata at its own URL plus this suffix.
            listed(target)
                || target.strip_suffix(".metadata").is_some_and(listed)
                || host
                    .folders
                    .iter()
                    .any(|folder| folder.is_same_host == *is_same_host && folder.paths.surely_matches(path))
        };
        [true, false].into_iter().find(covers).map(|is_same_host| Link { reach: host.reach, is_same_host })
    }
}
