//! Hands a request to the package gateway, and lends that the guest's way out.

use super::exchange::Exchange;
use super::own_request;
use crate::approval::{ApprovalRequest, Attempt, Outcome, Wait};
use crate::counters::Cause;
use crate::failure::{AUDIT_LOG_DOWN, Failure, unreachable};
use crate::session::{AccessSnapshot, Session, State};
use crate::state::Proxy;
use crate::upstream::endpoint::ResolvedAddress;
use futures_util::future::BoxFuture;
use hyper::http::request::Parts;
use hyper::{Method, Response};
use sbx_base::time::Timestamp;
use sbx_net::body::Body;
use sbx_net::{Destination, Host, HostOverride};
use sbx_packages::gateway::{self, Approval, Egress, Fetched, Settings};
use sbx_packages::{Package, PackageName, Withheld};
use sbx_policy::{Denial, Request, Verdict};
use sbx_secrets::RequestRoute;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use url::{Position, Url};

/// `None` if the request is to be sent as it is.
pub async fn serve(exchange: &mut Exchange<'_>) -> Result<Option<Response<Body>>, Failure> {
    let session = exchange.session;
    let Some(url) = session.url(&exchange.request.target) else { return Ok(None) };
    let egress = egress(session.clone(), exchange.access.clone());
    Ok(session.proxy.packages.serve(&egress, &session.destination, url, &exchange.head).await?)
}

/// For a request that no rule allows. A registry may then have granted it.
pub async fn discover_download(exchange: &mut Exchange<'_>) {
    let session = exchange.session;
    let is_download = matches!(exchange.head.method, Method::GET | Method::HEAD);
    let Some(url) = session.url(&exchange.request.target).filter(|_| is_download) else { return };
    session.proxy.packages.discover_download(&detached_egress(session, &exchange.access), &url).await;
}

/// Whether a registry keeps its files on the session's host.
pub async fn is_file_host(session: &Session, access: &AccessSnapshot) -> bool {
    session.proxy.packages.is_file_host(&detached_egress(session, access), &session.destination).await
}

struct GuestEgress {
    session: Arc<Session>,
    access: AccessSnapshot,
}

fn egress(session: Arc<Session>, access: AccessSnapshot) -> Arc<dyn Egress> {
    Arc::new(GuestEgress { session, access })
}

/// Its requests use neither the connections nor the one-time approvals of `session`.
fn detached_egress(session: &Session, access: &AccessSnapshot) -> Arc<dyn Egress> {
    egress(session.sibling(session.destination.clone(), session.is_encrypted, State::Open), access.clone())
}

/// Stored cache keys are made of this very text, so it must not follow the names of types.
fn override_in_key(host_override: Option<&HostOverride>) -> String {
    let Some(HostOverride { host, to }) = host_override else { return "None".into() };
    let host = match host {
        Host::Name(name) => format!("Name(HostName({:?}))", name.as_str()),
        Host::Address(address) => format!("Address({address})"),
    };
    format!("Some(Redirect {{ host: {host}, to: {to} }})")
}

impl GuestEgress {
    fn session_for(&self, url: &Url) -> Result<Arc<Session>, Failure> {
        if self.session.url("/").is_some_and(|own| own.origin() == url.origin()) {
            return Ok(self.session.clone());
        }
        let to =
            Destination::of_url(url).ok_or(Failure::Rejected("it redirects to something that is not an HTTP URL"))?;
        Ok(self.session.sibling(to, url.scheme() == "https", State::Open))
    }
}

impl Egress for GuestEgress {
    fn settings(&self) -> Settings<'_> {
        Settings {
            rules: &self.access.policy.packages,
            registries: &self.access.registries,
            host_overrides: &self.access.host_overrides,
            has_org_policy: self.access.policy.org.is_set(),
        }
    }

    fn refreshed(&self) -> Arc<dyn Egress> {
        egress(self.session.clone(), self.session.snapshot())
    }

    fn get<'a>(&'a self, url: &'a Url, head: Parts) -> BoxFuture<'a, Result<Fetched, gateway::Failure>> {
        Box::pin(async move {
            let sent = own_request::get(&self.session_for(url)?, head).await?;
            let address = sent.endpoint.resolved.map(|address| address.ip);
            let reach = sent.endpoint.reach;
            Ok(Fetched { response: sent.into_response(), address, reach })
        })
    }

    fn cache_key_parts(&self, url: &Url, head: &Parts, nonce: &str) -> Result<Vec<Vec<u8>>, gateway::Failure> {
        let access = &self.access;
        let to = Destination::of_url(url).ok_or(Failure::Rejected("it is not an HTTP URL"))?;
        let request = Request::new(&to, "GET", &head.uri.to_string());
        let permit = self.session.proxy.decide_request(access, &request).map_err(Failure::Denied)?;
        let host_override = access.host_override(&to.host);
        if let Some(host_override) = host_override {
            access.policy.may_dial(host_override.to).map_err(Failure::Denied)?;
        }
        let mut parts = vec![
            format!("{} {to} {}", url.scheme(), override_in_key(host_override)).into(),
            percent_encoding::percent_decode_str(&request.target).collect(),
        ];
        let route = RequestRoute {
            destination: &to,
            is_encrypted: url.scheme() == "https",
            is_same_host_link: permit.is_same_host_link,
            is_package: gateway::is_for_package(&access.registries, &to, url.path()),
        };
        let mut head = head.clone();
        for injection in access.broker.plan(&route, &mut head).map_err(Failure::Credential)? {
            parts.push(injection.grant.identity().unwrap_or_else(|| nonce.into()).into());
        }
        let lines = head.headers.iter().map(|(name, value)| [name.as_ref(), &b":"[..], value.as_bytes()].concat());
        let mut lines = Vec::from_iter(lines);
        lines.sort();
        parts.extend(lines);
        Ok(parts)
    }

    fn may_use_cached(&self, url: &Url, server: &Destination, address: Option<IpAddr>) -> bool {
        let proxy = &self.session.proxy;
        let policy = &self.access.policy;
        if Destination::of_url(url).as_ref() == Some(server) {
            let request = Request::new(server, "GET", &url[Position::BeforePath..Position::AfterQuery]);
            return proxy
                .decide_request(&self.access, &request)
                .is_ok_and(|permit| address.is_none_or(|ip| ResolvedAddress::new(ip).check(policy, &permit).is_ok()));
        }
        // It was redirected there, which the registry would grant again. Only a denial stands in the way.
        [server.host.clone()].into_iter().chain(address.map(Host::Address)).all(|host| {
            let verdict = policy.decide(&Destination { host, port: server.port }, &proxy.grants());
            !matches!(verdict, Verdict::Denied(Denial::Rule(_) | Denial::Organisation(_)))
        })
    }

    fn admit(&self, package: &Package, published: Option<Timestamp>, now: Timestamp) -> Result<(), Withheld> {
        self.access.policy.admit(package, published, now)
    }

    fn approval(&self, name: &PackageName) -> Box<dyn Approval> {
        let registry = self.access.registries.of(name.ecosystem.group()).first().and_then(Destination::of_host_url);
        let of_registry = ApprovalRequest::host(registry.as_ref().unwrap_or(&self.session.destination));
        let wanted = ApprovalRequest { package: Some(name.clone()), ..of_registry };
        Box::new(PackageApproval { proxy: self.session.proxy.clone(), wanted, wait: OnceLock::new() })
    }

    fn count_blocked(&self, name: &PackageName, reason: String) {
        self.session.proxy.log.block(name.to_string(), 0, reason, Cause::Rules);
    }

    fn report(&self, destination: &Destination, failure: gateway::Failure) {
        self.session.proxy.record_failure(destination, None, &failure.into());
    }
}

struct PackageApproval {
    proxy: Arc<Proxy>,
    wanted: ApprovalRequest,
    wait: OnceLock<Option<Wait>>,
}

impl Approval for PackageApproval {
    fn is_overdue(&self, at_least: Duration) -> bool {
        let wait = self.wait.get_or_init(|| self.proxy.ask(&self.wanted, Attempt::Unknown, Some(at_least)));
        wait.as_ref().is_none_or(|wait| wait.outcome() == Some(Outcome::Unanswered))
    }

    fn is_waiting(&self) -> bool {
        self.proxy.queue.attempt(&self.wanted).is_some()
    }

    fn take(&self) -> bool {
        self.proxy.approvals.take(&self.wanted).is_some()
    }

    fn withdraw(&self) {
        self.proxy.queue.withdraw(&self.wanted);
    }
}

impl From<Failure> for gateway::Failure {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Unreachable(cause) => Self::Unreachable(anyhow::Error::msg(cause)),
            Failure::Broken(error) => Self::Broken(error),
            refusal => Self::Refused(refusal.into()),
        }
    }
}

impl From<gateway::Failure> for Failure {
    fn from(failure: gateway::Failure) -> Self {
        match failure {
            gateway::Failure::Refused(error) => error.downcast().unwrap_or_else(unreachable),
            gateway::Failure::Unreachable(error) => unreachable(error),
            gateway::Failure::Broken(error) => Self::Broken(error),
            gateway::Failure::AuditLogDown => AUDIT_LOG_DOWN,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_override_is_spelled_as_in_stored_cache_keys() {
        let spelled = override_in_key(Some(&"a.test=127.0.0.1:8080".parse().unwrap()));
        assert_eq!(spelled, r#"Some(Redirect { host: Name(HostName("a.test")), to: 127.0.0.1:8080 })"#);
    }
}
