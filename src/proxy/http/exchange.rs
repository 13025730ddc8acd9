//! One request: it is decided, shown to handlers, given its secrets and sent.

use super::inject_secrets::InjectedSecrets;
use super::request_scanner::RequestScanner;
use super::{normalize, redact_response, registry_redirects, webhook, websocket};
use crate::audit::UNLOGGED;
use crate::body::{self, Body, Reading, typed};
use crate::refusal::Failure;
use crate::session::Session;
use crate::{Access, ApprovalRequest, packages};
use hyper::body::Body as _;
use hyper::http::request::Parts;
use hyper::upgrade::OnUpgrade;
use hyper::{Response, StatusCode};
use sbx_policy::{Denial, Permit, Request};
use sbx_secrets::RequestRoute;
use std::pin::Pin;
use std::sync::Arc;

pub struct Exchange<'a> {
    pub(crate) session: &'a Session,
    pub(crate) head: Parts,
    pub(crate) body: Reading,
    /// As the guest asked, or a handler did. The head comes to hold secrets, and this never does.
    pub(crate) request: Request,
    screen: Option<RequestScanner>,
}

/// So much of a model request is checked before any of it is sent, so that its provider hears nothing of a short one.
const READ_AHEAD: usize = 64 << 10;

fn describe(session: &Session, head: &Parts) -> Request {
    Request::new(
        &session.destination,
        head.method.as_str(),
        head.uri.path_and_query().map_or("/", |target| target.as_str()),
    )
}

/// A GET of sbx's own, under the guest's rules and with its secrets.
pub fn get<'a>(
    session: &'a Session,
    head: Parts,
) -> Pin<Box<dyn Future<Output = Result<Response<Body>, Failure>> + Send + 'a>> {
    Box::pin(async move {
        let mut exchange = Exchange::new(session, head, Body::default(), None);
        let access = session.access();
        let permit =
            access.policy.decide_request(&exchange.request, &session.proxy.links()).map_err(Failure::Denied)?;
        exchange.send(&permit, &access, None).await
    })
}

impl<'a> Exchange<'a> {
    pub fn new(session: &'a Session, head: Parts, body: Body, screen: Option<RequestScanner>) -> Self {
        Self { request: describe(session, &head), session, head, body: Reading::new(body), screen }
    }

    pub fn request(&self) -> Request {
        self.request.clone()
    }

    /// `upgrade` is given if the request asks for a WebSocket.
    pub async fn run(&mut self, upgrade: Option<OnUpgrade>) -> Result<Response<Body>, Failure> {
        let is_canned =
            |(to, path, _): &&(_, String, _)| *to == self.session.destination && path == self.head.uri.path();
        if let Some((.., json)) = self.session.access().canned.iter().find(is_canned) {
            return Ok(typed(json.clone(), "application/json"));
        }
        let (mut permit, mut access) = self.decide(upgrade.is_some()).await?;
        if self.screen.as_ref().is_some_and(RequestScanner::is_of_model) {
            self.body.read(&self.session.proxy.body_bytes, |start| start.len() >= READ_AHEAD).await?;
        }
        if access.refuses_credentials {
            super::leak_check::check(self, &access, upgrade.is_some()).await?;
        }
        let handlers = access.policy.handlers(&self.request);
        for url in &handlers {
            if let Some(answer) = webhook::consult(self, url).await? {
                let _ = self
                    .session
                    .proxy
                    .pass(&access, &permit, Some(&self.request), &[])?
                    .status
                    .set(answer.status().as_u16());
                return Ok(answer);
            }
        }
        if !handlers.is_empty() {
            self.request = describe(self.session, &self.head);
            (permit, access) = self.decide(upgrade.is_some()).await?;
        }
        if let Some(answer) = packages::serve(self.session, &self.head, &access).await? {
            return Ok(answer);
        }
        self.send(&permit, &access, upgrade).await
    }

    async fn decide(&mut self, is_websocket: bool) -> Result<(Permit, Arc<Access>), Failure> {
        let (session, mut access) = (self.session, self.session.access());
        let overridden = normalize::other_method(&self.head)?.map(|method| Request { method, ..self.request() });
        let decide = |access: &Access, request: &Request| access.policy.decide_request(request, &session.proxy.links());
        if let Err(Denial::NoRule | Denial::NoRuleForRequest) = decide(&access, &self.request) {
            if ApprovalRequest::request(&self.request).is_some_and(|wanted| session.take_pass(&wanted)) {
                access = session.access();
            } else {
                packages::find_link(session, &self.request).await;
            }
        }
        // A body is read only for a request that could then be allowed.
        if matches!(decide(&access, &self.request), Ok(_) | Err(Denial::Body(_))) {
            let conditions = overridden
                .iter()
                .chain([&self.request])
                .flat_map(|request| access.policy.conditions(request))
                .collect();
            self.request.met = self.examine(conditions, is_websocket).await?;
        }
        let permit = decide(&access, &self.request).map_err(Failure::Denied)?;
        if let Some(reading) = overridden {
            let reading = Request { met: self.request.met.clone(), ..reading };
            decide(&access, &reading)
                .map_err(|_| Failure::Irregular("it overrides its method with one that is not allowed"))?;
        }
        Ok((permit, access))
    }

    pub(crate) async fn read_body(&mut self) -> Result<(), Failure> {
        self.body.read(&self.session.proxy.body_bytes, |_| false).await
    }

    async fn send(
        &mut self,
        permit: &Permit,
        access: &Arc<Access>,
        upgrade: Option<OnUpgrade>,
    ) -> Result<Response<Body>, Failure> {
        let (session, proxy) = (self.session, &self.session.proxy);
        if proxy.audit.problem().is_some() {
            return Err(UNLOGGED);
        }
        let turn = proxy
            .requests
            .clone()
            .try_acquire_owned()
            .map_err(|_| Failure::Irregular("the sandbox has 2048 requests in flight"))?;
        let way = RequestRoute {
            destination: &session.destination,
            is_encrypted: session.is_encrypted,
            is_own_link: permit.is_own_link,
            is_package: packages::is_for_package(&access.registries, &session.destination, self.head.uri.path()),
        };
        let injections = access.broker.plan(&way, &mut self.head).map_err(Failure::Credential)?;
        let has_login = access.broker.covers(&session.destination);
        let registry =
            access.registries.serving(&session.destination, self.head.uri.path()).zip(session.url(&self.head.uri));
        let given = InjectedSecrets::inject(self, injections, access).await?;

        let (turn, mut may_repeat) = (Arc::new(turn), self.head.method.is_idempotent());
        let (mut response, held, place) = loop {
            let server = session.pool.connect(session, permit, access).await.inspect_err(|failure| {
                failure.reason().is_none().then(|| proxy.unreached(permit, Some(&self.request), failure));
            })?;
            let passage = proxy.pass(access, permit, Some(&self.request), &given.grants())?;
            let (request, grants, place) = (self.request(), given.grants(), server.place.clone());
            let lease = session.lease(move |access, links| {
                let is_allowed = |permit: Permit| place.address.is_allowed(&access.policy, &permit);
                access.policy.decide_request(&request, links).is_ok_and(is_allowed)
                    && grants.iter().all(|grant| access.broker.still_grants(grant, &request.destination))
            });
            let (body, place) = (self.body.take(), server.place.clone());
            // A server may close an idle connection just as it is used again.
            may_repeat &= server.is_reused && body.is_end_stream();
            let (body, held) = (passage.count(body, true), Arc::new((lease, turn.clone(), passage)));
            let request = hyper::Request::from_parts(self.head.clone(), body::keeping(body, held.clone()));
            match session.pool.send(session, server, request).await {
                Ok(response) => break (response, held, place),
                Err(Failure::Broken(_)) if std::mem::take(&mut may_repeat) => {}
                Err(failure) => {
                    held.2.fail(failure.cause());
                    return Err(failure);
                }
            }
        };

        let _ = held.2.status.set(response.status().as_u16());
        if response.status() == StatusCode::UNAUTHORIZED {
            given.reject(proxy);
        }
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let client = upgrade.ok_or_else(|| Failure::Unreachable("it switched protocols unasked".into()))?;
            websocket::carry(session, client, &mut response, given.swaps(), self.screen.clone(), held.clone())?;
        }
        if let Some(swaps) = given.swaps() {
            response = redact_response::scrub(response, swaps, &self.head.method)?;
        }
        // Or a redirect from any other page would get that page the login.
        if let Some(((group, _), url)) = registry.filter(|_| way.is_package || way.is_own_link || !has_login) {
            registry_redirects::grant(proxy, group, &url, &response, place.reach);
        }
        response.extensions_mut().insert(place);
        Ok(response.map(|body| body::keeping(held.2.count(body, false), held)))
    }
}
