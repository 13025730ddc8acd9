//! Starts the channel afresh in a guest that was restored, and whose side of it is still in mid-stream.
//!
//! The host sends a token and waits. The guest drops the old channel and sends the token back. So a
//! guest can be saved at any moment, and the one that it was copied from notices nothing.

use crate::channel::Port;
use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, ready};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, ReadBuf};

/// Random for each sandbox, so that no download can hold it.
pub type Token = [u8; 16];
/// Until a guest has an identity, nothing else crosses its channel.
pub const FIRST_TOKEN: Token = *b"sbx/start-afresh";

fn shift_in(last: &mut Token, bytes: &[u8]) {
    let new = &bytes[bytes.len().saturating_sub(last.len())..];
    last.copy_within(new.len().., 0);
    last[size_of::<Token>() - new.len()..].copy_from_slice(new);
}

/// The host's side. What the guest had left to send on the old channel is thrown away.
pub async fn ask(port: impl Port, token: Token) -> io::Result<impl Port> {
    let mut port = BufReader::new(port);
    let mut last = Token::default();
    port.write_all(&token).await?;
    while last != token {
        shift_in(&mut last, &[port.read_u8().await?]);
    }
    Ok(port)
}

/// The guest's port. It reads as ended from the token on.
pub struct GuestPort<P>(Arc<Mutex<State<P>>>);

struct State<P> {
    port: P,
    token: Token,
    /// The bytes that were read last.
    last: Token,
}

impl<P> Clone for GuestPort<P> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<P: Port> GuestPort<P> {
    pub fn new(port: P) -> Self {
        Self(Arc::new(State { port, token: FIRST_TOKEN, last: Token::default() }.into()))
    }

    fn state(&self) -> MutexGuard<'_, State<P>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn set_token(&self, token: Token) {
        self.state().token = token;
    }

    /// Sends the token back, once the old channel has ended. Returns false if that is because the host has gone.
    pub async fn resync(&mut self) -> io::Result<bool> {
        tokio::io::copy(self, &mut tokio::io::sink()).await?;
        let (last, token) = {
            let mut state = self.state();
            (std::mem::take(&mut state.last), state.token)
        };
        if last == token {
            self.write_all(&token).await?;
        }
        Ok(last == token)
    }
}

impl<P: Port> AsyncRead for GuestPort<P> {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let State { port, token, last } = &mut *self.state();
        let before = buffer.filled().len();
        if last != token {
            ready!(Pin::new(port).poll_read(cx, buffer))?;
            // The host sends nothing after the token, so only the end need be looked at.
            shift_in(last, &buffer.filled()[before..]);
        }
        if last == token {
            buffer.set_filled(before);
        }
        Poll::Ready(Ok(()))
    }
}

impl<P: Port> AsyncWrite for GuestPort<P> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.state().port).poll_write(cx, data)
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.state().port).poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn both_sides_find_the_new_start_behind_what_was_left_over() {
        for pipe_size in [1, 7, 4096] {
            let (mut host, guest) = tokio::io::duplex(pipe_size);
            let responding = tokio::spawn(async move {
                let mut port = GuestPort::new(guest);
                port.read_exact(&mut [0; 5]).await.unwrap();
                let mut writer = port.clone();
                let (written, read) = tokio::join!(
                    writer.write_all(b"sbx/start, and half a frame"),
                    port.read_to_end(Box::leak(Box::default()))
                );
                assert!(written.and(read).is_ok() && port.resync().await.unwrap());
                port.write_all(b"!").await.unwrap();
                port.resync().await.unwrap()
            });
            host.write_all(b"stale").await.unwrap();
            assert_eq!(ask(host, FIRST_TOKEN).await.unwrap().read_u8().await.unwrap(), b'!');
            assert!(!responding.await.unwrap());
        }
    }
}
