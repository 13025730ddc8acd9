//! Streaming HTTP bodies, as the proxy and the package gateway pass them on.

use async_compression::tokio::bufread::{BrotliDecoder, GzipDecoder, ZlibDecoder, ZstdDecoder};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, BodyStream, Full, StreamBody};
use hyper::body::Frame;
use hyper::header::{AsHeaderName, CONTENT_ENCODING, CONTENT_TYPE, HeaderValue, TRANSFER_ENCODING};
use hyper::{HeaderMap, Response};
use sbx_base::sync::lock;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use tokio::io::AsyncRead;
use tokio_util::io::{ReaderStream, StreamReader};

pub type Body = UnsyncBoxBody<Bytes, anyhow::Error>;

pub fn whole(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

/// A response of sbx's own.
pub fn typed(body: impl Into<Bytes>, content_type: &'static str) -> Response<Body> {
    let mut response = Response::new(whole(body));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

/// `kept` lives until the body is dropped.
pub fn keeping(body: Body, kept: impl Send + 'static) -> Body {
    body.map_err(move |error| {
        let _owned = &kept;
        error
    })
    .boxed_unsync()
}

/// The first value of a header. It is empty if there is none, or if that is not text.
pub fn header_text(headers: &HeaderMap, name: impl AsHeaderName) -> &str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

/// The encodings that a message says its body has, in the order in which they were applied.
pub fn encodings(headers: &HeaderMap) -> Vec<String> {
    let values = [CONTENT_ENCODING, TRANSFER_ENCODING].into_iter().flat_map(|name| headers.get_all(name));
    let all =
        Vec::from_iter(values.map(|value| String::from_utf8_lossy(value.as_bytes()).to_ascii_lowercase())).join(",");
    all.split(',').map(str::trim).filter(|name| !["", "identity", "chunked"].contains(name)).map(Into::into).collect()
}

/// Decodes as it is read, so that a small body that inflates hugely costs no memory. `None` for an unknown encoding.
pub fn decoded(body: Body, encodings: &[String]) -> Option<Body> {
    if encodings.len() > 3 {
        return None;
    }
    encodings.iter().rev().try_fold(body, |body, encoding| decoded_once(body, encoding))
}

fn decoded_once(body: Body, encoding: &str) -> Option<Body> {
    let trailers = Arc::new(Mutex::new(None));
    let kept = trailers.clone();
    let input =
        StreamReader::new(BodyStream::new(body).map(
            move |frame| match frame.map_err(std::io::Error::other)?.into_data() {
                Ok(data) => std::io::Result::Ok(data),
                Err(frame) => {
                    *lock(&kept) = Some(frame);
                    Ok(Bytes::new())
                }
            },
        ));
    macro_rules! to_the_end {
        ($decoder:ident) => {{
            let mut decoder = $decoder::new(input);
            decoder.multiple_members(true);
            Box::pin(decoder)
        }};
    }
    let output: Pin<Box<dyn AsyncRead + Send>> = match encoding {
        "gzip" | "x-gzip" => to_the_end!(GzipDecoder),
        "deflate" => to_the_end!(ZlibDecoder),
        "br" => to_the_end!(BrotliDecoder),
        "zstd" => to_the_end!(ZstdDecoder),
        _ => return None,
    };
    let data = ReaderStream::with_capacity(output, 32 << 10).map(|data| Ok(Frame::data(data?)));
    let end = stream::once(async move { stream::iter(lock(&trailers).take().map(Ok)) }).flatten();
    Some(StreamBody::new(data.chain(end)).boxed_unsync())
}

/// A whole body, of at most `limit` bytes.
pub async fn collect(mut body: Body, limit: usize) -> anyhow::Result<Bytes> {
    let mut all = Vec::new();
    while let Some(frame) = body.frame().await {
        all.extend(frame?.into_data().unwrap_or_default());
        anyhow::ensure!(all.len() <= limit, "it is larger than {}", sbx_base::size::Size(limit as u64));
    }
    Ok(all.into())
}
