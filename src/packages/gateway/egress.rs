//! What the gateway needs from the proxy, which alone knows the network policy and holds the secrets.

use crate::{Package, PackageName, PackageRules, Registries, Withheld};
use futures_util::future::BoxFuture;
use hyper::Response;
use hyper::http::request::Parts;
use sbx_base::error::causes;
use sbx_base::time::Timestamp;
use sbx_net::body::Body;
use sbx_net::{Destination, HostOverride, Reach};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;
use url::Url;

/// One guest connection's way out, under one snapshot of the sandbox's settings.
pub trait Egress: Send + Sync {
    fn settings(&self) -> Settings<'_>;

    /// The same under the settings that are in force now.
    fn refreshed(&self) -> Arc<dyn Egress>;

    /// Sends a GET under the guest's rules and with its secrets. It follows no redirect.
    fn get<'a>(&'a self, url: &'a Url, head: Parts) -> BoxFuture<'a, Result<Fetched, Failure>>;

    /// All that could change the response to `head`: the server, the way there, and who asks. It fails if that request
    /// would be refused. `nonce` stands for a login that has no identity of its own.
    fn cache_key_parts(&self, url: &Url, head: &Parts, nonce: &str) -> Result<Vec<Vec<u8>>, Failure>;

    /// Whether this sandbox could have got `url` from the `server`, at the `address`, that a cache entry came from.
    fn may_use_cached(&self, url: &Url, server: &Destination, address: Option<IpAddr>) -> bool;

    /// The verdict on one release, by the organisation's policy and then by the package rules.
    fn admit(&self, package: &Package, published: Option<Timestamp>, now: Timestamp) -> Result<(), Withheld>;

    /// The user's approval of a package that no lock file has.
    fn approval(&self, name: &PackageName) -> Box<dyn Approval>;

    /// Counts a refused package, for `sbx policy log`.
    fn count_blocked(&self, name: &PackageName, reason: String);

    /// Records a failure at a host that a registry pointed to, as if the guest had gone there itself.
    fn report(&self, destination: &Destination, failure: Failure);
}

/// One entry of `sbx policy approval ls`.
pub trait Approval: Send + Sync {
    /// The first call asks the user. The request may wait for `at_least`, and longer while they are there to answer.
    fn is_overdue(&self, at_least: Duration) -> bool;
    fn is_waiting(&self) -> bool;
    /// Uses up the user's yes, if there is one.
    fn take(&self) -> bool;
    fn withdraw(&self);
}

pub struct Settings<'a> {
    pub rules: &'a PackageRules,
    pub registries: &'a Registries,
    pub host_overrides: &'a [HostOverride],
    pub has_org_policy: bool,
}

pub struct Fetched {
    pub response: Response<Body>,
    /// The server's, if policy had to check it.
    pub address: Option<IpAddr>,
    pub reach: Reach,
}

/// A failure that has nothing to do with packages, and that the proxy puts into words.
#[derive(Debug)]
pub enum Failure {
    /// The proxy's own error, which is only handed back to it.
    Refused(anyhow::Error),
    Unreachable(anyhow::Error),
    /// The response broke off.
    Broken(anyhow::Error),
    AuditLogDown,
}

impl Failure {
    pub(super) fn cause(&self) -> String {
        match self {
            Self::Refused(error) | Self::Unreachable(error) | Self::Broken(error) => causes(error),
            Self::AuditLogDown => "the audit log cannot be written".into(),
        }
    }
}
