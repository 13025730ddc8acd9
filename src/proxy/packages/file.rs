//! A package's file: from the cache, or through it. Its client gets the last byte only once it is checked and logged.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use hyper::{Response, StatusCode, header};
use tokio::time::{Instant, timeout_at};

use super::fetch::{Entry, blocking};
use super::{RegistryRequest, Stop, apt_index, refusal};
use crate::Proxy;
use crate::audit::UNLOGGED;
use crate::body::Body;
use crate::refusal::Failure;
use sbx_base::time::Timestamp;
use sbx_packages::address::Asked;
use sbx_packages::{Contents, Digest, Key, Package, Spool};

/// A file that has come by then can still be refused in words. A longer one flows, and is broken off.
const HOLDING_TIME: Duration = Duration::from_secs(3);
const HOLDING_SIZE: usize = 2 << 20;

/// What is left to do once a file is whole.
struct Receipt {
    proxy: Arc<Proxy>,
    /// Absent for an index.
    package: Option<Package>,
    is_logged: bool,
    host: String,
    file_name: String,
    promised: Option<Digest>,
    published: Option<Timestamp>,
    list: Option<(Key, String)>,
}

struct Download {
    body: Body,
    /// The newest part, which the client has not had.
    last: Bytes,
    rest: Option<(Spool, Entry, Key, Receipt)>,
}

impl Receipt {
    fn sign(self, entry: &Entry, is_cached: bool) -> Result<(), Stop> {
        let (depot, rules) = (&self.proxy.packages, &(self.proxy.access)().policy.packages);
        if let Some((cache, list)) = depot.cache.as_ref().zip(self.list) {
            apt_index::note_list(cache, list, &entry.sha256);
        }
        let Some(package) = self.package else { return Ok(()) };
        depot.approve_needs(rules, &package.name, &entry.contents.needs);
        let event = refusal::event("download", &package, &self.host)
            .decided(sbx_audit::Decision::Allow)
            .with("file", self.file_name)
            .with("sha256", &entry.sha256)
            .with("size", entry.size)
            .with("verified", self.promised.is_some())
            .with("install_scripts", entry.contents.has_scripts)
            .with("published", self.published)
            .with("cached", is_cached);
        Ok(self.proxy.audit.record_all(self.is_logged.then_some(event)).map(drop).ok_or(UNLOGGED)?)
    }
}

impl Download {
    /// Reads one more part. If that is given up halfway, nothing is lost. False at the end.
    async fn read(&mut self, ready: &mut Vec<u8>) -> Result<bool, Stop> {
        let Some((spool, ..)) = &mut self.rest else { return Ok(false) };
        let Some(frame) = self.body.frame().await.transpose().map_err(Failure::Broken)? else { return Ok(false) };
        if let Some(data) = frame.into_data().ok().filter(|data| !data.is_empty()) {
            spool.add(&data);
            ready.extend(std::mem::replace(&mut self.last, data));
        }
        Ok(true)
    }

    async fn finish(&mut self, ready: &mut Vec<u8>) -> Result<(), Stop> {
        let Some((spool, mut entry, key, receipt)) = self.rest.take() else { return Ok(()) };
        let (size, proxy, package, name) =
            (spool.size, receipt.proxy.clone(), receipt.package.clone(), receipt.file_name.clone());
        let (sha256, file) = spool.finish().map_err(|promised| {
            Stop::Unusable(format!("its file does not have the hash that is listed, {promised}"))
        })?;
        (entry.sha256, entry.size) = (sha256, size);
        if let Some((file, cache)) = file.zip(proxy.packages.cache.as_ref()) {
            let read = move || package.map(|package| Contents::of(package.name.ecosystem, &name, file));
            entry.contents = blocking(read).await?.unwrap_or_default();
            cache.put(&key, &entry);
            proxy.packages.grew(size);
        }
        receipt.sign(&entry, false).map(|()| ready.extend(std::mem::take(&mut self.last)))
    }

    /// `start` is what has been read so far.
    fn flow(self, start: Vec<u8>) -> Body {
        let about = self
            .rest
            .as_ref()
            .map(|(.., receipt)| (receipt.proxy.clone(), receipt.package.clone(), receipt.host.clone()));
        let rest = stream::try_unfold(self, async |mut download| {
            let mut ready = Vec::new();
            if download.rest.is_none() {
                return Ok(None);
            } else if !download.read(&mut ready).await? {
                download.finish(&mut ready).await?;
            }
            Ok(Some((ready, download)))
        });
        let frames = stream::iter([Ok(start)]).chain(rest).map(move |part: Result<Vec<u8>, Stop>| {
            part.map(|bytes| Frame::data(bytes.into())).map_err(|stop| {
                about.iter().for_each(|(proxy, package, host)| {
                    package.iter().for_each(|package| stop.record(proxy, package, host))
                });
                anyhow::anyhow!("the download was broken off")
            })
        });
        BodyExt::boxed_unsync(StreamBody::new(frames))
    }
}

fn respond(entry: &Entry, length: Option<header::HeaderValue>, body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    *response.headers_mut() = entry.headers();
    response.headers_mut().extend(length.map(|length| (header::CONTENT_LENGTH, length)));
    response
}

impl RegistryRequest<'_> {
    async fn receipt(&self, asked: &Asked) -> Result<Receipt, Stop> {
        let (package, release) = match asked {
            Asked::File(package) | Asked::Metadata(package) => {
                self.admit(&package.name, Some(package)).await?;
                let release = self.promise(package).await?.unwrap_or_default();
                // A Debian file's name leaves out the epoch.
                let listed = Package::new(package.name.clone(), &release.version).unwrap_or(package.clone());
                for spelling in [package, &listed] {
                    self.session
                        .access()
                        .policy
                        .admit(spelling, release.published, Timestamp::now())
                        .map_err(Stop::Withheld)?;
                }
                (Some(listed), release)
            }
            Asked::Index(_) | Asked::Listing(_) | Asked::About(_) => {
                self.note_suite();
                Default::default()
            }
        };
        Ok(Receipt {
            proxy: self.session.proxy.clone(),
            package,
            is_logged: matches!(asked, Asked::File(_)),
            host: self.session.destination.host.bare(),
            file_name: super::segments(&self.url, "/").pop().unwrap_or_default(),
            promised: match asked {
                Asked::Index(digest) => digest.clone(),
                Asked::Metadata(_) => release.metadata,
                _ => release.digest,
            },
            published: release.published,
            list: self.list_place(),
        })
    }

    /// With a network, the cache answers only for a file whose hash is known. Only its head goes, unless it `is_wanted`.
    pub(super) async fn file(&self, asked: &Asked, is_wanted: bool) -> Result<Response<Body>, Stop> {
        let (receipt, head) = (self.receipt(asked).await?, self.head(&self.url, "*/*")?);
        let key = self.key(&self.url, &head)?;
        if (receipt.promised.is_some() || self.access.policy.packages.is_offline())
            && let Some((entry, file)) = self.cached(&self.url, &key, receipt.promised.as_ref()).await?
        {
            is_wanted.then(|| receipt.sign(&entry, true)).transpose()?;
            let parts = stream::try_unfold(file, async |mut file| {
                let mut part = Vec::new();
                std::io::Read::read_to_end(&mut std::io::Read::take(&mut file, 64 << 10), &mut part)?;
                anyhow::Ok((!part.is_empty()).then(|| (Frame::data(part.into()), file)))
            });
            return Ok(respond(&entry, Some(entry.size.into()), BodyExt::boxed_unsync(StreamBody::new(parts))));
        }
        let (url, response) = self.follow(&self.url, head, "*/*").await?;
        let Some(entry) = Entry::of(&response, &url).filter(|_| response.status() == StatusCode::OK) else {
            return Err(Stop::Answered(response.into()));
        };
        let (length, spool) = (
            response.headers().get(header::CONTENT_LENGTH).cloned(),
            Spool::new(self.depot().cache.as_ref(), receipt.promised.as_ref()),
        );
        let mut download = Download {
            body: response.into_body(),
            last: Bytes::new(),
            rest: Some((spool, entry.clone(), key, receipt)),
        };
        let (mut ready, deadline) = (Vec::new(), Instant::now() + HOLDING_TIME);
        while ready.len() < HOLDING_SIZE
            && let Ok(is_going) = timeout_at(deadline, download.read(&mut ready)).await
        {
            if !is_going? {
                download.finish(&mut ready).await?;
                return Ok(respond(&entry, None, crate::body::whole(ready)));
            }
        }
        Ok(respond(&entry, length, download.flow(ready)))
    }
}
