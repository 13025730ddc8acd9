//! A registry's listing of one package: it is checked, cached, read for its downloads, and cleared of what is withheld.

use super::fetch::CacheEntry;
use super::refusal;
use super::release_index::ReleaseIndex;
use super::request::{NotServed, RegistryRequest, blocking, canonical, file_at};
use super::state::MAX_REMEMBERED;
use crate::cache::{Key, Spool};
use crate::formats::listing::{Listing, Release};
use crate::formats::url_path::{self, Resource};
use crate::{Ecosystem, Package, PackageName};
use bytes::Bytes;
use hyper::header::{self, HeaderValue};
use hyper::{Response, StatusCode};
use sbx_base::sync::lock;
use sbx_base::time::Timestamp;
use sbx_net::body::{self, Body, header_text, whole};
use serde::Deserialize;
use std::io::Read;
use tokio::sync::SemaphorePermit;
use url::Url;

/// Compressed or not. The largest in public registries are a third of it.
const MAX_PAGE: usize = 128 << 20;

/// A response, read whole.
pub struct BufferedPage<'a> {
    entry: CacheEntry,
    /// Where it came from in the end, which is what its links are relative to.
    pub url: Url,
    raw: Bytes,
    pub decoded: Bytes,
    /// Where it is to be cached, once it has been found sound. Absent if it came from the cache.
    key: Option<Key>,
    /// The right to hold that much memory.
    _permit: Option<SemaphorePermit<'a>>,
}

pub fn unreadable(error: impl Into<anyhow::Error>) -> NotServed {
    NotServed::BadResponse(format!("its listing cannot be read: {}", sbx_base::error::causes(&error.into())))
}

impl RegistryRequest<'_> {
    pub async fn serve_listing(&self, name: &PackageName) -> Result<Response<Body>, NotServed> {
        self.authorize(name, None).await?;
        let accepts = header_text(self.headers, header::ACCEPT);
        let root = self.root.as_ref().unwrap_or(&self.url);
        let (page, listing) = self.read_listing(root, &self.url, name, accepts).await?;
        // Its links are relative to where it has moved.
        if page.url != self.url
            && self.ecosystem == Ecosystem::Pypi
            && listing.releases.iter().any(|release| Url::parse(&release.url).is_err())
        {
            let moved = Response::builder().status(StatusCode::FOUND).header(header::LOCATION, page.url.as_str());
            return moved.body(Body::default()).map_err(unreadable);
        }

        let why_withheld = self.why_withheld(name);
        let name = name.clone();
        let text = page.decoded.clone();
        let accepts = accepts.to_owned();
        let filtered = blocking(move || listing.withhold(&name, &text, &why_withheld(&listing.releases), &accepts));
        let Some(filtered) = filtered.await?.map_err(unreadable)? else { return Ok(self.respond_with(page)) };
        Response::builder()
            .header(header::CONTENT_TYPE, filtered.content_type)
            .header(header::CACHE_CONTROL, "no-cache")
            .body(whole(filtered.text))
            .map_err(unreadable)
    }

    /// Returns a function that tells for each release why it is withheld, if it is, and records that. It may take long.
    pub fn why_withheld(&self, name: &PackageName) -> impl FnOnce(&[Release]) -> Vec<Option<String>> + use<> {
        let current = self.egress.refreshed();
        let gateway = self.gateway.clone();
        let host = self.destination.host.bare();
        let name = name.clone();
        move |releases| {
            let now = Timestamp::now();
            let verdicts = Vec::from_iter(releases.iter().map(|release| {
                let package = Package::new(name.clone(), &release.version)?;
                current.admit(&package, release.published, now).err().map(|withheld| (package, withheld))
            }));
            refusal::record_withheld(&gateway, &host, verdicts.iter().flatten());
            Vec::from_iter(verdicts.into_iter().map(|verdict| {
                let (package, withheld) = verdict?;
                NotServed::Withheld(withheld).explain(&package, gateway.sandbox.as_deref())
            }))
        }
    }

    /// Such as the one version whose signature Corepack checks. It is cached if it is JSON.
    pub async fn serve_manifest(&self, name: &PackageName) -> Result<Response<Body>, NotServed> {
        self.authorize(name, None).await?;
        let page = self.fetch_page(&self.url, "*/*").await?;
        if serde_json::from_slice::<serde::de::IgnoredAny>(&page.decoded).is_ok() {
            self.cache_page(&page, &self.url);
        }
        Ok(self.respond_with(page))
    }

    /// `config.json`, which names the folder that all crates are in.
    pub async fn serve_cargo_config(&self) -> Result<Response<Body>, NotServed> {
        #[derive(Deserialize)]
        struct Config {
            dl: String,
        }
        let page = self.fetch_page(&self.url, "*/*").await?;
        let Config { dl } = serde_json::from_slice(&page.decoded).map_err(unreadable)?;
        let folder = page.url.join(dl.split('{').next().unwrap_or_default()).map_err(unreadable)?;
        self.cache_page(&page, &self.url);
        self.gateway.grants().grant_folder(&folder, &page.entry.server, page.entry.reach);
        self.note_file_host(&folder);
        Ok(self.respond_with(page))
    }

    /// For a file that is asked for without its listing.
    pub async fn look_up(&self, root: &Url, name: &PackageName) -> Result<ReleaseIndex, NotServed> {
        let url = root.join(&format!("./{}", url_path::of_listing(name))).map_err(unreadable)?;
        let (page, listing) = self.read_listing(root, &url, name, "install-v1+json").await?;
        Ok(ReleaseIndex::of(&listing, &page.url))
    }

    pub async fn read_listing(
        &self,
        root: &Url,
        url: &Url,
        name: &PackageName,
        accepts: &str,
    ) -> Result<(BufferedPage<'_>, Listing), NotServed> {
        let accept = |needs_dates| Listing::accept(self.ecosystem, accepts, needs_dates);
        let needs_dates = self.rules().needs_dates(self.ecosystem);
        let page = match self.fetch_page(url, accept(needs_dates)).await {
            // The form that has dates has all that the other does.
            Err(NotServed::Offline) if !needs_dates => self.fetch_page(url, accept(true)).await?,
            other => other?,
        };
        let text = page.decoded.clone();
        let own_name = name.clone();
        let listing = blocking(move || Listing::parse(&own_name, &text)).await?.map_err(unreadable)?;
        // A page with no file on it may well be one about an outage.
        if listing.has_files() && !self.rules().is_offline() {
            self.cache_page(&page, url);
            if let Some(cache) = &self.gateway.cache
                && let Some(key) = self.cache_key_in(root, &name.to_string())
            {
                cache.put(&key, &ReleaseIndex::of(&listing, &page.url));
            }
        }
        self.grant_downloads(&page, root, name, &listing);
        self.gateway.approve_dependencies(self.egress.refreshed().settings().rules, name, &listing.needs);
        Ok((page, listing))
    }

    /// The cached one is used if there is no network, or if the registry says that it has not changed.
    pub async fn fetch_page(&self, url: &Url, accept: &'static str) -> Result<BufferedPage<'_>, NotServed> {
        let mut head = self.head(url, accept)?;
        let key = self.cache_key(url, &head)?;
        let cached = self.cached(url, &key, None).await?;
        if let Some(tag) = cached.as_ref().and_then(|(entry, _)| entry.headers().remove(header::ETAG)) {
            head.headers.insert(header::IF_NONE_MATCH, tag);
        }
        head.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
        let result = self.fetch(url, head, accept).await;
        let _permit = self.gateway.listing_readers.acquire().await.ok();
        let (entry, url, raw, key) = match (result, cached) {
            (Ok((url, fetched)), _) if fetched.response.status() == StatusCode::OK => {
                let entry = CacheEntry::of(&fetched, &url).ok_or(NotServed::Offline)?;
                let raw = body::collect(fetched.response.into_body(), MAX_PAGE).await.map_err(unreadable)?;
                (entry, url, raw, Some(key))
            }
            (Ok((_, fetched)), cached) if fetched.response.status() != StatusCode::NOT_MODIFIED || cached.is_none() => {
                return Err(NotServed::PassThrough(fetched.response.into()));
            }
            (Ok(_) | Err(NotServed::Offline), Some((entry, mut file))) => {
                let mut raw = Vec::new();
                file.read_to_end(&mut raw).map_err(unreadable)?;
                let url = entry.moved.clone().unwrap_or(url.clone());
                (entry, url, raw.into(), None)
            }
            (other, _) => return Err(other.err().unwrap_or(NotServed::Offline)),
        };
        let decoder = body::decoded(whole(raw.clone()), &body::encodings(&entry.headers()))
            .ok_or_else(|| NotServed::BadResponse("its listing is compressed in an unknown way".into()))?;
        let decoded = body::collect(decoder, MAX_PAGE).await.map_err(unreadable)?;
        Ok(BufferedPage { entry, url, raw, decoded, key, _permit })
    }

    pub fn cache_page(&self, page: &BufferedPage<'_>, requested: &Url) {
        let (Some(cache), Some(key)) = (&self.gateway.cache, &page.key) else { return };
        let mut spool = Spool::new(Some(cache), None);
        spool.add(&page.raw);
        let size = spool.size;
        self.gateway.cache_grew(size);
        // With no digest to expect, it cannot fail.
        if let Ok((sha256, _)) = spool.finish() {
            let moved = Some(page.url.clone()).filter(|url| url != requested);
            cache.put(key, &CacheEntry { sha256, size, moved, ..page.entry.clone() });
        }
    }

    /// This comes before the client can see them. One that the gateway could not recognise later is not granted.
    fn grant_downloads(&self, page: &BufferedPage<'_>, root: &Url, name: &PackageName, listing: &Listing) {
        if lock(&self.gateway.file_hosts).len() >= MAX_REMEMBERED {
            return;
        }
        let mut grants = self.gateway.grants();
        let mut opaque_files = lock(&self.gateway.opaque_files);
        for release in listing.releases.iter().filter(|release| !release.url.is_empty()) {
            let Ok(url) = page.url.join(&release.url) else { continue };
            let Some(package) = Package::new(name.clone(), &release.version) else { continue };
            let is_named = file_at(self.ecosystem, &url) == Some(Resource::File(package.clone()));
            let is_near = self.ecosystem == Ecosystem::Pypi || canonical(&url).starts_with(&canonical(root));
            if is_named && is_near {
                self.note_file_host(&url);
            } else if opaque_files.len() < MAX_REMEMBERED {
                opaque_files.insert(canonical(&url), (package, root.clone()));
            } else {
                continue;
            }
            grants.grant(&url, &page.entry.server, page.entry.reach);
        }
    }

    fn respond_with(&self, page: BufferedPage<'_>) -> Response<Body> {
        let mut headers = page.entry.headers();
        let takes_gzip = header_text(self.headers, header::ACCEPT_ENCODING).contains("gzip");
        let bytes = if takes_gzip && body::encodings(&headers) == ["gzip"] {
            page.raw
        } else {
            headers.remove(header::CONTENT_ENCODING);
            page.decoded
        };
        // The rules may have changed by the time that it is wanted again.
        headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-cache"));
        let mut response = Response::new(whole(bytes));
        *response.headers_mut() = headers;
        response
    }
}
