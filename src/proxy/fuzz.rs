//! A guest that sends whatever some bytes say, for the property test and the fuzzer.

use crate::{Access, CertAuthority, Proxy};
use sbx_protocol::channel::{Channel, GREETING};
use sbx_protocol::frame::Frame;
use sbx_protocol::{GuestRequest, Reply};
use std::sync::{Arc, LazyLock};
use tokio::io::{AsyncWriteExt, DuplexStream};

/// It has no rules, so it never dials.
static PROXY: LazyLock<Arc<Proxy>> = LazyLock::new(|| {
    Proxy::fixed(Access::default(), CertAuthority::temporary().unwrap(), &sbx_net::HostNetwork::direct(&[])).unwrap()
});

/// The host's end of a stream on which the guest has said `parts`, and then nothing. It reads every response.
async fn having_said(parts: &[&[u8]]) -> DuplexStream {
    let (mut guest, host) = tokio::io::duplex(1 << 20);
    guest.write_all(&parts.concat()).await.unwrap();
    guest.shutdown().await.unwrap();
    tokio::spawn(async move { tokio::io::copy(&mut guest, &mut tokio::io::sink()).await });
    host
}

/// The first byte chooses the layer that gets the rest. Errors are expected: only a panic, or anything allowed, is a fault.
pub fn drive(script: &[u8]) {
    let Some((layer, mut rest)) = script.split_first() else { return };
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        match layer % 5 {
            0 => {
                let (_channel, mut incoming) = Channel::to_guest(having_said(&[GREETING, rest]).await).await.unwrap();
                while let Some(stream) = incoming.recv().await {
                    PROXY.clone().serve_connection(stream).await;
                }
            }
            1 => PROXY.clone().serve_connection(having_said(&[rest]).await).await,
            2 => {
                let mut first_message = Vec::new();
                sbx_protocol::send(&mut first_message, &GuestRequest::Connect { host: "a.test".into(), port: 443 })
                    .await
                    .unwrap();
                PROXY.clone().serve_connection(having_said(&[&first_message, rest]).await).await;
            }
            3 => {
                let _ = sbx_protocol::receive::<Reply>(&mut &*rest, sbx_protocol::MAX_FROM_GUEST).await;
                while Frame::read(&mut rest).await.is_ok() {}
            }
            _ => {
                for name in ["npm:a", "pypi:a", "cargo:a"].map(|name| name.parse().unwrap()) {
                    if let Ok(listing) = sbx_packages::Listing::parse(&name, rest) {
                        let _ = listing.withhold(&name, rest, &vec![Some("no".into()); listing.releases.len()], "");
                    }
                }
            }
        }
    });
    assert!(PROXY.log.summary().allowed.is_empty());
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    /// Parts of each layer's messages: frames that open a stream and begin its data, lengths, JSON, HTTP, TLS and HTML.
    const PIECES: [&[u8]; 14] = [
        b"\0\0\x01\0\0\0\0\x01\0\x01",
        b"\0\0\0\x27",
        b"\0\0\0\x2b",
        b"\xff\xff\xff\xff",
        br#"{"Connect":{"host":"a.test","port":80}}"#,
        b"\0\0\0\x0a\"SshAgent\"",
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        b"\x04",
        b"GET / HTTP/1.1\r\n",
        b"host: b\r\n",
        b"\r\n",
        b"\x16\x03\x01",
        b"<a href=",
        b"\"",
    ];

    proptest! {
        #![proptest_config(sbx_testing::seeded(1000))]
        #[test]
        fn no_message_breaks_the_supervisor(layer: u8, pieces in prop::collection::vec(prop::sample::select(&PIECES[..]), 0..8), noise: Vec<u8>) {
            super::drive(&[&[layer][..], &pieces.concat(), &noise].concat());
        }
    }
}
