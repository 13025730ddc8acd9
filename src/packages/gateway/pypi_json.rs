//! A Python index as Poetry reads it: listings in JSON only, and a page for each release.
//!
//! Both take their files from the index's listing, in whichever form that comes. So the package rules, the hashes and
//! the grants are those of any other client, and a mirror needs no more than it does for pip.

use super::listing::unreadable;
use super::request::{NotServed, RegistryRequest, blocking};
use crate::formats::listing::Release;
use crate::formats::url_path::Resource;
use crate::formats::{contents, pypi, pypi_api, url_path};
use crate::{Package, PackageName};
use http_body_util::BodyExt;
use hyper::header::{self, HeaderValue};
use hyper::{HeaderMap, Method, Response};
use sbx_net::Destination;
use sbx_net::body::{Body, header_text, typed};
use serde_json::Value;
use std::fs::File;
use std::io::{Seek, Write};
use url::Url;

const MAX_ARCHIVE: u64 = 2 << 30;

fn respond(json: &Value, content_type: &'static str) -> Response<Body> {
    let mut response = typed(json.to_string(), content_type);
    // The rules may have changed by the time that it is wanted again.
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-cache"));
    response
}

impl RegistryRequest<'_> {
    pub async fn serve_json_listing(&self, name: &PackageName) -> Result<Response<Body>, NotServed> {
        self.authorize(name, None).await?;
        let root = self.root.as_ref().unwrap_or(&self.url);
        Ok(respond(&self.json_listing(root, &self.url, name, |_, _| true).await?, pypi::JSON))
    }

    pub async fn serve_release_page(&self, package: &Package) -> Result<Response<Body>, NotServed> {
        self.authorize(&package.name, None).await?;
        let root = self.root.as_ref().unwrap_or(&self.url);
        let own_page = match self.own_release_page().await {
            Ok(page) => Some(page),
            // Others get no stand-in: to pip-audit, a page that lists no vulnerabilities says that there are none.
            Err(error) if !header_text(self.headers, header::USER_AGENT).starts_with("poetry/") => return Err(error),
            Err(NotServed::PassThrough(response)) if response.status().is_client_error() => None,
            Err(NotServed::Offline | NotServed::BadResponse(_)) => None,
            Err(error) => return Err(error),
        };
        let entries = own_page.iter().filter_map(|page| page["urls"].as_array()).flatten();
        let file_names = Vec::from_iter(entries.map(|entry| entry["filename"].clone()));
        let version = package.version.clone();
        let is_of_release = move |release: &Release, file: &Value| {
            pypi_api::is_same_version(&release.version, &version) || file_names.contains(&file["filename"])
        };
        let url = root.join(&format!("./{}", url_path::of_listing(&package.name))).map_err(unreadable)?;
        let listing = self.json_listing(root, &url, &package.name, is_of_release).await?;
        let files = listing["files"].as_array().map_or(&[][..], Vec::as_slice);
        let mut page = match own_page {
            Some(page) => page,
            None if files.is_empty() => return Err(NotServed::not_found()),
            None => pypi_api::release_page(package, &self.summary(package, files).await?, files),
        };
        pypi_api::align_with_listing(&mut page, files);
        Ok(respond(&page, "application/json"))
    }

    /// The registry's.
    async fn own_release_page(&self) -> Result<Value, NotServed> {
        let page = self.fetch_page(&self.url, "application/json").await?;
        let json: Value = serde_json::from_slice(&page.decoded).map_err(unreadable)?;
        if !json["info"].is_object() || !json["urls"].is_array() {
            return Err(NotServed::BadResponse("its page is not that of a release".into()));
        }
        self.cache_page(&page, &self.url);
        Ok(json)
    }

    /// Poetry copies it into the lock file.
    async fn summary(&self, package: &Package, files: &[Value]) -> Result<String, NotServed> {
        // Poetry is about to download the same, for the dependencies, and then finds it in the cache.
        let cost = |file: &&Value| {
            let name = file["filename"].as_str().unwrap_or_default();
            (!pypi::has_metadata(file), !name.ends_with("-any.whl"), !name.ends_with(".whl"))
        };
        let file = files.iter().min_by_key(cost).ok_or_else(NotServed::not_found)?;
        let url = Url::parse(file["url"].as_str().unwrap_or_default()).map_err(unreadable)?;
        if pypi::has_metadata(file) {
            let mut url = url.clone();
            url.set_path(&format!("{}.metadata", url.path()));
            if let Ok(page) = self.fetch_page(&url, "*/*").await.inspect_err(|error| error.log_lookup(&url)) {
                self.cache_page(&page, &url);
                return Ok(pypi_api::summary(&String::from_utf8_lossy(&page.decoded)));
            }
        }
        let name = file["filename"].as_str().unwrap_or_default().to_owned();
        let archive = self.download_whole(package, url).await?;
        let (metadata, _) = blocking(move || contents::python_metadata(&name, archive)).await?.map_err(unreadable)?;
        Ok(pypi_api::summary(&metadata))
    }

    /// As if the client had asked for that file, so the same rules, checks and records apply.
    async fn download_whole(&self, package: &Package, url: Url) -> Result<File, NotServed> {
        let destination = Destination::of_url(&url).ok_or_else(NotServed::not_found)?;
        let no_headers = HeaderMap::new();
        let headers = if url.origin() == self.url.origin() { self.headers } else { &no_headers };
        let request = RegistryRequest { url, destination: &destination, headers, ..self.clone() };
        let mut body = request.serve_file(&Resource::File(package.clone()), &Method::GET).await?.into_body();
        let beside_cache = self.gateway.cache.as_ref().and_then(|cache| cache.scratch("files"));
        let mut file =
            beside_cache.map_or_else(tempfile::tempfile, |file| Ok(file.into_file())).map_err(NotServed::internal)?;
        let mut size = 0;
        while let Some(frame) = body.frame().await {
            let data = frame.map_err(NotServed::internal)?.into_data().unwrap_or_default();
            size += data.len() as u64;
            if size > MAX_ARCHIVE {
                return Err(NotServed::BadResponse("its file is over 2 GiB".into()));
            }
            file.write_all(&data).map_err(NotServed::internal)?;
        }
        file.rewind().map_err(NotServed::internal)?;
        Ok(file)
    }

    /// With the files that are `wanted`, each at an absolute URL, and yanked if it is withheld.
    async fn json_listing(
        &self,
        root: &Url,
        url: &Url,
        name: &PackageName,
        wanted: impl Fn(&Release, &Value) -> bool + Send + 'static,
    ) -> Result<Value, NotServed> {
        let (page, listing) = self.read_listing(root, url, name, pypi::JSON).await?;
        let why_withheld = self.why_withheld(name);
        let (name, text, url) = (name.clone(), page.decoded.clone(), page.url.clone());
        let convert = move || {
            let mut project = pypi::to_json(&name, &text, &url)?;
            let files = pypi::files(&mut project)?;
            let all = listing.releases.into_iter().zip(std::mem::take(files));
            let releases: Vec<Release>;
            (releases, *files) = all.filter(|(release, file)| wanted(release, file)).unzip();
            pypi::yank(files, &why_withheld(&releases));
            anyhow::Ok(project)
        };
        blocking(convert).await?.map_err(unreadable)
    }
}
