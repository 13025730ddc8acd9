//! The gateway's requests to registries, and where in the cache their responses belong.

use super::egress::Fetched;
use super::request::{NotServed, RegistryRequest, blocking};
use crate::Digest;
use crate::cache::Key;
use crate::formats::contents::Contents;
use hyper::HeaderMap;
use hyper::header::{self, HeaderName, HeaderValue};
use hyper::http::request::Parts;
use sbx_net::body::{self, header_text};
use sbx_net::{Destination, Reach};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::net::IpAddr;
use url::{Position, Url};

const MAX_REDIRECTS: usize = 5;
/// The starts of the headers that differ from one request to the next, and are not passed on. All others are in the key.
const DROPPED: &str = "accept baggage cache-control connection content-length host if- keep-alive npm- pacote- pragma \
                       range referer sec-fetch- te trace transfer-encoding upgrade user-agent";
/// Those of a response that are kept.
const KEPT: [HeaderName; 4] = [header::CONTENT_TYPE, header::CONTENT_ENCODING, header::ETAG, header::LAST_MODIFIED];

/// A response in the cache.
#[derive(Clone, Serialize, Deserialize)]
pub struct CacheEntry {
    pub sha256: String,
    pub size: u64,
    pub headers: Vec<(String, String)>,
    /// Who gave it, so that the rules of whoever asks next can be applied.
    pub server: Destination,
    pub address: Option<IpAddr>,
    pub reach: Reach,
    /// Where a listing was redirected to.
    pub moved: Option<Url>,
    pub contents: Contents,
}

impl CacheEntry {
    /// Its hash and size are yet to be filled in.
    pub fn of(fetched: &Fetched, url: &Url) -> Option<Self> {
        let kept = KEPT.map(|name| (name.to_string(), header_text(fetched.response.headers(), name).to_owned()));
        Some(Self {
            sha256: String::new(),
            size: 0,
            headers: kept.into_iter().filter(|(_, value)| !value.is_empty()).collect(),
            server: Destination::of_url(url)?,
            address: fetched.address,
            reach: fetched.reach,
            moved: None,
            contents: Contents::default(),
        })
    }

    pub fn headers(&self) -> HeaderMap {
        self.headers
            .iter()
            .filter_map(|(name, value)| name.parse::<HeaderName>().ok().zip(value.parse().ok()))
            .collect()
    }
}

impl RegistryRequest<'_> {
    /// A GET that has nothing of the client's but its login and the like, and that only for the host which it was meant for.
    pub fn head(&self, url: &Url, accept: &'static str) -> Result<Parts, NotServed> {
        let request = hyper::Request::get(&url[Position::BeforePath..Position::AfterQuery]).body(());
        let (mut head, ()) = request.map_err(NotServed::internal)?.into_parts();
        if url.origin() == self.url.origin() {
            for (name, value) in self.headers {
                if !DROPPED.split_whitespace().any(|start| name.as_str().starts_with(start)) {
                    head.headers.append(name, value.clone());
                }
            }
        }
        let host = url[Position::BeforeHost..Position::AfterPort].parse().map_err(NotServed::internal)?;
        head.headers.insert(header::HOST, host);
        head.headers.insert(header::ACCEPT, HeaderValue::from_static(accept));
        head.headers.insert(header::USER_AGENT, HeaderValue::from_static("sbx"));
        head.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        Ok(head)
    }

    /// Made of all that could change the response to `head`, and of who is trusted.
    pub fn cache_key(&self, url: &Url, head: &Parts) -> Result<Key, NotServed> {
        let parts = self.egress.cache_key_parts(url, head, &self.gateway.nonce).map_err(NotServed::Failed)?;
        Ok(self.gateway.trust_key.and_all(parts))
    }

    /// For what the gateway itself keeps about the registry at `root`. `None` if the guest may not ask that registry.
    pub fn cache_key_in(&self, root: &Url, name: &str) -> Option<Key> {
        Some(self.cache_key(root, &self.head(root, "").ok()?).ok()?.and(name))
    }

    /// What the cache has, if it is whole, and this sandbox could have got it from where it came.
    pub async fn cached(
        &self,
        url: &Url,
        key: &Key,
        expected: Option<&Digest>,
    ) -> Result<Option<(CacheEntry, File)>, NotServed> {
        let Some(cache) = self.gateway.cache.clone() else { return Ok(None) };
        let Some(entry) = cache.get::<CacheEntry>(key) else { return Ok(None) };
        if !self.egress.may_use_cached(url, &entry.server, entry.address) {
            return Ok(None);
        }
        let expected = expected.cloned();
        blocking(move || cache.file(&entry.sha256, expected.as_ref()).map(|file| (entry, file))).await
    }

    async fn get(&self, url: &Url, head: Parts) -> Result<Fetched, NotServed> {
        if self.rules().is_offline() {
            return Err(NotServed::Offline);
        }
        self.egress.get(url, head).await.map_err(|failure| match Destination::of_url(url) {
            Some(to) if url.origin() != self.url.origin() => NotServed::FailedElsewhere(to, failure),
            _ => NotServed::Failed(failure),
        })
    }

    /// Follows redirects, which a registry's own response grants. Returns where the last one led.
    pub async fn fetch(&self, url: &Url, mut head: Parts, accept: &'static str) -> Result<(Url, Fetched), NotServed> {
        let mut url = url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let fetched = self.get(&url, head).await?;
            match url.join(header_text(fetched.response.headers(), header::LOCATION)) {
                Ok(next) if fetched.response.status().is_redirection() && next != url => url = next,
                _ => return Ok((url, fetched)),
            }
            head = self.head(&url, accept)?;
            // An HTTP/1 connection is free again only once its response has been read. If that fails, another is dialled.
            let _ = body::collect(fetched.response.into_body(), 1 << 20).await;
        }
        Err(NotServed::BadResponse(format!("it redirects more than {MAX_REDIRECTS} times")))
    }
}
