//! Sends a client to the user's mirror when it asks the public registry, as Poetry, Corepack and Yarn 1's lock files do.

use super::exchange::Exchange;
use hyper::{Response, StatusCode, header};
use sbx_net::body::Body;
use sbx_policy::Denial;

/// Only where no rule speaks of the request. Nothing is sent, and the client's next request is decided as any other.
pub fn response(exchange: &Exchange<'_>) -> Option<Response<Body>> {
    let Exchange { session, access, request, .. } = exchange;
    let at_mirror = access.registries.at_mirror(&session.destination, &request.target)?;
    let Err(Denial::NoRule | Denial::NoRuleForRequest) = session.proxy.decide_request(access, request) else {
        return None;
    };
    let redirect = Response::builder().status(StatusCode::TEMPORARY_REDIRECT).header(header::LOCATION, at_mirror);
    redirect.header(header::CACHE_CONTROL, "no-store").body(Body::default()).ok()
}
