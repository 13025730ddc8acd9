//! Bodies: they stream, unless a decision or a signature needs to read them.

use crate::refusal::Failure;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::HeaderMap;
use hyper::body::Frame;
pub use sbx_net::body::*;
use std::sync::Arc;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// The most of a request's body that is read before it is sent. It is what the model APIs take.
pub const MAX_READ: usize = 32 << 20;
/// Of all requests together. Past it one is refused: were it to wait, its unread bytes could stall the others of its connection.
pub const MAX_HELD: usize = 256 << 20;
const TOO_MANY: &str = "its body must be read first, and the sandbox has 256 MiB of those in flight";
const TOO_LARGE: &str = "its body must be read first, and is larger than 32 MiB";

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

/// A request's body, decoded whole. `None` if that fails, or comes to more than [`MAX_READ`].
pub async fn plain(sent: Vec<u8>, encodings: &[String]) -> Option<Bytes> {
    collect(decoded(whole(sent), encodings)?, MAX_READ).await.ok()
}
