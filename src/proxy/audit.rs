//! What the proxy tells the audit log. What goes out is recorded before it does, and does not go if that fails.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use http_body_util::BodyExt;
use hyper::http::request::Parts;

use crate::access::Access;
use crate::approval::Attempt;
use crate::counters::Cause;
use crate::diagnostics::{error_summary, log_failure};
use crate::failure::{AUDIT_LOG_DOWN, Failure, Subject};
use crate::state::Proxy;
use crate::upstream::meter::Meter;
use sbx_audit::{Event, Kind, Queued};
use sbx_net::body::Body;
use sbx_net::{Destination, Host, is_metadata};
use sbx_policy::{Denial, Permit, Request};
use sbx_secrets::Grant;

/// A tunnel or a request that is under way. Its end is recorded when it is dropped.
pub struct AuditSpan {
    proxy: Arc<Proxy>,
    start: Queued,
    end: Option<Event>,
    /// An agent sends its model the whole conversation each time, so there only one request's bytes count as an upload.
    is_to_agent_host: bool,
    pub meter: Arc<Meter>,
    status: OnceLock<u16>,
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
        } else if matches!(host, Host::Name(_)) && !access.policy.names(host) && !self.grants().name(host) {
            self.audit.named(&host.bare(), is_by_guest);
        }
    }

    pub(crate) fn looked_up(&self, names: &[String]) {
        let access = self.access();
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

    /// Records it, and asks the user if they could approve it. With no `request`, the connection as a whole was refused.
    pub(crate) fn record_failure(&self, to: &Destination, request: Option<&Request>, failure: &Failure) {
        let subject = Subject { destination: to, request };
        self.record_refusal(subject, failure);
        if let Some(wanted) = failure.approvable(subject).filter(|_| !self.is_noise(subject)) {
            self.ask(&wanted, request.map_or(Attempt::Unknown, Attempt::of), None);
        }
    }

    /// For a connection with no rule that has closed without a request. Where a kit knows of noise, that is the likeliest
    /// sender: such requests have short timeouts.
    pub(crate) fn record_unused_connection(&self, to: &Destination) {
        let failure = Failure::Denied(Denial::NoRule);
        if self.access().policy.has_noise_at(to) {
            self.record(Subject { destination: to, request: None }, &failure, true);
        } else {
            self.record_failure(to, None, &failure);
        }
    }

    /// Records it, and asks nobody.
    pub(crate) fn record_refusal(&self, subject: Subject<'_>, failure: &Failure) {
        self.record(subject, failure, self.is_noise(subject));
    }

    fn record(&self, subject: Subject<'_>, failure: &Failure, is_noise: bool) {
        let Subject { destination: to, request } = subject;
        log_failure(to, failure);
        if let Failure::Denied(Denial::TooNear(address, _)) = failure {
            self.watch_name(&Access::default(), &Host::Address(*address), false);
        }
        let Some(mut reason) = failure.reason() else { return };
        let cause = match failure {
            Failure::Denied(_) if is_noise => Cause::Noise,
            Failure::Denied(Denial::Rule(_)) => Cause::Rules,
            _ if failure.approvable(subject).is_some() => Cause::Rules,
            _ => Cause::Other,
        };
        if cause == Cause::Noise {
            reason.push_str(", and a kit lists it as noise");
        }
        self.audit.record(request.map_or_else(|| about(Kind::Connection, "open", to), of_request).denied(&reason));
        // A limit has a notice of its own, and its host is not blocked.
        if !matches!(failure, Failure::OutOfTokens { .. }) {
            self.log.block(to.host.bare(), to.port, reason, cause);
        }
    }

    /// It was allowed, and did not get through.
    pub(crate) fn record_unreachable(&self, permit: &Permit, request: Option<&Request>, failure: &Failure) {
        let event = request.map_or_else(|| about(Kind::Connection, "open", permit.destination()), of_request);
        self.audit.record(event.allowed_by(permit.rule()).with("error", failure.cause()));
        self.log.allow(permit.destination(), permit.rule());
        self.log.fail(permit.destination(), &failure.cause());
    }

    /// With no `request`, it is a tunnel.
    pub(crate) async fn record_start(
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
        let span = AuditSpan {
            proxy: self.clone(),
            start: self.audit.queue(uses.chain([start.allowed_by(permit.rule())]).collect()),
            end: Some(end),
            to: to.clone(),
            error: Arc::default(),
            is_to_agent_host: request.is_some() && access.is_agent_host(to),
            meter: Meter::new().into(),
            status: Default::default(),
        };
        // The other requests that are ready get to share the write.
        tokio::task::yield_now().await;
        self.audit.commit(&span.start).ok_or(AUDIT_LOG_DOWN)?;
        self.log.allow(to, permit.rule());
        Ok(span)
    }
}

impl AuditSpan {
    /// The first cause stands.
    pub fn fail(&self, cause: String) {
        self.error.get_or_init(|| cause);
    }

    pub fn set_status(&self, status: hyper::StatusCode) {
        self.status.get_or_init(|| status.as_u16());
    }

    pub fn count_sent(&self, body: Body) -> Body {
        self.count(body, |meter| &meter.sent)
    }

    pub fn count_received(&self, body: Body) -> Body {
        let to = self.to.clone();
        let log = move |error: &_| tracing::warn!("the response from {to} broke off: {}", error_summary(error));
        self.count(body.inspect_err(log).boxed_unsync(), |meter| &meter.received)
    }

    fn count(&self, body: Body, counter: fn(&Meter) -> &AtomicU64) -> Body {
        let meter = self.meter.clone();
        let counted = body.inspect_frame(move |frame| {
            counter(&meter).fetch_add(frame.data_ref().map_or(0, |data| data.len() as u64), Relaxed);
        });
        let cause = self.error.clone();
        let keep_cause = move |error: &_| {
            cause.get_or_init(|| sbx_base::error::causes(error));
        };
        counted.inspect_err(keep_cause).boxed_unsync()
    }
}

impl Drop for AuditSpan {
    fn drop(&mut self) {
        let audit = &self.proxy.audit;
        let sent = self.meter.sent.load(Relaxed);
        let received = self.meter.received.load(Relaxed);
        if let Some((end, started)) = self.end.take().zip(audit.commit(&self.start)) {
            let mut end = end.with("started", started);
            if let Some(cause) = self.error.get() {
                self.proxy.log.fail(&self.to, cause);
                end = end.with("error", cause);
            }
            audit.record_soon(end.with("status", self.status.get()).with("sent", sent).with("received", received));
        }
        if sent > 0 && (!self.is_to_agent_host || sent > audit.large_upload().0) {
            audit.uploaded(&self.to.host.bare(), sent);
        }
    }
}
