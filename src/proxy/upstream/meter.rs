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

    fn check_room(&self, bytes: usize) -> io::Result<()> {
        if self.sent.load(Relaxed).saturating_add(bytes as u64) > self.max_sent.load(Relaxed) {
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
        self.check_room(bytes)?;
        self.sent.fetch_add(bytes as u64, Relaxed);
        Ok(())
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
        self.meter.check_room(data.len())?;
        let count = ready!(Pin::new(&mut self.stream).poll_write(cx, data))?;
        self.meter.sent.fetch_add(count as u64, Relaxed);
        Poll::Ready(Ok(count))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
