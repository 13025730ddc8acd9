//! A port whose writes leave together, because each one that leaves costs an exit from the guest or wakes a process.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll};
use tokio::io::{AsyncRead, AsyncWrite, BufStream, ReadBuf};

const BUFFER: usize = 128 << 10;

/// Flushing it does nothing. What it holds leaves when it is full, shut down or uncorked.
pub struct Corked<P>(Arc<Mutex<BufStream<P>>>);

impl<P> Clone for Corked<P> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<P: AsyncRead + AsyncWrite + Unpin> Corked<P> {
    pub fn new(port: P) -> Self {
        Self(Arc::new(BufStream::with_capacity(BUFFER, BUFFER, port).into()))
    }

    fn port(&self) -> MutexGuard<'_, BufStream<P>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn poll_uncork(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.port()).poll_flush(cx)
    }
}

impl<P: AsyncRead + AsyncWrite + Unpin> AsyncRead for Corked<P> {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.port()).poll_read(cx, buffer)
    }
}

impl<P: AsyncRead + AsyncWrite + Unpin> AsyncWrite for Corked<P> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut *self.port()).poll_write(cx, data)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.port()).poll_shutdown(cx)
    }
}
