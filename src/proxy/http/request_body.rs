//! A request's body. It streams, unless a decision or a signature needs to read it.

use crate::failure::Failure;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::HeaderMap;
use hyper::body::Frame;
use sbx_net::body::{self, Body, whole};
use std::sync::Arc;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// The most of a request's body that is read before it is sent. It is what the model APIs take.
pub const MAX_READ: usize = 32 << 20;
const TOO_MANY: &str = "its body must be read first, and the sandbox has 256 MiB of those in flight";
const TOO_LARGE: &str = "its body must be read first, and is larger than 32 MiB";

/// Its start may have been read.
pub struct RequestBody {
    start: Vec<u8>,
    rest: Option<Body>,
    trailers: Option<HeaderMap>,
    /// The right to hold that much memory.
    held: Option<OwnedSemaphorePermit>,
}

impl AsRef<[u8]> for RequestBody {
    fn as_ref(&self) -> &[u8] {
        &self.start
    }
}

impl RequestBody {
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
                    return Err(Failure::Rejected(TOO_LARGE));
                }
                Some(Ok(data)) => {
                    let more = budget.clone().try_acquire_many_owned(data.len() as u32);
                    let more = more.map_err(|_| Failure::Rejected(TOO_MANY))?;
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
        self.start = bytes;
        self.rest = None;
        self.trailers = None;
    }

    /// Lets the client finish, so that it listens to the response.
    pub async fn drain(&mut self) {
        self.start = Vec::new();
        self.held = None;
        while let Some(rest) = &mut self.rest
            && let Some(Ok(_)) = rest.frame().await
        {}
    }

    /// All of it, from the first byte. The part that was read counts as held until it has been sent.
    pub fn take(&mut self) -> Body {
        let mut all = std::mem::replace(self, Self::new(Body::default()));
        let rest = all.rest.take();
        let trailers = all.trailers.take();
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

/// A request's body, decoded whole. `None` if that fails, or comes to more than [`MAX_READ`].
pub async fn decode(sent: Vec<u8>, encodings: &[String]) -> Option<Bytes> {
    body::collect(body::decoded(whole(sent), encodings)?, MAX_READ).await.ok()
}
