//! Many flow-controlled streams over the one port between host and guest.

use crate::cork::Corked;
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio_util::compat::{Compat, FuturesAsyncReadCompatExt, TokioAsyncReadCompatExt};
use tracing::{debug, warn};
use yamux::{ConnectionError, FrameDecodeError};

/// The guest sends first, because bytes sent before it opens the port are lost.
const GREETING: &[u8; 8] = b"sbx/ch1\n";
/// Each side opens at most this many streams; more wait their turn. So a flood of
/// connections cannot keep the host from opening a terminal.
const STREAMS_PER_SIDE: usize = 1024;
/// A peer that ignores the limit above loses the channel here. The slack covers closing streams.
const MAX_STREAMS: usize = 2 * STREAMS_PER_SIDE + 256;
/// Every stream has yamux's default window. Busy ones share this much more.
const SHARED_WINDOW: usize = 32 << 20;

type OpenRequest = oneshot::Sender<yamux::Stream>;

#[derive(Clone)]
pub struct Channel {
    open_requests: mpsc::UnboundedSender<OpenRequest>,
    slots: Arc<Semaphore>,
}

/// The streams that the other side opens. It ends when the channel does.
pub type Incoming = mpsc::UnboundedReceiver<Stream>;

impl Channel {
    /// Waits for the guest to reach the end of stage one.
    pub async fn to_guest(mut port: impl Port) -> io::Result<(Self, Incoming)> {
        let mut greeting = [0; GREETING.len()];
        port.read_exact(&mut greeting).await?;
        if greeting != *GREETING {
            return Err(io::Error::other("the guest does not speak sbx's protocol"));
        }
        Ok(Self::over(Box::new(port), yamux::Mode::Client))
    }

    pub async fn to_host(mut port: impl Port) -> io::Result<(Self, Incoming)> {
        port.write_all(GREETING).await?;
        Ok(Self::over(Box::new(port), yamux::Mode::Server))
    }

    /// All traffic passes through this. It is not generic, so that it is optimised as this crate is, whoever calls it.
    fn over(port: Box<dyn Port>, mode: yamux::Mode) -> (Self, Incoming) {
        let mut config = yamux::Config::default();
        config.set_max_num_streams(MAX_STREAMS).set_split_send_size(64 << 10);
        config.set_max_connection_receive_window(Some(MAX_STREAMS * yamux::DEFAULT_CREDIT as usize + SHARED_WINDOW));
        // yamux flushes after every frame.
        let port = Corked::new(port);
        let mut connection = yamux::Connection::new(port.clone().compat(), config, mode);
        let (open_requests, mut requests) = mpsc::unbounded_channel::<OpenRequest>();
        let (arrived, incoming) = mpsc::unbounded_channel();
        let mut waiting = None;
        let drive = move |cx: &mut Context<'_>| -> Poll<Result<(), ConnectionError>> {
            loop {
                if waiting.is_none()
                    && let Poll::Ready(request) = requests.poll_recv(cx)
                {
                    waiting = request;
                }
                if let Some(request) = waiting.take() {
                    match connection.poll_new_outbound(cx)? {
                        Poll::Ready(stream) => {
                            // If the caller has given up, the stream is dropped, which resets it.
                            let _ = request.send(stream);
                            continue;
                        }
                        Poll::Pending => waiting = Some(request),
                    }
                }
                match connection.poll_next_inbound(cx)? {
                    // The same goes for a stream that nobody is there to accept.
                    Poll::Ready(Some(stream)) => drop(arrived.send(Stream::new(stream, None))),
                    Poll::Ready(None) => return Poll::Ready(Ok(())),
                    Poll::Pending => {
                        ready!(port.poll_uncork(cx))?;
                        return Poll::Pending;
                    }
                }
            }
        };
        tokio::spawn(async move {
            match poll_fn(drive).await {
                Ok(()) | Err(ConnectionError::Closed) => debug!("the channel was closed"),
                // A guest that is stopped or restored ends its channel like this, also in the middle of a frame.
                Err(ConnectionError::Io(error) | ConnectionError::Decode(FrameDecodeError::Io(error))) => {
                    debug!("the channel ended: {error}");
                }
                Err(error) => warn!("the channel ended, because its other side broke the protocol: {error}"),
            }
        });
        (Self { open_requests, slots: Arc::new(Semaphore::new(STREAMS_PER_SIDE)) }, incoming)
    }

    pub async fn open(&self) -> io::Result<Stream> {
        let closed = || io::Error::new(io::ErrorKind::BrokenPipe, "the channel is closed");
        let slot = self.slots.clone().acquire_owned().await.map_err(|_| closed())?;
        let (opened, stream) = oneshot::channel();
        self.open_requests.send(opened).map_err(|_| closed())?;
        Ok(Stream::new(stream.await.map_err(|_| closed())?, Some(slot)))
    }
}

/// Any two-way stream of bytes.
pub trait Port: AsyncRead + AsyncWrite + Unpin + Send + 'static {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Port for T {}

pub struct Stream {
    /// Only `drop` takes it.
    inner: Option<Compat<yamux::Stream>>,
    slot: Option<OwnedSemaphorePermit>,
    shut_down: bool,
}

impl Stream {
    fn new(stream: yamux::Stream, slot: Option<OwnedSemaphorePermit>) -> Self {
        Self { inner: Some(stream.compat()), slot, shut_down: false }
    }

    fn inner(&mut self) -> io::Result<Pin<&mut Compat<yamux::Stream>>> {
        self.inner.as_mut().map(Pin::new).ok_or_else(|| io::ErrorKind::NotConnected.into())
    }
}

impl Drop for Stream {
    /// yamux does not reset a stream that is dropped half closed, and a peer that is still
    /// writing would wait for credit for ever. So what it has left to send is read and thrown away.
    fn drop(&mut self) {
        if let Some(mut inner) = self.inner.take()
            && self.shut_down
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let slot = self.slot.take();
            runtime.spawn(async move {
                // An error ends the stream just as well.
                let _ = tokio::io::copy(&mut inner, &mut tokio::io::sink()).await;
                drop(slot);
            });
        }
    }
}

impl AsyncRead for Stream {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        self.inner()?.poll_read(cx, buffer)
    }
}

impl AsyncWrite for Stream {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        self.inner()?.poll_write(cx, data)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.inner()?.poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.shut_down = true;
        self.inner()?.poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn pair() -> ((Channel, Incoming), (Channel, Incoming)) {
        let (host, guest) = tokio::io::duplex(1 << 16);
        let guest = Channel::to_host(guest).await.unwrap();
        (Channel::to_guest(host).await.unwrap(), guest)
    }

    #[tokio::test]
    async fn a_stream_that_nobody_reads_does_not_hold_up_another() {
        let ((host, mut at_host), (guest, mut at_guest)) = pair().await;
        let mut flood = guest.open().await.unwrap();
        let flooding = tokio::spawn(async move { flood.write_all(&vec![0; 8 << 20]).await });
        let _unread = at_host.recv().await.unwrap();
        host.open().await.unwrap().write_all(b"x").await.unwrap();
        assert_eq!(at_guest.recv().await.unwrap().read_u8().await.unwrap(), b'x');
        assert!(!flooding.is_finished());
    }

    #[tokio::test]
    async fn a_writer_is_not_stranded_by_a_peer_that_responds_and_leaves() {
        let ((_host, mut at_host), (guest, _at_guest)) = pair().await;
        tokio::spawn(async move {
            while let Some(mut stream) = at_host.recv().await {
                stream.write_all(b"no").await.unwrap();
                stream.shutdown().await.unwrap();
            }
        });
        for round in 0..2 * MAX_STREAMS {
            let mut stream = guest.open().await.unwrap();
            stream.write_all(&vec![0; if round == 0 { 4 << 20 } else { 1 }]).await.unwrap();
            let mut response = Vec::new();
            stream.read_to_end(&mut response).await.unwrap();
            assert_eq!(response, b"no");
        }
    }
}
