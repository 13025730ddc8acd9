//! Many flow-controlled streams over the one port between host and guest.
//!
//! One task reads the port. Each stream's own thread writes to it, so a busy stream on one thread costs the others little.

mod connection;
mod outbox;
mod stream;
mod table;
#[cfg(test)]
mod tests;
mod wire;

pub use stream::Stream;

use connection::Connection;
use std::io;
use std::sync::Arc;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;
use wire::Side;

/// The guest sends first, because bytes sent before it opens the port are lost.
pub const GREETING: &[u8; 8] = b"sbx/ch2\n";

/// Any two-way stream of bytes.
pub trait Port: AsyncRead + AsyncWrite + Unpin + Send + 'static {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Port for T {}

#[derive(Clone)]
pub struct Channel(Arc<Connection>);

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
        Ok(Self::over(Box::new(port), Side::Host))
    }

    pub async fn to_host(mut port: impl Port) -> io::Result<(Self, Incoming)> {
        port.write_all(GREETING).await?;
        Ok(Self::over(Box::new(port), Side::Guest))
    }

    /// All traffic passes through this. It is not generic, so that it is optimised as this crate is, whoever calls it.
    fn over(port: Box<dyn Port>, side: Side) -> (Self, Incoming) {
        let (connection, incoming) = Connection::start(port, side);
        (Self(connection), incoming)
    }

    /// Waits while this side has as many streams as it may.
    pub async fn open(&self) -> io::Result<Stream> {
        self.0.open().await
    }
}
