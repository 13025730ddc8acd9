//! Brings a request's head into one form, whichever version of HTTP it came in.

use super::exchange::Exchange;
use crate::failure::Failure;
use hyper::header::{self, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, Uri};
use sbx_net::Destination;
use sbx_net::body::header_text;

pub const MAX_HEADERS: usize = 100;
/// Some servers act on these, in place of the path or the host that was decided on.
const REROUTING: [&str; 5] = ["x-original-url", "x-rewrite-url", "x-forwarded-host", "x-host", "x-http-host-override"];
const OVERRIDES: [&str; 3] = ["x-http-method-override", "x-http-method", "x-method-override"];

/// Makes sure that the request is for the host that was dialled, and leaves no way to slip
/// later requests past the proxy.
pub fn normalize(exchange: &mut Exchange<'_>) -> Result<(), Failure> {
    let destination = &exchange.session.destination;
    let request = &mut exchange.head;
    if request.headers.keys_len() > MAX_HEADERS {
        return Err(Failure::HeadTooLarge);
    }
    if request.method == Method::CONNECT {
        return Err(Failure::Rejected("CONNECT is not needed here: unset the proxy variables"));
    }
    let is_ours = |name: &&str| Destination::parse(name, destination.port).is_ok_and(|named| named == *destination);
    let headers = request.headers.get_all(header::HOST).iter().map(|value| value.to_str().unwrap_or_default());
    let names = Vec::from_iter(headers.chain(request.uri.authority().map(|authority| authority.as_str())));
    if !names.iter().all(is_ours) {
        return Err(Failure::Rejected("its Host is not the host that was dialled"));
    }
    if let Ok(name) = HeaderValue::try_from(names.first().map_or(destination.to_string(), ToString::to_string)) {
        request.headers.insert(header::HOST, name);
    }
    request.uri = request.uri.path_and_query().cloned().map(Uri::from).unwrap_or_default();
    for name in ["proxy-authorization", "proxy-connection", "http2-settings"].into_iter().chain(REROUTING) {
        request.headers.remove(name);
    }
    // After an upgrade to h2c, say, requests would pass unread.
    let upgrades: Vec<_> = request.headers.get_all(header::UPGRADE).iter().collect();
    let is_websocket = matches!(upgrades[..], [only] if only.as_bytes().eq_ignore_ascii_case(b"websocket"));
    if !is_websocket {
        request.headers.remove(header::UPGRADE);
        exchange.upgrade = None;
    }
    Ok(())
}

/// The method that a server might take the request to have, besides its own.
pub fn method_override(request: &Parts) -> Result<Option<String>, Failure> {
    let headers =
        request.headers.iter().filter(|(name, _)| OVERRIDES.contains(&name.as_str().replace('_', "-").as_str()));
    let query = url::form_urlencoded::parse(request.uri.query().unwrap_or_default().as_bytes());
    let parameters = query.filter(|(name, _)| ["_method", "$httpMethod"].contains(&&**name)).map(|(_, value)| value);
    let mut all = headers.map(|(_, value)| String::from_utf8_lossy(value.as_bytes())).chain(parameters);
    let first = all.next();
    if all.any(|other| Some(other) != first) || first.as_ref().is_some_and(|method| method.contains(',')) {
        return Err(Failure::Rejected("it overrides its method in more than one way"));
    }
    Ok(first.map(|method| method.trim().into()))
}

/// Whether the body is all that a server could take parameters from, and is JSON to it.
pub fn is_only_json(request: &Parts) -> bool {
    let kind = header_text(&request.headers, header::CONTENT_TYPE).to_ascii_lowercase().replace(' ', "");
    request.uri.query().is_none()
        && request.headers.get_all(header::CONTENT_TYPE).iter().count() == 1
        && ["application/json", "application/vnd.git-lfs+json"].contains(&kind.trim_end_matches(";charset=utf-8"))
}
