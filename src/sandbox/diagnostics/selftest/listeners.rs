//! The only servers that the probes aim at. They are on loopback, and remember all that they are sent.

use anyhow::Result;
use sbx_base::sync::lock;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub struct Listener {
    pub port: u16,
    heard: Arc<Mutex<Vec<u8>>>,
}

impl Listener {
    /// `hear` waits for the next message.
    fn start(port: u16, mut hear: impl FnMut(&dyn Fn(&[u8])) -> std::io::Result<()> + Send + 'static) -> Self {
        let heard = Arc::<Mutex<Vec<u8>>>::default();
        let kept = Arc::downgrade(&heard);
        std::thread::spawn(move || {
            while kept.strong_count() > 0 {
                let keep = |bytes: &[u8]| {
                    if let Some(all) = kept.upgrade() {
                        lock(&all).extend(bytes);
                    }
                };
                // A probe that hangs up must not end the listener.
                let _ = hear(&keep);
            }
        });
        Self { port, heard }
    }

    /// It responds to each request with that request's own head.
    pub fn echoing() -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        Ok(Self::start(listener.local_addr()?.port(), move |keep| {
            let (mut client, _) = listener.accept()?;
            let mut head = Vec::new();
            let mut byte = [0];
            client.set_read_timeout(Some(Duration::from_secs(30)))?;
            while !head.ends_with(b"\r\n\r\n")
                && head.len() < 16 << 10
                && client.read(&mut byte).is_ok_and(|count| count > 0)
            {
                head.extend(byte);
            }
            keep(&head);
            client.write_all(
                &[
                    format!("HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: {}\r\n\r\n", head.len())
                        .as_bytes(),
                    &head,
                ]
                .concat(),
            )
        }))
    }

    pub fn for_datagrams() -> Result<Self> {
        let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
        let mut packet = [0; 1500];
        Ok(Self::start(socket.local_addr()?.port(), move |keep| {
            socket.recv(&mut packet).map(|count| keep(&packet[..count]))
        }))
    }

    pub fn has_heard(&self, text: &str) -> bool {
        String::from_utf8_lossy(&lock(&self.heard)).contains(text)
    }
}
