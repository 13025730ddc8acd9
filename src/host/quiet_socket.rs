//! A Unix socket that wakes its runtime only for what someone waits for.
#![allow(unsafe_code)]

use std::io::{self, IoSlice, Write};
use std::os::unix::net::UnixStream;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::runtime::Handle;

/// Tokio's own wakes its runtime whenever the peer has read something, although another thread may do all the writing.
pub struct QuietSocket {
    socket: AsyncFd<Arc<UnixStream>>,
    /// A second descriptor. It is made at once, since there may be none to spare later.
    writer: Arc<UnixStream>,
    /// Watches that for room, only while the socket is full.
    full: Option<AsyncFd<Arc<UnixStream>>>,
    runtime: Handle,
}

fn watch(socket: Arc<UnixStream>, interest: Interest) -> io::Result<AsyncFd<Arc<UnixStream>>> {
    // SAFETY: a `UnixStream` stays open, and keeps its number, until it is dropped.
    Ok(unsafe { AsyncFd::register_with_interest(socket, interest) }?)
}

impl QuietSocket {
    /// On the current runtime.
    pub fn new(socket: UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        let writer = socket.try_clone()?.into();
        Ok(Self { socket: watch(socket.into(), Interest::READABLE)?, writer, full: None, runtime: Handle::current() })
    }
}

impl AsyncRead for QuietSocket {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        loop {
            let mut ready = ready!(self.socket.poll_read_ready(cx))?;
            // SAFETY: `read` only ever initialises bytes.
            let room = unsafe { buffer.unfilled_mut() };
            if let Ok(count) = ready.try_io(|socket| Ok(rustix::io::read(socket, room)?.0.len())) {
                let count = count?;
                // SAFETY: it has initialised so many.
                unsafe { buffer.assume_init(count) };
                buffer.advance(count);
                return Poll::Ready(Ok(()));
            }
        }
    }
}

impl AsyncWrite for QuietSocket {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(data)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        loop {
            if let Some(full) = &self.full {
                ready!(full.poll_write_ready(cx))?.retain_ready();
                self.full = None;
            }
            match (&*self.writer).write_vectored(pieces) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                written => return Poll::Ready(written),
            }
            let full = {
                let _runtime = self.runtime.enter();
                watch(self.writer.clone(), Interest::WRITABLE)?
            };
            self.full = Some(full);
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(self.writer.shutdown(std::net::Shutdown::Write))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    #[tokio::test]
    async fn more_than_the_socket_holds_arrives_whole() {
        let (near, far) = UnixStream::pair().unwrap();
        let [mut near, mut far] = [near, far].map(|socket| QuietSocket::new(socket).unwrap());
        let sent = Vec::from_iter((0..4_000_000).map(|index: u32| (index % 251) as u8));
        let mut received = Vec::new();
        let write = async { near.write_all(&sent).await.and(near.shutdown().await) };
        tokio::try_join!(write, far.read_to_end(&mut received)).unwrap();
        assert!(received == sent);
    }
}
