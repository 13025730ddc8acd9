//! The gateway's requests to registries, and where in the cache their answers belong.

use std::fs::File;
use std::net::IpAddr;

use hyper::header::{self, HeaderName, HeaderValue};
use hyper::http::request::Parts;
use hyper::{HeaderMap, Response};
use serde::{Deserialize, Serialize};
use url::{Position, Url};

use super::{RegistryRequest, Stop};
use crate::body::Body;
use crate::http::{exchange, normalize};
use crate::refusal::{Failure, unreachable};
use crate::upstream::dial::{Checked, Place};
use sbx_net::{Destination, Reach};
use sbx_packages::{Contents, Digest, Key};
use sbx_policy::{Denial, Request, Verdict};
use sbx_secrets::RequestRoute;

const MAX_REDIRECTS: usize = 5;
/// The starts of the headers that differ from one request to the next, and are not passed on. All others are in the key.
const DROPPED: &str = "accept baggage cache-control connection content-length host if- keep-alive npm- pacote- pragma \
                       range referer sec-fetch- te trace transfer-encoding upgrade user-agent";
/// Those of an answer that are kept.
const KEPT: [HeaderName; 4] = [header::CONTENT_TYPE, header::CONTENT_ENCODING, header::ETAG, header::LAST_MODIFIED];

/// An answer in the cache.
#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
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

impl Entry {
    /// Its hash and size are yet to be filled in.
    pub fn of(response: &Response<Body>, url: &Url) -> Option<Self> {
        let kept = KEPT.map(|name| (name.to_string(), normalize::text(response.headers(), name).to_owned()));
        let (place, headers) =
            (response.extensions().get::<Place>()?, kept.into_iter().filter(|(_, value)| !value.is_empty()).collect());
        let (server, address) = (Destination::of_url(url)?, place.address.address());
        Some(Self {
            sha256: String::new(),
            size: 0,
            headers,
            server,
            address,
            reach: place.reach,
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

pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, Stop> {
    Ok(tokio::task::spawn_blocking(work).await.map_err(unreachable)?)
}

impl RegistryRequest<'_> {
    /// A GET that has nothing of the client's but its login and the like, and that only for the host which it was meant for.
    pub(super) fn head(&self, url: &Url, accept: &'static str) -> Result<Parts, Stop> {
        let request =
            hyper::Request::get(&url[Position::BeforePath..Position::AfterQuery]).body(()).map_err(unreachable)?;
        let (mut head, is_own) = (request.into_parts().0, url.origin() == self.url.origin());
        let is_dropped = |name: &HeaderName| DROPPED.split_whitespace().any(|start| name.as_str().starts_with(start));
        head.headers.extend(
            self.headers
                .iter()
                .filter(|(name, _)| is_own && !is_dropped(name))
                .map(|(name, value)| (name.clone(), value.clone())),
        );
        head.headers.insert(header::HOST, url[Position::BeforeHost..Position::AfterPort].parse().map_err(unreachable)?);
        for (name, value) in
            [(header::ACCEPT, accept), (header::USER_AGENT, "sbx"), (header::ACCEPT_ENCODING, "identity")]
        {
            head.headers.insert(name, HeaderValue::from_static(value));
        }
        Ok(head)
    }

    /// Made of all that could change the answer to `head`: the server, the way there, who is trusted, and who asks.
    pub(super) fn key(&self, url: &Url, head: &Parts) -> Result<Key, Stop> {
        let (to, mut head) =
            (Destination::of_url(url).ok_or(Failure::Irregular("it is no web address"))?, head.clone());
        let request = Request::new(&to, "GET", &head.uri.to_string());
        let permit =
            self.access.policy.decide_request(&request, &self.session.proxy.links()).map_err(Failure::Denied)?;
        let is_package = super::is_for_package(&self.access.registries, &to, url.path());
        let way = RequestRoute {
            destination: &to,
            is_encrypted: url.scheme() == "https",
            is_own_link: permit.is_own_link,
            is_package,
        };
        let redirect = self.access.redirect(&to.host);
        redirect.map_or(Ok(()), |redirect| self.access.policy.may_dial(redirect.to)).map_err(Failure::Denied)?;
        let target = percent_encoding::percent_decode_str(&request.target).collect();
        let mut parts: Vec<Vec<u8>> = vec![format!("{} {to} {redirect:?}", url.scheme()).into(), target];
        for injection in self.access.broker.plan(&way, &mut head).map_err(Failure::Credential)? {
            parts.push(injection.grant.identity().unwrap_or_else(|| self.depot().nonce.clone()).into());
        }
        let mut headers = Vec::from_iter(
            head.headers.iter().map(|(name, value)| [name.as_ref(), &b":"[..], value.as_bytes()].concat()),
        );
        headers.sort();
        Ok(self.depot().roots.and_all(parts.into_iter().chain(headers)))
    }

    /// What the cache has, if it is whole, and this sandbox could have got it from where it came.
    pub(super) async fn cached(
        &self,
        url: &Url,
        key: &Key,
        promised: Option<&Digest>,
    ) -> Result<Option<(Entry, File)>, Stop> {
        let Some((cache, entry)) =
            self.depot().cache.clone().and_then(|cache| cache.get::<Entry>(key).map(|entry| (cache, entry)))
        else {
            return Ok(None);
        };
        let (policy, is_own) = (&self.access.policy, Destination::of_url(url).as_ref() == Some(&entry.server));
        let request = Request::new(&entry.server, "GET", &url[Position::BeforePath..Position::AfterQuery]);
        let is_allowed = match is_own {
            true => policy.decide_request(&request, &self.session.proxy.links()).is_ok_and(|permit| {
                entry.address.is_none_or(|address| Checked::of(address).is_allowed(policy, &permit))
            }),
            false => {
                [entry.server.host.clone()].into_iter().chain(entry.address.map(sbx_net::Host::Address)).all(|host| {
                    let verdict =
                        policy.decide(&Destination { host, port: entry.server.port }, &self.session.proxy.links());
                    !matches!(verdict, Verdict::Denied(Denial::Rule(_) | Denial::Organisation(_)))
                })
            }
        };
        let (sha256, promised) = (entry.sha256.clone(), promised.cloned());
        Ok(blocking(move || is_allowed.then(|| cache.file(&sha256, promised.as_ref())))
            .await?
            .flatten()
            .map(|file| (entry, file)))
    }

    pub(super) async fn get(&self, url: &Url, head: Parts) -> Result<Response<Body>, Stop> {
        if self.access.policy.packages.is_offline() {
            return Err(Stop::Offline);
        } else if url.origin() == self.url.origin() {
            return Ok(exchange::get(self.session, head).await?);
        }
        let beside = self.session.beside(url).ok_or(Failure::Irregular("it leads to no web address"))?;
        exchange::get(&beside, head).await.map_err(|failure| Stop::Elsewhere(beside.destination.clone(), failure))
    }

    /// Follows redirects, which a registry's own answer grants. Returns where the last one led.
    pub(super) async fn follow(
        &self,
        url: &Url,
        mut head: Parts,
        accept: &'static str,
    ) -> Result<(Url, Response<Body>), Stop> {
        let mut url = url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let response = self.get(&url, head).await?;
            match url.join(normalize::text(response.headers(), header::LOCATION)) {
                Ok(next) if response.status().is_redirection() && next != url => {
                    (head, url) = (self.head(&next, accept)?, next)
                }
                _ => return Ok((url, response)),
            }
            // An HTTP/1 connection is free again only once its answer has been read.
            let _ = crate::body::collect(response.into_body(), 1 << 20).await;
        }
        Err(Stop::Unusable(format!("it redirects more than {MAX_REDIRECTS} times")))
    }
}
