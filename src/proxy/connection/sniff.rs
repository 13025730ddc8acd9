//! Tells from a client's first bytes what it speaks, without using them up.

use rustls::server::Acceptor;
use sbx_protocol::channel::Port;
use std::io::{self, Cursor};
use std::time::Duration;
use tokio::io::AsyncReadExt;

const MAX_OPENING: usize = 64 << 10;
/// How long an unfinished line that looks like HTTP is waited for, before it counts as something else.
const REQUEST_LINE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug, PartialEq)]
pub enum Protocol {
    Tls {
        sni: Option<String>,
    },
    Http,
    /// With no TLS, as gRPC uses it.
    Http2,
    Other,
}

/// A stream, with what has been read of it so far.
pub struct Sniffer<S> {
    stream: S,
    seen: Vec<u8>,
}

impl<S: Port> Sniffer<S> {
    pub fn new(stream: S) -> Self {
        Self { stream, seen: Vec::new() }
    }

    async fn more(&mut self) -> io::Result<bool> {
        self.seen.reserve(2048);
        Ok(self.seen.len() < MAX_OPENING && self.stream.read_buf(&mut self.seen).await? > 0)
    }

    pub fn has_spoken(&self) -> bool {
        !self.seen.is_empty()
    }

    /// Waits for the first byte or the end. Nothing is lost if this is cancelled.
    pub async fn speaks(&mut self) -> io::Result<()> {
        if self.seen.is_empty() {
            self.more().await?;
        }
        Ok(())
    }

    /// Returns once the client has closed. If it has sent more than is kept, that cannot be seen.
    pub async fn ends(&mut self) {
        while let Ok(true) = self.more().await {}
        if self.seen.len() >= MAX_OPENING {
            std::future::pending::<()>().await;
        }
    }

    pub async fn protocol(&mut self, port: u16) -> io::Result<Protocol> {
        const TLS_HANDSHAKE: u8 = 22;
        self.speaks().await?;
        match self.seen[..] {
            [] => return Ok(Protocol::Other),
            [TLS_HANDSHAKE] | [TLS_HANDSHAKE, 3, ..] => return self.client_hello().await,
            _ => {}
        }
        loop {
            match is_request_line(&self.seen) {
                Some(_) if self.seen.starts_with(b"PRI * HTTP/2.0") => return Ok(Protocol::Http2),
                Some(true) => return Ok(Protocol::Http),
                None if tokio::time::timeout(REQUEST_LINE_TIMEOUT, self.more()).await.unwrap_or(Ok(false))? => {}
                _ if port == 80 => return Ok(Protocol::Http),
                _ => return Ok(Protocol::Other),
            }
        }
    }

    async fn client_hello(&mut self) -> io::Result<Protocol> {
        let mut acceptor = Acceptor::default();
        let mut fed = 0;
        loop {
            if fed == self.seen.len() && !self.more().await? {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            fed += acceptor.read_tls(&mut &self.seen[fed..])?;
            if let Some(accepted) =
                acceptor.accept().map_err(|(error, _)| io::Error::new(io::ErrorKind::InvalidData, error))?
            {
                return Ok(Protocol::Tls { sni: accepted.client_hello().server_name().map(Into::into) });
            }
        }
    }

    /// The stream from its first byte.
    pub fn rewind(self) -> impl Port {
        let (reader, writer) = tokio::io::split(self.stream);
        tokio::io::join(Cursor::new(self.seen).chain(reader), writer)
    }
}

/// `None` if more bytes could still make it one.
fn is_request_line(bytes: &[u8]) -> Option<bool> {
    let bytes = bytes.trim_ascii_start();
    if let Some(end) = bytes.iter().position(|&byte| byte == b'\n') {
        let line = bytes[..end].trim_ascii_end();
        return Some(line.ends_with(b" HTTP/1.1") || line.ends_with(b" HTTP/1.0"));
    }
    let method = bytes.split(|&byte| byte == b' ').next().unwrap_or_default();
    (!method.iter().all(u8::is_ascii_uppercase) || bytes.contains(&0)).then_some(false)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_request_line_is_http() {
        assert_eq!(is_request_line(b"\r\nGET /a HTTP/1.1\r\nHo"), Some(true));
        assert_eq!(is_request_line(b"GET /a HT"), None);
        for other in [&b"SSH-2.0-x"[..], b"GET key\r\n", b"PRI * HTTP/2.0\r\n", b"\0\0\0\x08", b"Q\0\0"] {
            assert_eq!(is_request_line(other), Some(false));
        }
    }
}
