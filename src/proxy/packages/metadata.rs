//! A registry's listing of one package: it is checked, kept, read for its downloads, and cleared of what is withheld.

use std::io::Read;

use bytes::Bytes;
use hyper::header::{self, HeaderValue};
use hyper::{Response, StatusCode};
use serde::Deserialize;
use tokio::sync::SemaphorePermit;
use url::Url;

use super::expected_digest::ReleaseIndex;
use super::fetch::{Entry, blocking};
use super::{MAX_REMEMBERED, RegistryRequest, Stop, file_at, place, refusal};
use crate::body::{self, Body, whole};
use crate::http::normalize;
use sbx_base::sync::lock;
use sbx_base::time::Timestamp;
use sbx_packages::address::{self, Asked};
use sbx_packages::{Ecosystem, Key, Listing, Package, PackageName, Spool};

/// Compressed or not. The largest in public registries are a third of it.
const MAX_PAGE: usize = 128 << 20;

/// An answer, read whole.
struct Held<'a> {
    entry: Entry,
    /// Where it came from in the end, which is what its links are relative to.
    url: Url,
    raw: Bytes,
    plain: Bytes,
    /// Where it is to be kept, once it has been found sound.
    key: Option<Key>,
    /// The right to hold that much memory.
    _turn: Option<SemaphorePermit<'a>>,
}

fn unusable(error: anyhow::Error) -> Stop {
    Stop::Unusable(format!("its listing cannot be read: {}", sbx_base::error::causes(&error)))
}

impl RegistryRequest<'_> {
    /// The cache's own is used if there is no network, or if the registry says that it has not changed.
    async fn hold(&self, url: &Url, accept: &'static str) -> Result<Held<'_>, Stop> {
        let mut head = self.head(url, accept)?;
        let key = self.key(url, &head)?;
        let cached = self.cached(url, &key, None).await?;
        let tag = cached.as_ref().and_then(|(entry, _)| entry.headers().remove(header::ETAG));
        head.headers.extend(tag.map(|tag| (header::IF_NONE_MATCH, tag)));
        head.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
        let answer = self.follow(url, head, accept).await;
        let _turn = self.session.proxy.index_readers.acquire().await.ok();
        let (entry, url, raw, key) = match (answer, cached) {
            (Ok((url, response)), _) if response.status() == StatusCode::OK => {
                let entry = Entry::of(&response, &url).ok_or(Stop::Offline)?;
                (entry, url, body::collect(response.into_body(), MAX_PAGE).await.map_err(unusable)?, Some(key))
            }
            (Ok((_, response)), cached) if response.status() != StatusCode::NOT_MODIFIED || cached.is_none() => {
                return Err(Stop::Answered(response.into()));
            }
            (Ok(_) | Err(Stop::Offline), Some((entry, mut file))) => {
                let mut raw = Vec::new();
                file.read_to_end(&mut raw).map_err(|error| unusable(error.into()))?;
                (entry.clone(), entry.moved.unwrap_or(url.clone()), raw.into(), None)
            }
            (other, _) => return Err(other.err().unwrap_or(Stop::Offline)),
        };
        let decoder = body::decoded(whole(raw.clone()), &body::encodings(&entry.headers()));
        let decoder = decoder.ok_or_else(|| Stop::Unusable("its listing is compressed in an unknown way".into()))?;
        Ok(Held { entry, url, raw, plain: body::collect(decoder, MAX_PAGE).await.map_err(unusable)?, key, _turn })
    }

    fn keep(&self, held: &Held<'_>, asked: &Url) -> Option<()> {
        let (cache, key) = self.depot().cache.as_ref().zip(held.key.as_ref())?;
        let mut spool = Spool::new(Some(cache), None);
        spool.add(&held.raw);
        self.depot().grew(spool.size);
        let (size, moved) = (spool.size, Some(held.url.clone()).filter(|url| url != asked));
        cache.put(key, &Entry { sha256: spool.finish().ok()?.0, size, moved, ..held.entry.clone() })
    }

    /// Grants the downloads before the client can see them.
    fn link(&self, held: &Held<'_>, root: &Url, name: &PackageName, listing: &Listing) {
        let (depot, mut links) = (self.depot(), self.session.proxy.links());
        let (is_full, mut unnamed) = (lock(&depot.hosts).len() >= MAX_REMEMBERED, lock(&depot.unnamed));
        for release in listing.releases.iter().filter(|release| !release.url.is_empty()) {
            let Ok(url) = held.url.join(&release.url) else { continue };
            let package = Package::new(name.clone(), &release.version);
            let is_named = package.clone().map(Asked::File) == file_at(self.ecosystem, &url);
            let is_near = self.ecosystem == Ecosystem::Pypi || place(&url).starts_with(&place(root));
            match package {
                _ if is_full || (!(is_named && is_near) && unnamed.len() >= MAX_REMEMBERED) => {
                    continue;
                }
                Some(_) if is_named && is_near => _ = self.note_host(&url),
                Some(package) => drop(unnamed.insert(place(&url), (package, root.clone()))),
                None => continue,
            }
            links.grant(&url, &held.entry.server, held.entry.reach);
        }
    }

    async fn read(
        &self,
        root: &Url,
        url: &Url,
        name: &PackageName,
        accepts: &str,
    ) -> Result<(Held<'_>, Listing), Stop> {
        let accept = |needs_dates| Listing::accept(self.ecosystem, accepts, needs_dates);
        let needs_dates = self.access.policy.packages.needs_dates(self.ecosystem);
        let held = match self.hold(url, accept(needs_dates)).await {
            // The form that has dates has all that the other does.
            Err(Stop::Offline) if !needs_dates => self.hold(url, accept(true)).await?,
            other => other?,
        };
        let (plain, own_name) = (held.plain.clone(), name.clone());
        let listing = blocking(move || Listing::parse(&own_name, &plain)).await?.map_err(unusable)?;
        // A page with no file on it may well be one about an outage.
        if listing.has_files() && !self.access.policy.packages.is_offline() {
            self.keep(&held, url);
            self.keep_sheet(root, name, &ReleaseIndex::of(&listing, &held.url));
        }
        self.link(&held, root, name, &listing);
        self.depot().approve_needs(&self.session.access().policy.packages, name, &listing.needs);
        Ok((held, listing))
    }

    /// For a file that is asked for without its listing.
    pub(super) async fn look_up(&self, root: &Url, name: &PackageName) -> Result<ReleaseIndex, Stop> {
        let url = root.join(&format!("./{}", address::of_listing(name))).map_err(|error| unusable(error.into()))?;
        let (held, listing) = self.read(root, &url, name, "install-v1+json").await?;
        Ok(ReleaseIndex::of(&listing, &held.url))
    }

    fn answer(&self, held: Held<'_>) -> Response<Body> {
        let (mut headers, takes) = (held.entry.headers(), normalize::text(self.headers, header::ACCEPT_ENCODING));
        let is_taken = body::encodings(&headers) == ["gzip"] && takes.contains("gzip");
        (!is_taken).then(|| headers.remove(header::CONTENT_ENCODING));
        // The rules may have changed by the time that it is wanted again.
        headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-cache"));
        let mut response = Response::new(whole(if is_taken { held.raw } else { held.plain }));
        *response.headers_mut() = headers;
        response
    }

    pub(super) async fn listing(&self, name: &PackageName) -> Result<Response<Body>, Stop> {
        self.admit(name, None).await?;
        let (accepts, root) = (normalize::text(self.headers, header::ACCEPT), self.root.as_ref().unwrap_or(&self.url));
        let ((held, listing), now) = (self.read(root, &self.url, name, accepts).await?, Timestamp::now());
        // Its links are relative to where it has moved.
        if held.url != self.url
            && self.ecosystem == Ecosystem::Pypi
            && listing.releases.iter().any(|release| Url::parse(&release.url).is_err())
        {
            let moved = Response::builder().status(StatusCode::FOUND).header(header::LOCATION, held.url.as_str());
            return moved.body(Body::default()).map_err(|error| unusable(error.into()));
        }
        let (access, proxy, name) = (self.session.access(), self.session.proxy.clone(), name.clone());
        let host = self.session.destination.host.bare();
        let (plain, accepts) = (held.plain.clone(), accepts.to_owned());
        let page = blocking(move || {
            let judge = |release: &sbx_packages::Release| {
                let package = Package::new(name.clone(), &release.version)?;
                access.policy.admit(&package, release.published, now).err().map(|withheld| (package, withheld))
            };
            let judged = Vec::from_iter(listing.releases.iter().map(judge));
            refusal::record_withheld(&proxy, &host, judged.iter().flatten());
            let reason = |judged: Option<(Package, _)>| {
                judged.and_then(|(package, withheld)| {
                    Stop::Withheld(withheld).explain(&package, proxy.sandbox.as_deref())
                })
            };
            listing.withhold(&name, &plain, &Vec::from_iter(judged.into_iter().map(reason)), &accepts)
        });
        let Some(page) = page.await?.map_err(unusable)? else { return Ok(self.answer(held)) };
        let response =
            Response::builder().header(header::CONTENT_TYPE, page.kind).header(header::CACHE_CONTROL, "no-cache");
        response.body(whole(page.text)).map_err(|error| unusable(error.into()))
    }

    /// `config.json`, which names the folder that all crates are in.
    pub(super) async fn cargo_settings(&self) -> Result<Response<Body>, Stop> {
        #[derive(Deserialize)]
        struct Settings {
            dl: String,
        }
        let held = self.hold(&self.url, "*/*").await?;
        let Settings { dl } = serde_json::from_slice(&held.plain).map_err(|error| unusable(error.into()))?;
        let folder = held.url.join(dl.split('{').next().unwrap_or_default()).map_err(|error| unusable(error.into()))?;
        self.keep(&held, &self.url);
        self.session.proxy.links().grant_folder(&folder, &held.entry.server, held.entry.reach);
        self.note_host(&folder);
        Ok(self.answer(held))
    }
}
