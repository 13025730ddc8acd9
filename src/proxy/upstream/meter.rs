//! Counts the bytes that go to servers and come from them, and holds the first to a limit.

use sbx_protocol::channel::Port;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::task::{Context, Poll, ready};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

pub const USED_UP: &str = "the sandbox has sent all that its --max-upload allows";

pub struct Meter {
    pub sent: AtomicU64,
    pub received: AtomicU64,
    max_sent: AtomicU64,
    has_refused: AtomicBool,
}

pub struct Metered {
    pub stream: Box<dyn Port>,
    pub meter: Arc<Meter>,
}

impl Meter {
    pub(crate) fn new() -> Self {
        Self { sent: 0.into(), received: 0.into(), max_sent: u64::MAX.into(), has_refused: false.into() }
    }

    pub fn limit(&self, max_sent: u64) {
        if self.max_sent.swap(max_sent, Relaxed) < max_sent {
            self.has_refused.store(false, Relaxed);
        }
    }

    /// Checks and counts in one step, so that two threads cannot both have the last of the limit.
    fn reserve(&self, bytes: usize) -> io::Result<()> {
        let add = |sent: u64| sent.checked_add(bytes as u64).filter(|sum| *sum <= self.max_sent.load(Relaxed));
        if self.sent.fetch_update(Relaxed, Relaxed, add).is_err() {
            self.has_refused.store(true, Relaxed);
            return Err(io::Error::new(io::ErrorKind::QuotaExceeded, USED_UP));
        }
        Ok(())
    }

    /// Counts what is about to be sent on a connection that is not [`Metered`].
    pub(crate) fn charge(&self, bytes: usize) -> io::Result<()> {
        if self.is_used_up() {
            return Err(io::Error::new(io::ErrorKind::QuotaExceeded, USED_UP));
        }
        self.reserve(bytes)
    }

    pub fn is_used_up(&self) -> bool {
        self.has_refused.load(Relaxed)
    }
}

impl AsyncRead for Metered {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        self.meter.received.fetch_add((buffer.filled().len() - before) as u64, Relaxed);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Metered {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        self.meter.reserve(data.len())?;
        let outcome = Pin::new(&mut self.stream).poll_write(cx, data);
        let written = if let Poll::Ready(Ok(count)) = outcome { count } else { 0 };
        self.meter.sent.fetch_sub((data.len() - written) as u64, Relaxed);
        outcome
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_that_send_at_once_share_one_limit() {
        let meter = Meter::new();
        meter.limit(100_000);
        let send = || (0..50_000).filter(|_| meter.reserve(1).is_ok()).count();
        let counts = std::thread::scope(|scope| [(); 4].map(|()| scope.spawn(send)).map(|it| it.join().unwrap()));
        assert_eq!((counts.iter().sum::<usize>(), meter.sent.load(Relaxed)), (100_000, 100_000));
    }
}
