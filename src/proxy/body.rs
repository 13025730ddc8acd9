//! Bodies: they stream, unless a decision or a signature needs to read them.

use crate::refusal::Failure;
use async_compression::tokio::bufread::{BrotliDecoder, GzipDecoder, ZlibDecoder, ZstdDecoder};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, BodyStream, Full, StreamBody};
use hyper::body::Frame;
use hyper::header::{CONTENT_ENCODING, CONTENT_TYPE, HeaderValue, TRANSFER_ENCODING};
use hyper::{HeaderMap, Response};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use tokio::io::AsyncRead;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::io::{ReaderStream, StreamReader};

/// The most of a request's body that is read before it is sent. It is what the model APIs take.
pub const MAX_READ: usize = 32 << 20;
/// Of all requests together. Past it one is refused: were it to wait, its unread bytes could stall the others of its connection.
pub const MAX_HELD: usize = 256 << 20;
const TOO_MANY: &str = "its body must be read first, and the sandbox has 256 MiB of those in flight";
const TOO_LARGE: &str = "its body must be read first, and is larger than 32 MiB";

pub type Body = UnsyncBoxBody<Bytes, anyhow::Error>;

pub fn whole(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

/// An answer of the proxy's own, whose `Content-Type` is `kind`.
pub fn typed(body: impl Into<Bytes>, kind: &'static str) -> Response<Body> {
    let mut response = Response::new(whole(body));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}

/// `kept` lives until the body is dropped.
pub fn keeping(body: Body, kept: impl Send + 'static) -> Body {
    body.map_err(move |error| {
        let _ = &kept;
        error
    })
    .boxed_unsync()
}

/// A request's body, of which the start may have been read.
pub struct Reading {
    start: Vec<u8>,
    rest: Option<Body>,
    trailers: Option<HeaderMap>,
    /// The right to hold that much memory.
    held: Option<OwnedSemaphorePermit>,
}

impl AsRef<[u8]> for Reading {
    fn as_ref(&self) -> &[u8] {
        &self.start
    }
}

impl Reading {
    pub fn new(body: Body) -> Self {
        Self { start: Vec::new(), rest: Some(body), trailers: None, held: None }
    }

    /// Reads until the end, or until `is_enough` says so of all that has come.
    pub async fn read(
        &mut self,
        budget: &Arc<Semaphore>,
        mut is_enough: impl FnMut(&[u8]) -> bool,
    ) -> Result<(), Failure> {
        while let Some(rest) = self.rest.as_mut().filter(|_| !is_enough(&self.start)) {
            match rest.frame().await.transpose().map_err(Failure::Broken)?.map(Frame::into_data) {
                Some(Ok(data)) if self.start.len() + data.len() > MAX_READ => {
                    return Err(Failure::Irregular(TOO_LARGE));
                }
                Some(Ok(data)) => {
                    let more = budget.clone().try_acquire_many_owned(data.len() as u32);
                    let more = more.map_err(|_| Failure::Irregular(TOO_MANY))?;
                    match &mut self.held {
                        Some(held) => held.merge(more),
                        None => self.held = Some(more),
                    }
                    self.start.extend(data);
                }
                Some(Err(frame)) => self.trailers = frame.into_trailers().ok(),
                None => self.rest = None,
            }
        }
        Ok(())
    }

    pub fn replace(&mut self, bytes: Vec<u8>) {
        (self.start, self.rest, self.trailers) = (bytes, None, None);
    }

    /// Lets the client finish, so that it listens to the answer.
    pub async fn drain(&mut self) {
        (self.start, self.held) = (Vec::new(), None);
        while let Some(rest) = &mut self.rest
            && let Some(Ok(_)) = rest.frame().await
        {}
    }

    /// All of it, from the first byte. The part that was read counts as held until it has been sent.
    pub fn take(&mut self) -> Body {
        let mut all = std::mem::replace(self, Self::new(Body::default()));
        let (rest, trailers) = (all.rest.take(), all.trailers.take());
        match (Bytes::from_owner(all), rest, trailers) {
            (start, Some(rest), None) if start.is_empty() => rest,
            (start, None, None) => whole(start),
            (start, rest, trailers) => {
                let frames = stream::iter(
                    [Ok(Frame::data(start))].into_iter().chain(trailers.map(|all| Ok(Frame::trailers(all)))),
                );
                StreamBody::new(frames.chain(BodyStream::new(rest.unwrap_or_default()))).boxed_unsync()
            }
        }
    }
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
    encodings
        .iter()
        .rev()
        .try_fold(body, |body, encoding| decoded_once(body, encoding).filter(|_| encodings.len() <= 3))
}

/// A request's body, decoded whole. `None` if that fails, or comes to more than [`MAX_READ`].
pub async fn plain(sent: Vec<u8>, encodings: &[String]) -> Option<Bytes> {
    collect(decoded(whole(sent), encodings)?, MAX_READ).await.ok()
}

fn decoded_once(body: Body, encoding: &str) -> Option<Body> {
    let trailers = Arc::new(Mutex::new(None));
    let kept = trailers.clone();
    let input =
        StreamReader::new(BodyStream::new(body).map(
            move |frame| match frame.map_err(std::io::Error::other)?.into_data() {
                Ok(data) => std::io::Result::Ok(data),
                Err(frame) => {
                    *crate::lock(&kept) = Some(frame);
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
    let end = stream::once(async move { stream::iter(crate::lock(&trailers).take().map(Ok)) }).flatten();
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
