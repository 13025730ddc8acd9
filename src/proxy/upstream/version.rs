//! The version of HTTP that a connection speaks.

#[derive(Clone, Copy, PartialEq)]
pub enum HttpVersion {
    Http1,
    Http2,
}

impl HttpVersion {
    /// What a TLS handshake agreed on.
    pub fn of_alpn(protocol: Option<&[u8]>) -> Self {
        if protocol == Some(b"h2") { Self::Http2 } else { Self::Http1 }
    }
}
