//! A file, from the cache or through it. Its client gets the last byte only once it is checked and in the audit log.

use super::apt_lists::ListSlot;
use super::egress::{Egress, Failure};
use super::fetch::CacheEntry;
use super::refusal;
use super::request::{NotServed, RegistryRequest, blocking, segments};
use super::state::Gateway;
use crate::cache::{Key, Spool};
use crate::formats::contents::Contents;
use crate::{Digest, Package};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use hyper::{Response, StatusCode, header};
use sbx_base::time::Timestamp;
use sbx_net::body::{Body, whole};
use std::fs::File;
use std::io::Read;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::{Instant, timeout_at};

/// A file that has come within both can still be refused in words. A longer one streams, and is broken off.
const BUFFER_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_BUFFERED: usize = 2 << 20;

/// What is known of a file before it is downloaded.
#[derive(Default)]
pub struct Expected {
    /// Absent for an index.
    pub package: Option<Package>,
    pub digest: Option<Digest>,
    pub published: Option<Timestamp>,
    /// A package's own file goes into the audit log, and its metadata does not.
    pub is_audited: bool,
    /// The client wants only the headers, so a cached file does not count as downloaded.
    pub is_head: bool,
}

/// Records a download. It outlives the request's handler, since the body streams.
struct DownloadRecord {
    gateway: Arc<Gateway>,
    egress: Arc<dyn Egress>,
    expected: Expected,
    host: String,
    file_name: String,
    list_slot: Option<ListSlot>,
}

#[derive(PartialEq)]
enum Source {
    Cache,
    Registry,
}

struct Download {
    body: Body,
    /// The newest part, which the client has not had.
    held_back: Bytes,
    /// Taken when the file is whole.
    spool: Option<Spool>,
    entry: CacheEntry,
    key: Key,
    record: DownloadRecord,
}

impl DownloadRecord {
    fn complete(&mut self, entry: &CacheEntry, source: Source) -> Result<(), NotServed> {
        if let (Some(cache), Some(slot)) = (&self.gateway.cache, self.list_slot.take()) {
            slot.fill(cache, &entry.sha256);
        }
        let Some(package) = &self.expected.package else { return Ok(()) };
        let current = self.egress.refreshed();
        self.gateway.approve_dependencies(current.settings().rules, &package.name, &entry.contents.needs);
        let event = refusal::event("download", package, &self.host)
            .decided(sbx_audit::Decision::Allow)
            .with("file", &self.file_name)
            .with("sha256", &entry.sha256)
            .with("size", entry.size)
            .with("verified", self.expected.digest.is_some())
            .with("install_scripts", entry.contents.has_scripts)
            .with("published", self.expected.published)
            .with("cached", source == Source::Cache);
        match self.gateway.audit.record_all(self.expected.is_audited.then_some(event)) {
            Some(_) => Ok(()),
            None => Err(NotServed::Failed(Failure::AuditLogDown)),
        }
    }

    fn break_off(&self, error: &NotServed) -> anyhow::Error {
        error.log(&self.host);
        if let Some(package) = &self.expected.package {
            error.record(&self.gateway, &*self.egress, package, &self.host);
        }
        anyhow::anyhow!("the download was broken off")
    }
}

impl Download {
    /// Reads one more part. If that is cancelled, nothing is lost. False at the end.
    async fn read(&mut self, ready: &mut Vec<u8>) -> Result<bool, NotServed> {
        let Some(spool) = &mut self.spool else { return Ok(false) };
        let Some(frame) = self.body.frame().await else { return Ok(false) };
        let frame = frame.map_err(|error| NotServed::Failed(Failure::Broken(error)))?;
        if let Some(data) = frame.into_data().ok().filter(|data| !data.is_empty()) {
            spool.add(&data);
            ready.extend(std::mem::replace(&mut self.held_back, data));
        }
        Ok(true)
    }

    /// Checks the digest, caches and records the file, and only then releases its last part.
    async fn finish(&mut self, ready: &mut Vec<u8>) -> Result<(), NotServed> {
        let Some(spool) = self.spool.take() else { return Ok(()) };
        self.entry.size = spool.size;
        let (sha256, file) = spool.finish().map_err(|expected| {
            NotServed::BadResponse(format!("its file does not have the hash that is listed, {expected}"))
        })?;
        self.entry.sha256 = sha256;
        let gateway = &self.record.gateway;
        if let (Some(file), Some(cache)) = (file, &gateway.cache) {
            if let Some(package) = &self.record.expected.package {
                let ecosystem = package.name.ecosystem;
                let name = self.record.file_name.clone();
                self.entry.contents = blocking(move || Contents::of(ecosystem, &name, file)).await?;
            }
            cache.put(&self.key, &self.entry);
            gateway.cache_grew(self.entry.size);
        }
        self.record.complete(&self.entry, Source::Registry)?;
        ready.extend(std::mem::take(&mut self.held_back));
        Ok(())
    }

    async fn next_part(&mut self) -> Result<Vec<u8>, NotServed> {
        let mut ready = Vec::new();
        if !self.read(&mut ready).await? {
            self.finish(&mut ready).await?;
        }
        Ok(ready)
    }

    /// `start` is what has been read so far.
    fn into_body(self, start: Vec<u8>) -> Body {
        let rest = stream::try_unfold(self, async |mut download| {
            if download.spool.is_none() {
                return Ok(None);
            }
            match download.next_part().await {
                Ok(part) => Ok(Some((part, download))),
                Err(error) => Err(download.record.break_off(&error)),
            }
        });
        let frames = stream::iter([Ok(start)]).chain(rest).map(|part| part.map(|bytes| Frame::data(bytes.into())));
        StreamBody::new(frames).boxed_unsync()
    }
}

fn file_body(file: File) -> Body {
    let parts = stream::try_unfold(file, async |mut file| {
        let mut part = Vec::new();
        (&mut file).take(64 << 10).read_to_end(&mut part)?;
        anyhow::Ok((!part.is_empty()).then(|| (Frame::data(part.into()), file)))
    });
    StreamBody::new(parts).boxed_unsync()
}

fn respond(entry: &CacheEntry, length: Option<header::HeaderValue>, body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    *response.headers_mut() = entry.headers();
    response.headers_mut().extend(length.map(|length| (header::CONTENT_LENGTH, length)));
    response
}

impl RegistryRequest<'_> {
    /// With a network, the cache serves only a file whose digest is known.
    pub async fn download(&self, expected: Expected) -> Result<Response<Body>, NotServed> {
        let head = self.head(&self.url, "*/*")?;
        let key = self.cache_key(&self.url, &head)?;
        let digest = expected.digest.clone();
        let mut record = DownloadRecord {
            gateway: self.gateway.clone(),
            egress: self.egress.clone(),
            expected,
            host: self.destination.host.bare(),
            file_name: segments(&self.url, "/").pop().unwrap_or_default(),
            list_slot: self.list_slot(),
        };
        if (digest.is_some() || self.rules().is_offline())
            && let Some((entry, file)) = self.cached(&self.url, &key, digest.as_ref()).await?
        {
            if !record.expected.is_head {
                record.complete(&entry, Source::Cache)?;
            }
            return Ok(respond(&entry, Some(entry.size.into()), file_body(file)));
        }

        let (url, fetched) = self.fetch(&self.url, head, "*/*").await?;
        let Some(entry) = CacheEntry::of(&fetched, &url).filter(|_| fetched.response.status() == StatusCode::OK) else {
            return Err(NotServed::PassThrough(fetched.response.into()));
        };
        let length = fetched.response.headers().get(header::CONTENT_LENGTH).cloned();
        let mut download = Download {
            body: fetched.response.into_body(),
            held_back: Bytes::new(),
            spool: Some(Spool::new(self.gateway.cache.as_ref(), digest.as_ref())),
            entry: entry.clone(),
            key,
            record,
        };
        let mut ready = Vec::new();
        let deadline = Instant::now() + BUFFER_TIMEOUT;
        while ready.len() < MAX_BUFFERED
            && let Ok(has_more) = timeout_at(deadline, download.read(&mut ready)).await
        {
            if !has_more? {
                download.finish(&mut ready).await?;
                return Ok(respond(&entry, None, whole(ready)));
            }
        }
        Ok(respond(&entry, length, download.into_body(ready)))
    }
}
