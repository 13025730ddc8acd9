//! Reads a registry's answers for the downloads that they point to, which may be on another host.

use super::Proxy;
use super::dial::unreachable;
use super::http::{Body, whole};
use super::refusal::Failure;
use crate::policy::{Destination, Group, Reach};
use crate::registry::{Registries, seen_from_guest};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, Response, StatusCode};
use serde::Deserialize;
use std::collections::BTreeMap;
use std::io::Read;
use url::Url;

/// The largest index page, compressed or not.
const MAX_PAGE: usize = 128 << 20;

/// A request to a registry.
pub struct Page {
    url: Url,
    /// Set if the answer may list downloads, rather than be one.
    listing: Option<Group>,
}

impl Page {
    /// Recognises a request to a registry, and makes sure that an answer which lists downloads can be read.
    pub fn requested(
        registries: &Registries,
        destination: &Destination,
        encrypted: bool,
        request: &mut Parts,
    ) -> Option<Self> {
        let serves = |root: &Url| {
            Destination::of_url(&seen_from_guest(root)).as_ref() == Some(destination)
                && request.uri.path().starts_with(root.path())
        };
        let group = [Group::Apt, Group::Pypi, Group::Cargo, Group::Npm]
            .into_iter()
            .find(|group| registries.of(*group).iter().any(serves))?;
        let url: Url =
            format!("{}://{destination}{}", if encrypted { "https" } else { "http" }, request.uri).parse().ok()?;
        let lists = match group {
            Group::Apt => false,
            Group::Npm => !url.path().contains("/-/"),
            Group::Pypi => true,
            Group::Cargo => url.path().ends_with("/config.json"),
        };
        let listing = (lists && request.method == Method::GET).then_some(group);
        if listing.is_some() {
            // "Not modified" would teach us no links.
            request.headers.remove(header::IF_NONE_MATCH);
            request.headers.remove(header::IF_MODIFIED_SINCE);
            let accepted = request.headers.get(header::ACCEPT_ENCODING).and_then(|value| value.to_str().ok());
            let encoding = if accepted.is_some_and(|list| list.contains("gzip")) { "gzip" } else { "identity" };
            request.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static(encoding));
        }
        Some(Self { url, listing })
    }

    /// Grants the links before the client can see them. The answer itself passes unchanged.
    pub async fn read(
        self,
        proxy: &Proxy,
        response: Response<Incoming>,
        reach: Reach,
    ) -> Result<Response<Body>, Failure> {
        let text = |name| response.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
        if response.status().is_redirection()
            && let Ok(moved) = self.url.join(text(header::LOCATION))
        {
            proxy.links().grant(&moved, reach);
        }
        let is_text = ["html", "json"].iter().any(|kind| text(header::CONTENT_TYPE).contains(kind));
        let is_listing = |group: &Group| response.status() == StatusCode::OK && (is_text || *group == Group::Cargo);
        let Some(group) = self.listing.filter(is_listing) else { return Ok(response.map(BodyExt::boxed)) };

        let compressed = text(header::CONTENT_ENCODING).contains("gzip");
        let _turn = proxy.index_readers.acquire().await;
        let (parts, body) = response.into_parts();
        let body = Limited::new(body, MAX_PAGE)
            .collect()
            .await
            .map_err(|error| Failure::Unreachable(format!("its index: {error}")))?
            .to_bytes();
        let mut plain = Vec::new();
        if compressed {
            flate2::read::GzDecoder::new(&body[..])
                .take(MAX_PAGE as u64)
                .read_to_end(&mut plain)
                .map_err(unreachable)?;
        }
        let urls = links(group, if compressed { &plain } else { &body });
        let mut granted = proxy.links();
        for url in urls.iter().filter_map(|link| self.url.join(link).ok()) {
            if group == Group::Cargo { granted.grant_folder(&url, reach) } else { granted.grant(&url, reach) }
        }
        Ok(Response::from_parts(parts, whole(body)))
    }
}

/// Only the fields that the registry itself fills in: a publisher's own text may hold any address.
pub(super) fn links(group: Group, page: &[u8]) -> Vec<String> {
    #[derive(Deserialize)]
    struct Packument {
        versions: BTreeMap<String, Version>,
    }
    #[derive(Deserialize)]
    struct Version {
        dist: Dist,
    }
    #[derive(Deserialize)]
    struct Dist {
        tarball: String,
    }
    #[derive(Deserialize)]
    struct Project {
        files: Vec<File>,
    }
    #[derive(Deserialize)]
    struct File {
        url: String,
    }
    #[derive(Deserialize)]
    struct CargoConfig {
        dl: String,
    }
    match group {
        Group::Apt => None,
        Group::Npm => serde_json::from_slice(page)
            .ok()
            .map(|all: Packument| all.versions.into_values().map(|version| version.dist.tarball).collect()),
        Group::Pypi => match serde_json::from_slice::<Project>(page) {
            Ok(project) => Some(project.files.into_iter().map(|file| file.url).collect()),
            Err(_) => Some(anchors(&String::from_utf8_lossy(page))),
        },
        Group::Cargo => {
            serde_json::from_slice(page).ok().map(|CargoConfig { dl }| dl.split('{').take(1).map(Into::into).collect())
        }
    }
    .unwrap_or_default()
}

fn anchors(html: &str) -> Vec<String> {
    let href = |tag: &str| {
        let value = tag.split_once('>')?.0.split_once("href=")?.1;
        let quote = value.chars().next().filter(|c| matches!(c, '"' | '\''))?;
        Some(value[1..].split(quote).next()?.replace("&amp;", "&"))
    };
    html.split("<a").skip(1).filter_map(href).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_download_links_are_taken() {
        let npm = br#"{"homepage":"https://x.test","versions":{"1":{"tarball":"https://x.test","dist":{"tarball":"https://f.test/a"}}}}"#;
        assert_eq!(links(Group::Npm, npm), ["https://f.test/a"]);
        assert_eq!(links(Group::Pypi, br#"{"files":[{"url":"../a.whl","yanked":"https://x.test"}]}"#), ["../a.whl"]);
        let html = b"<link href=\"x\"><a data-yanked=\"&lt;a\" href='https://f.test/a?b&amp;c#h'>href=\"y\"</a>";
        assert_eq!(links(Group::Pypi, html), ["https://f.test/a?b&c#h"]);
        assert_eq!(
            links(Group::Cargo, br#"{"dl":"https://f.test/c/{crate}/x","api":"https://x.test"}"#),
            ["https://f.test/c/"]
        );
        assert!(links(Group::Npm, b"\xff{").is_empty());
    }
}
