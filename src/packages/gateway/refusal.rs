//! Why the gateway did not serve a package, put where each client will show it.

use super::egress::{Egress, Failure};
use super::request::{NotServed, RegistryRequest};
use super::state::Gateway;
use crate::formats::url_path::Resource;
use crate::{Ecosystem, Package, PackageGlob, Withheld};
use hyper::ext::ReasonPhrase;
use hyper::{Response, StatusCode, header};
use sbx_audit::{Decision, Event, Kind};
use sbx_base::text::shell_word;
use sbx_net::body::{Body, header_text, whole};
use serde_json::json;
use tracing::{debug, info, warn};
use url::Url;

pub fn event(action: &'static str, package: &Package, host: &str) -> Event {
    let event =
        Event::new(Kind::Package, action).with("ecosystem", package.name.ecosystem).with("name", package.name.as_str());
    event.with("release", Some(&package.version).filter(|version| !version.is_empty())).with("host", host)
}

/// Records the last few versions that a listing is cleared of. To pass over a young one is routine, and no refusal.
pub fn record_withheld<'a>(gateway: &Gateway, host: &str, all: impl Iterator<Item = &'a (Package, Withheld)>) {
    let mut all = Vec::from_iter(all);
    all.dedup_by_key(|(package, _)| &package.version);
    gateway.audit.record_all(all.iter().rev().take(5).map(|(package, withheld)| {
        let event = event("withhold", package, host).denied(withheld);
        if let Withheld::TooNew(..) = withheld { event.decided(Decision::Note) } else { event }
    }));
}

impl NotServed {
    fn reason(&self) -> Option<String> {
        Some(match self {
            Self::Withheld(withheld) => withheld.to_string(),
            Self::AwaitingApproval => format!("{}, so it waits for approval", Withheld::Unlisted),
            Self::Offline => "the sandbox is offline, and the cache does not have it".into(),
            Self::BadResponse(cause) => cause.clone(),
            Self::FailedElsewhere(to, failure) => format!("its registry points to {to}: {}", failure.cause()),
            Self::PassThrough(_) | Self::Failed(_) => return None,
        })
    }

    /// One line, in which only parsed and quoted words make up the command.
    pub fn explain(&self, package: &Package, sandbox: Option<&str>) -> Option<String> {
        let remedy = sandbox.and_then(|sandbox| {
            let allow =
                |what: String| Some(format!("sbx policy allow package {} --sandbox {sandbox}", shell_word(what)));
            match self {
                Self::Withheld(Withheld::TooNew(..)) => allow(package.to_string()),
                Self::Withheld(Withheld::Unlisted) => allow(PackageGlob::from(&package.name).to_string()),
                Self::Withheld(Withheld::Rule(_)) => Some(format!("sbx policy ls {sandbox}")),
                Self::AwaitingApproval => {
                    Some(format!("sbx policy approval respond {} allow", shell_word(package.name.folded())))
                }
                Self::Offline => Some(format!("sbx create {sandbox} --online")),
                _ => None,
            }
        });
        let remedy = remedy.map(|command| format!(" The user can run this on the host: {command}")).unwrap_or_default();
        Some(format!("sbx refused {package}: {}.{remedy}", self.reason()?))
    }

    /// For sbx's own log. A package's name is part of a URL's path, so it is left out.
    pub fn log(&self, host: &str) {
        match self {
            Self::Withheld(_) => info!("refused a package from {host}: the package rules withhold it"),
            Self::AwaitingApproval => info!("refused a package from {host}: it waits for approval"),
            Self::Offline => {
                info!("refused a request to {host}: the sandbox is offline, and the cache does not have it")
            }
            Self::BadResponse(_) => {
                warn!("the registry at {host} sent something malformed, too large or with the wrong digest")
            }
            // The proxy logs its own failures.
            Self::PassThrough(_) | Self::Failed(_) | Self::FailedElsewhere(..) => {}
        }
    }

    /// For a request of the gateway's own, whose failure no client and so not the proxy hears of.
    pub fn log_lookup(&self, root: &Url) {
        let registry = root.origin().ascii_serialization();
        match self {
            Self::Failed(Failure::Unreachable(error)) | Self::FailedElsewhere(_, Failure::Unreachable(error)) => {
                warn!("cannot reach the registry at {registry}: {error:#}");
            }
            Self::BadResponse(_) => self.log(&registry),
            _ => debug!("the registry at {registry} gave no listing"),
        }
    }

    pub fn record(&self, gateway: &Gateway, egress: &dyn Egress, package: &Package, host: &str) {
        if let Some(reason) = self.reason() {
            let event =
                event(if package.version.is_empty() { "list" } else { "download" }, package, host).denied(&reason);
            gateway.audit.record(if let Self::AwaitingApproval = self { event.decided(Decision::Hold) } else { event });
            egress.count_blocked(&package.name, reason);
        }
    }
}

impl RegistryRequest<'_> {
    pub fn refuse(&self, resource: Option<&Resource>, error: NotServed) -> Result<Response<Body>, Failure> {
        let host = self.destination.host.bare();
        error.log(&host);
        let package = match resource {
            Some(Resource::File(package) | Resource::Metadata(package) | Resource::ReleasePage(package)) => {
                Some(package.clone())
            }
            Some(Resource::Listing(name) | Resource::Manifest(name) | Resource::About(name)) => {
                Some(Package { name: name.clone(), version: String::new() })
            }
            Some(Resource::Index(_)) | None => None,
        };
        // Clients try again after a 5xx, for a minute or more. apt goes on to its next choice after a 404.
        let status = match error {
            NotServed::PassThrough(response) => return Ok(*response),
            NotServed::Failed(failure) => return Err(failure),
            NotServed::FailedElsewhere(_, Failure::Unreachable(_) | Failure::Broken(_)) => StatusCode::BAD_GATEWAY,
            NotServed::BadResponse(_) => StatusCode::FAILED_DEPENDENCY,
            NotServed::Offline if self.ecosystem == Ecosystem::Apt => StatusCode::NOT_FOUND,
            _ => StatusCode::FORBIDDEN,
        };
        let text = match &package {
            Some(package) => {
                error.record(self.gateway, &**self.egress, package, &host);
                error.explain(package, self.gateway.sandbox.as_deref()).unwrap_or_default()
            }
            None => {
                let reason = error.reason().unwrap_or_default();
                self.gateway.audit.record(
                    Event::new(Kind::Package, "index")
                        .with("host", &host)
                        .with("path", self.url.path())
                        .denied(&reason),
                );
                format!("sbx refused this request: {reason}.")
            }
        };
        if let NotServed::FailedElsewhere(destination, failure) = error {
            self.egress.report(&destination, failure);
        }
        self.refusal_response(resource, status, text).map_err(Failure::Unreachable)
    }

    fn refusal_response(
        &self,
        resource: Option<&Resource>,
        status: StatusCode,
        text: String,
    ) -> anyhow::Result<Response<Body>> {
        let line = String::from_iter(text.chars().take(600).map(|c| if c.is_ascii_graphic() { c } else { ' ' }));
        // pip and apt show the status line, and npm the error in JSON. Of an index page, pip and uv show only a type that they do not know.
        let is_pip = ["pip/", "uv/"].iter().any(|name| header_text(self.headers, header::USER_AGENT).starts_with(name));
        let (status, content_type, body) = match self.ecosystem {
            Ecosystem::Pypi if is_pip && matches!(resource, Some(Resource::Listing(_))) => {
                (StatusCode::OK, &*line, text)
            }
            Ecosystem::Pypi => {
                (status, "application/problem+json", json!({ "title": "Refused", "detail": text }).to_string())
            }
            Ecosystem::Npm => (status, "application/json", json!({ "error": text }).to_string()),
            Ecosystem::Cargo | Ecosystem::Apt => (status, "text/plain; charset=utf-8", text),
        };
        let mut response = Response::builder()
            .status(status)
            .header(header::CONTENT_TYPE, content_type)
            .header(header::CACHE_CONTROL, "no-store");
        // npm does not read the body that comes in place of a tarball.
        if self.ecosystem == Ecosystem::Npm {
            response = response.header("npm-notice", &line);
        }
        Ok(response.extension(ReasonPhrase::try_from(line.clone())?).body(whole(body + "\n"))?)
    }
}
