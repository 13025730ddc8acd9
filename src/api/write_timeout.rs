//! Ends a connection whose client has stopped reading, so that it cannot hold a command for ever.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::Sleep;

/// How long a client may go without reading what it asked for, or sending what it announced.
pub const CLIENT_TIMEOUT: Duration = Duration::from_secs(30);

pub struct WriteTimeout<S> {
    stream: S,
    deadline: Option<Pin<Box<Sleep>>>,
}

impl<S> WriteTimeout<S> {
    pub fn new(stream: S) -> Self {
        Self { stream, deadline: None }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for WriteTimeout<S> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, to: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, to)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for WriteTimeout<S> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        if let written @ Poll::Ready(_) = Pin::new(&mut self.stream).poll_write(context, data) {
            self.deadline = None;
            return written;
        }
        ready!(
            self.deadline.get_or_insert_with(|| Box::pin(tokio::time::sleep(CLIENT_TIMEOUT))).as_mut().poll(context)
        );
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    #[tokio::test(start_paused = true)]
    async fn a_slow_reader_is_served_and_one_that_stops_is_not() {
        let (ours, mut client) = tokio::io::duplex(1);
        let mut ours = WriteTimeout::new(ours);
        let slowly = async {
            for _ in 0..4 {
                tokio::time::sleep(CLIENT_TIMEOUT / 2).await;
                client.read_u8().await.unwrap();
            }
        };
        tokio::join!(ours.write_all(b"slow"), slowly).0.unwrap();
        assert_eq!(ours.write_all(b"unread").await.unwrap_err().kind(), io::ErrorKind::TimedOut);
    }
}
