//! Takes the secrets that a request was given out of its response, and keeps headers and body in agreement.

use crate::failure::Failure;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::body::{Body as _, Frame};
use hyper::header::{self, HeaderValue};
use hyper::{HeaderMap, Method, Response};
use sbx_net::body::{self, Body, header_text};
use sbx_secrets::{Redactions, Scrubber};

fn clean(headers: &HeaderMap, scrubber: &Scrubber) -> HeaderMap {
    let kept = headers.iter().filter_map(|(name, value)| {
        let is_clean = scrubber.whole(name.as_ref()) == name.as_str().as_bytes();
        Some((name.clone(), HeaderValue::from_bytes(&scrubber.whole(value.as_bytes())).ok().filter(|_| is_clean)?))
    });
    kept.collect()
}

/// The host's proxy may quote the request in an error page of its own, with the login that sbx added.
pub fn redact_proxy_login(
    mut response: Response<Body>,
    login: &HeaderValue,
    method: &Method,
) -> Result<Response<Body>, Failure> {
    if response.status().is_success() && method != Method::TRACE {
        return Ok(response);
    }
    let mut redactions = Redactions::default();
    redactions.hide(login.to_str().unwrap_or_default().trim_start_matches("Basic ").trim_end_matches('='));
    let upgrade = response.extensions_mut().remove::<hyper::upgrade::OnUpgrade>();
    response = redact(response, Some(&redactions), method)?;
    if let Some(upgrade) = upgrade {
        response.extensions_mut().insert(upgrade);
    }
    Ok(response)
}

/// With no `redactions`, the response passes untouched.
pub fn redact(
    response: Response<Body>,
    redactions: Option<&Redactions>,
    method: &Method,
) -> Result<Response<Body>, Failure> {
    let Some(redactions) = redactions else { return Ok(response) };
    let (mut head, mut body) = response.into_parts();
    // gRPC's messages, AWS's events and parts of a file all state their own lengths.
    let content_type = header_text(&head.headers, header::CONTENT_TYPE);
    let is_framed = ["grpc", "proto", "eventstream"].iter().any(|word| content_type.contains(word))
        || head.headers.contains_key(header::CONTENT_RANGE);
    let redactions = if is_framed { &redactions.of_same_length() } else { redactions };
    let mut scrubber = redactions.scrubber();
    head.headers = clean(&head.headers, &scrubber);
    // The reason phrase and the headers' original spelling are in there.
    head.extensions.clear();
    if method == Method::HEAD || body.is_end_stream() {
        return Ok(Response::from_parts(head, body));
    }
    let encodings = body::encodings(&head.headers);
    if !encodings.is_empty() {
        let unknown =
            || Failure::Unreachable("its answer is in an encoding that cannot be checked for the secret".into());
        body = body::decoded(body, &encodings).ok_or_else(unknown)?;
        head.headers.remove(header::CONTENT_ENCODING);
        head.headers.remove(header::TRANSFER_ENCODING);
    }
    if !encodings.is_empty() || !redactions.keeps_length() {
        for name in ["content-length", "content-md5", "content-digest"] {
            head.headers.remove(name);
        }
    }
    let frames = BodyStream::new(body).map(Some).chain(stream::iter([None])).flat_map(move |frame| {
        let (data, last) = match frame.map(|frame| frame.map(Frame::into_data)) {
            Some(Ok(Ok(data))) => (scrubber.pass(data), None),
            Some(Ok(Err(other))) => (
                scrubber.finish(),
                other.trailers_ref().map(|trailers| Ok(Frame::trailers(clean(trailers, &scrubber)))),
            ),
            Some(Err(error)) => (Bytes::new(), Some(Err(error))),
            None => (scrubber.finish(), None),
        };
        stream::iter((!data.is_empty()).then(|| Ok(Frame::data(data))).into_iter().chain(last))
    });
    Ok(Response::from_parts(head, StreamBody::new(frames).boxed_unsync()))
}
