//! One request to a registry, the guest's or one that it makes necessary, and the ways in which it can go unserved.

use super::egress::{Egress, Failure};
use super::state::Gateway;
use crate::formats::url_path::{self, Resource};
use crate::{Ecosystem, PackageRules, Withheld};
use hyper::{HeaderMap, Response, StatusCode};
use sbx_net::body::Body;
use sbx_net::{Destination, RequestPath};
use std::sync::Arc;
use url::Url;

#[derive(Clone)]
pub struct RegistryRequest<'a> {
    pub gateway: &'a Arc<Gateway>,
    pub egress: &'a Arc<dyn Egress>,
    pub ecosystem: Ecosystem,
    pub url: Url,
    pub destination: &'a Destination,
    /// The registry's, as the guest writes it. Absent for a file on another host.
    pub root: Option<Url>,
    /// The client's own.
    pub headers: &'a HeaderMap,
}

impl RegistryRequest<'_> {
    pub fn rules(&self) -> &PackageRules {
        self.egress.settings().rules
    }
}

pub enum NotServed {
    Withheld(Withheld),
    AwaitingApproval,
    Offline,
    /// What the registry sent is malformed or too large, or has another digest than the listed one.
    BadResponse(String),
    /// The registry has something else to say, such as a 404, and the client is to get that.
    PassThrough(Box<Response<Body>>),
    Failed(Failure),
    /// The same, on a host that the client did not ask for.
    FailedElsewhere(Destination, Failure),
}

impl NotServed {
    pub fn internal(error: impl Into<anyhow::Error>) -> Self {
        Self::Failed(Failure::Unreachable(error.into()))
    }

    pub fn not_found() -> Self {
        let mut response = Response::new(Body::default());
        *response.status_mut() = StatusCode::NOT_FOUND;
        Self::PassThrough(response.into())
    }
}

pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, NotServed> {
    tokio::task::spawn_blocking(work).await.map_err(NotServed::internal)
}

/// The same for each spelling of one URL, without its scheme and query.
pub fn canonical(url: &Url) -> String {
    let path = percent_encoding::percent_decode_str(url.path()).decode_utf8_lossy();
    format!("{}{path}", Destination::of_url(url).map(|to| to.to_string()).unwrap_or_default())
}

/// Those of its path that follow `root`.
pub fn segments(url: &Url, root: &str) -> Vec<String> {
    RequestPath::new(url.path()).below(root).unwrap_or_default().into()
}

/// By the end of its path alone.
pub fn file_at(ecosystem: Ecosystem, url: &Url) -> Option<Resource> {
    url_path::file(ecosystem, &Vec::from_iter(segments(url, "/").iter().map(String::as_str)))
}
