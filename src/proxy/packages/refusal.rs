//! Why the gateway did not serve a package, put where each client will show it.

use hyper::ext::ReasonPhrase;
use hyper::{Response, StatusCode, header};
use serde_json::json;

use super::RegistryRequest;
use crate::Proxy;
use crate::body::{Body, whole};
use crate::http::normalize;
use crate::refusal::{Failure, unreachable};
use sbx_audit::{Decision, Event, Kind};
use sbx_base::text::shell_word;
use sbx_net::Destination;
use sbx_packages::address::Asked;
use sbx_packages::{Ecosystem, Package, PackageGlob, Withheld};

pub enum Stop {
    Withheld(Withheld),
    /// For the user's answer.
    Waiting,
    Offline,
    /// What the registry sent is malformed, too large or not what it promised.
    Unusable(String),
    /// The registry has something else to say, and the client is to hear that.
    Answered(Box<Response<Body>>),
    Failed(Failure),
    /// The same, on a host that the client did not ask for.
    Elsewhere(Destination, Failure),
}

impl From<Failure> for Stop {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

pub fn event(action: &'static str, package: &Package, host: &str) -> Event {
    let event =
        Event::new(Kind::Package, action).with("ecosystem", package.name.ecosystem).with("name", package.name.as_str());
    event.with("release", Some(&package.version).filter(|version| !version.is_empty())).with("host", host)
}

/// Records the last few versions that a listing is cleared of. To pass over a young one is routine, and no refusal.
pub fn record_withheld<'a>(proxy: &Proxy, host: &str, all: impl Iterator<Item = &'a (Package, Withheld)>) {
    let mut all = Vec::from_iter(all);
    all.dedup_by_key(|(package, _)| &package.version);
    proxy.audit.record_all(all.iter().rev().take(5).map(|(package, withheld)| {
        let event = event("withhold", package, host).denied(withheld);
        if let Withheld::Young(..) = withheld { event.decided(Decision::Note) } else { event }
    }));
}

impl Stop {
    fn reason(&self) -> Option<String> {
        Some(match self {
            Self::Withheld(withheld) => withheld.to_string(),
            Self::Waiting => format!("{}, so it waits for approval", Withheld::Unlisted),
            Self::Offline => "the sandbox is offline, and the cache does not have it".into(),
            Self::Unusable(cause) => cause.clone(),
            Self::Elsewhere(to, failure) => format!("its registry points to {to}: {}", failure.cause()),
            Self::Answered(_) | Self::Failed(_) => return None,
        })
    }

    /// One line, in which only parsed and quoted words make up the command.
    pub fn explain(&self, package: &Package, sandbox: Option<&str>) -> Option<String> {
        let remedy = sandbox.and_then(|sandbox| {
            let allow =
                |what: String| Some(format!("sbx policy allow package {} --sandbox {sandbox}", shell_word(what)));
            match self {
                Self::Withheld(Withheld::Young(..)) => allow(package.to_string()),
                Self::Withheld(Withheld::Unlisted) => allow(PackageGlob::from(&package.name).to_string()),
                Self::Withheld(Withheld::Rule(_)) => Some(format!("sbx policy ls {sandbox}")),
                Self::Waiting => {
                    Some(format!("sbx policy approval respond {} allow", shell_word(package.name.folded())))
                }
                Self::Offline => Some(format!("sbx create {sandbox} --online")),
                _ => None,
            }
        });
        let remedy = remedy.map(|command| format!(" The user can run this on the host: {command}")).unwrap_or_default();
        Some(format!("sbx refused {package}: {}.{remedy}", self.reason()?))
    }

    pub fn record(&self, proxy: &Proxy, package: &Package, host: &str) {
        if let Some(reason) = self.reason() {
            let event =
                event(if package.version.is_empty() { "list" } else { "download" }, package, host).denied(&reason);
            proxy.audit.record(if let Self::Waiting = self { event.decided(Decision::Hold) } else { event });
            proxy.log.block(package.name.to_string(), 0, reason);
        }
    }
}

impl RegistryRequest<'_> {
    pub(super) fn refuse(&self, asked: Option<&Asked>, stop: Stop) -> Result<Response<Body>, Failure> {
        let (proxy, to) = (&self.session.proxy, &self.session.destination);
        let package = match asked {
            Some(Asked::File(package) | Asked::Metadata(package)) => Some(package.clone()),
            Some(Asked::Listing(name) | Asked::About(name)) => {
                Some(Package { name: name.clone(), version: String::new() })
            }
            Some(Asked::Index(_)) | None => None,
        };
        if let Stop::Elsewhere(elsewhere, failure) = &stop {
            proxy.refused(elsewhere, None, failure);
        }
        // Clients try again after a 5xx, for a minute or more. apt goes on to its next choice after a 404.
        let status = match stop {
            Stop::Answered(response) => return Ok(*response),
            Stop::Failed(failure) => return Err(failure),
            Stop::Elsewhere(_, Failure::Unreachable(_) | Failure::Broken(_)) => StatusCode::BAD_GATEWAY,
            Stop::Unusable(_) => StatusCode::FAILED_DEPENDENCY,
            Stop::Offline if self.ecosystem == Ecosystem::Apt => StatusCode::NOT_FOUND,
            _ => StatusCode::FORBIDDEN,
        };
        let text = match &package {
            Some(package) => {
                stop.record(proxy, package, &to.host.bare());
                stop.explain(package, proxy.sandbox.as_deref()).unwrap_or_default()
            }
            None => {
                let reason = stop.reason().unwrap_or_default();
                proxy.audit.record(
                    Event::new(Kind::Package, "index")
                        .with("host", to.host.bare())
                        .with("path", self.url.path())
                        .denied(&reason),
                );
                format!("sbx refused this request: {reason}.")
            }
        };
        let line = String::from_iter(text.chars().take(600).map(|c| if c.is_ascii_graphic() { c } else { ' ' }));
        // pip and apt show the status line, and npm the error in JSON. Of an index page, pip and uv show only a type that they do not know.
        let is_pip =
            ["pip/", "uv/"].iter().any(|name| normalize::text(self.headers, header::USER_AGENT).starts_with(name));
        let (status, kind, body) = match self.ecosystem {
            Ecosystem::Pypi if is_pip && matches!(asked, Some(Asked::Listing(_))) => (StatusCode::OK, &*line, text),
            Ecosystem::Pypi => {
                (status, "application/problem+json", json!({ "title": "Refused", "detail": text }).to_string())
            }
            Ecosystem::Npm => (status, "application/json", json!({ "error": text }).to_string()),
            Ecosystem::Cargo | Ecosystem::Apt => (status, "text/plain; charset=utf-8", text),
        };
        let mut response = Response::builder()
            .status(status)
            .header(header::CONTENT_TYPE, kind)
            .header(header::CACHE_CONTROL, "no-store");
        // npm does not read the body that comes in place of a tarball.
        if self.ecosystem == Ecosystem::Npm {
            response = response.header("npm-notice", &line);
        }
        response
            .extension(ReasonPhrase::try_from(line.clone()).map_err(unreachable)?)
            .body(whole(body + "\n"))
            .map_err(unreachable)
    }
}
