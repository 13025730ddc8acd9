//! Downloads that a registry pointed to, which one sandbox may then fetch.

use super::{Destination, PathGlob, Reach, RequestPath};
use std::collections::{HashMap, HashSet};
use url::{Position, Url};

/// The newest this many links are always remembered, and at most twice as many.
const GENERATION: usize = 200_000;
const MAX_HOSTS: usize = 256;
const MAX_FOLDERS: usize = 16;

#[derive(Default)]
pub struct Links {
    hosts: HashMap<Destination, Linked>,
    /// Digests rather than URLs: one index page can list ten thousand files.
    recent: HashSet<u128>,
    older: HashSet<u128>,
}

struct Linked {
    reach: Reach,
    folders: Vec<PathGlob>,
}

fn digest(destination: &Destination, target: &str) -> u128 {
    // Clients differ over which characters of a link they escape.
    let target = percent_encoding::percent_decode_str(target).decode_utf8_lossy();
    let hash = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, format!("{destination} {target}").as_bytes());
    hash.as_ref().first_chunk().map_or(0, |bytes| u128::from_ne_bytes(*bytes))
}

impl Links {
    fn host(&mut self, destination: &Destination, reach: Reach) -> Option<&mut Linked> {
        let fits = self.hosts.len() < MAX_HOSTS || self.hosts.contains_key(destination);
        // A link never leads to this computer, whatever the registry is.
        fits.then(|| {
            self.hosts
                .entry(destination.clone())
                .or_insert(Linked { reach: reach.min(Reach::Private), folders: vec![] })
        })
    }

    /// `reach` is that of the address at which the registry answered.
    pub fn grant(&mut self, url: &Url, reach: Reach) {
        let Some(destination) = Destination::of_url(url).filter(|to| self.host(to, reach).is_some()) else { return };
        if self.recent.len() >= GENERATION {
            self.older = std::mem::take(&mut self.recent);
        }
        self.recent.insert(digest(&destination, &url[Position::BeforePath..Position::AfterQuery]));
    }

    /// Grants all below `url`, for a registry that names a folder instead of each file.
    pub fn grant_folder(&mut self, url: &Url, reach: Reach) {
        if let Some((destination, folder)) = Destination::of_url(url).zip(PathGlob::below(url.path()))
            && let Some(host) = self.host(&destination, reach)
            && host.folders.len() < MAX_FOLDERS
            && !host.folders.contains(&folder)
        {
            host.folders.push(folder);
        }
    }

    pub(super) fn lead_to(&self, destination: &Destination) -> bool {
        self.hosts.contains_key(destination)
    }

    pub(super) fn cover(&self, destination: &Destination, target: &str, path: &RequestPath) -> Option<Reach> {
        let host = self.hosts.get(destination)?;
        let listed =
            |target| [&self.recent, &self.older].iter().any(|links| links.contains(&digest(destination, target)));
        // Python's indexes keep a file's metadata at its own address plus this suffix.
        let covered = listed(target) || target.strip_suffix(".metadata").is_some_and(listed);
        (covered || host.folders.iter().any(|folder| folder.surely_matches(path))).then_some(host.reach)
    }
}
