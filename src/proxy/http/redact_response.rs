//! Takes the secrets that a request was given out of its answer, and keeps headers and body in agreement.

use super::normalize;
use crate::body::{self, Body};
use crate::refusal::Failure;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::body::{Body as _, Frame};
use hyper::header::{self, HeaderValue};
use hyper::{HeaderMap, Method, Response};
use sbx_secrets::{Redactions, Scrubber};

fn clean(headers: &HeaderMap, scrubber: &Scrubber) -> HeaderMap {
    let kept = headers.iter().filter_map(|(name, value)| {
        let is_clean = scrubber.whole(name.as_ref()) == name.as_str().as_bytes();
        Some((name.clone(), HeaderValue::from_bytes(&scrubber.whole(value.as_bytes())).ok().filter(|_| is_clean)?))
    });
    kept.collect()
}

pub fn scrub(response: Response<Body>, swaps: &Redactions, method: &Method) -> Result<Response<Body>, Failure> {
    let (mut head, mut body) = response.into_parts();
    // gRPC's messages, AWS's events and parts of a file all state their own lengths.
    let kind = normalize::text(&head.headers, header::CONTENT_TYPE);
    let is_framed = ["grpc", "proto", "eventstream"].iter().any(|word| kind.contains(word))
        || head.headers.contains_key(header::CONTENT_RANGE);
    let swaps = if is_framed { &swaps.of_same_length() } else { swaps };
    let mut scrubber = swaps.scrubber();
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
    if !encodings.is_empty() || !swaps.keeps_length() {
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
