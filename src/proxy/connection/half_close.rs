//! Tells an HTTP/1 client that has given up from one that has only finished writing. On the wire, both just end.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep};

/// How long a response may be silent once its client has ended.
pub const GRACE: Duration = Duration::from_secs(3);

/// Each request keeps a clone until its response is over.
#[derive(Clone, Default)]
pub struct InFlight(Arc<()>);

/// Holds back the end of the client's bytes, at which the request is cancelled, while a response is getting through.
pub struct HalfClose<S> {
    stream: S,
    requests: std::sync::Weak<()>,
    silence: Option<Pin<Box<Sleep>>>,
    is_write_blocked: bool,
}

impl<S> HalfClose<S> {
    /// `requests` itself does not count as one.
    pub fn new(stream: S, requests: &InFlight) -> Self {
        Self { stream, requests: Arc::downgrade(&requests.0), silence: None, is_write_blocked: false }
    }

    fn note_write<T>(&mut self, outcome: Poll<T>) -> Poll<T> {
        self.is_write_blocked = outcome.is_pending();
        if let Some(silence) = &mut self.silence {
            silence.as_mut().reset(tokio::time::Instant::now() + GRACE);
        }
        outcome
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for HalfClose<S> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let room = buffer.remaining();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        if room > 0 && buffer.remaining() == room && self.requests.strong_count() > 1 {
            ready!(self.silence.get_or_insert_with(|| Box::pin(sleep(GRACE))).as_mut().poll(cx));
            // The client is slow to read. The write wakes this task.
            if self.is_write_blocked {
                return Poll::Pending;
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for HalfClose<S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let outcome = Pin::new(&mut self.stream).poll_write(cx, bytes);
        self.note_write(outcome)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        pieces: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let outcome = Pin::new(&mut self.stream).poll_write_vectored(cx, pieces);
        self.note_write(outcome)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
