//! What the proxy tells the audit log. What goes out is recorded before it does, and does not go if that fails.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use http_body_util::BodyExt;
use hyper::http::request::Parts;

use crate::body::Body;
use crate::diagnostics::{error_summary, log_failure};
use crate::refusal::{Failure, Subject};
use crate::{Access, Meter, Proxy};
use sbx_audit::{Event, Kind};
use sbx_net::{Destination, Host, is_metadata};
use sbx_policy::{Denial, Permit, Request};
use sbx_secrets::Grant;

pub const UNLOGGED: Failure = Failure::Irregular("the audit log cannot be written, and nothing goes out until it can");

/// A tunnel or a request that is under way. Its end is recorded when it is dropped.
pub struct AuditSpan {
    proxy: Arc<Proxy>,
    end: Option<Event>,
    /// An agent sends its model the whole conversation each time, so there only one request's bytes count as an upload.
    is_agents: bool,
    pub meter: Arc<Meter>,
    pub status: OnceLock<u16>,
    error: Arc<OnceLock<String>>,
    to: Destination,
}

fn about(kind: Kind, action: &'static str, to: &Destination) -> Event {
    Event::new(kind, action).with("host", to.host.bare()).with("port", to.port)
}

/// Of a query, only the names are kept. A part with no `=` may be a value itself.
fn of_request(request: &Request) -> Event {
    let (path, query) = request.target.split_once('?').unwrap_or((&request.target, ""));
    let names = query
        .split('&')
        .filter_map(|part| Some(part.split_once('=').filter(|(_, value)| !value.trim_matches('=').is_empty())?.0));
    let names = Vec::from_iter(names.map(|name| &name[..name.floor_char_boundary(64)]).take(20));
    about(Kind::Request, "send", &request.destination)
        .with("method", &request.method)
        .with("path", path)
        .with("query", names)
}

impl Proxy {
    /// A guest wants this host, or says that it has looked it up.
    pub(crate) fn watch_name(&self, access: &Access, host: &Host, is_by_guest: bool) {
        if is_metadata(host) && !is_by_guest {
            self.audit.alert("metadata_address", &host.bare(), format!("a cloud's metadata address was tried: {host}"));
        } else if matches!(host, Host::Name(_)) && !access.policy.names(host) && !self.links().name(host) {
            self.audit.named(&host.bare(), is_by_guest);
        }
    }

    pub(crate) fn looked_up(&self, names: &[String]) {
        let access = (self.access)();
        for name in names.iter().take(100).map(|name| &name[..name.floor_char_boundary(300)]) {
            self.audit.record(Event::new(Kind::Lookup, "ask").with("host", name).by_guest());
            match name.parse() {
                Ok(host) => self.watch_name(&access, &host, true),
                Err(_) => self.audit.named(name, true),
            }
        }
    }

    pub(crate) fn watch_placeholders(&self, access: &Access, to: &Destination, request: &Parts) {
        for name in access.broker.strays(to, request) {
            let message =
                format!("the placeholder of {name} was sent towards {}, which does not get that secret", to.host);
            self.audit.alert("stray_placeholder", &to.host.bare(), message);
        }
    }

    /// Logs it, and asks the user if they could approve it. With no `request`, the connection as a whole was refused.
    pub(crate) fn refused(&self, to: &Destination, request: Option<&Request>, failure: &Failure) {
        log_failure(to, failure);
        if let Failure::Denied(Denial::TooNear(address, _)) = failure {
            self.watch_name(&Access::default(), &Host::Address(*address), false);
        }
        if let Some(reason) = failure.reason() {
            self.audit.record(request.map_or_else(|| about(Kind::Connection, "open", to), of_request).denied(&reason));
            self.log.block(to.host.bare(), to.port, reason);
        }
        if let Some(wanted) = failure.wanted(Subject { destination: to, request }) {
            self.ask(wanted);
        }
    }

    /// It was allowed, and did not get through.
    pub(crate) fn unreached(&self, permit: &Permit, request: Option<&Request>, failure: &Failure) {
        let event = request.map_or_else(|| about(Kind::Connection, "open", permit.destination()), of_request);
        self.audit.record(event.allowed_by(permit.rule()).with("error", failure.cause()));
        self.log.allow(permit.destination(), permit.rule());
        self.log.fail(permit.destination(), &failure.cause());
    }

    /// With no `request`, it is a tunnel.
    pub(crate) fn pass(
        self: &Arc<Self>,
        access: &Access,
        permit: &Permit,
        request: Option<&Request>,
        secrets: &[Arc<Grant>],
    ) -> Result<AuditSpan, Failure> {
        let to = permit.destination();
        let (start, end) = match request {
            Some(request) => (of_request(request), about(Kind::Request, "end", to)),
            None => (about(Kind::Connection, "open", to), about(Kind::Connection, "end", to)),
        };
        let uses = secrets
            .iter()
            .map(|grant| about(Kind::Secret, "use", to).with("name", grant.label()).allowed_by(permit.rule()));
        let started = self.audit.record_all(uses.chain([start.allowed_by(permit.rule())])).ok_or(UNLOGGED)?;
        self.log.allow(to, permit.rule());
        Ok(AuditSpan {
            proxy: self.clone(),
            end: Some(end.with("started", started)),
            to: to.clone(),
            error: Arc::default(),
            is_agents: request.is_some() && access.is_agent_host(to),
            meter: Meter::new().into(),
            status: Default::default(),
        })
    }
}

impl AuditSpan {
    /// The first cause stands.
    pub fn fail(&self, cause: String) {
        self.error.get_or_init(|| cause);
    }

    /// Counts `body` as sent, or else as received.
    pub fn count(&self, body: Body, is_sent: bool) -> Body {
        let (meter, cause) = (self.meter.clone(), self.error.clone());
        let counted = body.inspect_frame(move |frame| {
            let count = if is_sent { &meter.sent } else { &meter.received };
            count.fetch_add(frame.data_ref().map_or(0, |data| data.len() as u64), Relaxed);
        });
        let to = self.to.clone();
        let note_error = move |error: &anyhow::Error| {
            cause.get_or_init(|| sbx_base::error::causes(error));
            if !is_sent {
                tracing::warn!("the response from {to} broke off: {}", error_summary(error));
            }
        };
        counted.inspect_err(note_error).boxed_unsync()
    }
}

impl Drop for AuditSpan {
    fn drop(&mut self) {
        let (audit, [sent, received]) =
            (&self.proxy.audit, [&self.meter.sent, &self.meter.received].map(|count| count.load(Relaxed)));
        if let Some(mut end) = self.end.take() {
            if let Some(cause) = self.error.get() {
                self.proxy.log.fail(&self.to, cause);
                end = end.with("error", cause);
            }
            audit.record_soon(end.with("status", self.status.get()).with("sent", sent).with("received", received));
        }
        if sent > 0 && (!self.is_agents || sent > audit.large_upload().0) {
            audit.uploaded(&self.to.host.bare(), sent);
        }
    }
}
