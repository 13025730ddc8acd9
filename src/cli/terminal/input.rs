//! Standard input, read on a thread that can be cancelled, so that it takes nothing meant for the shell.

use rustix::io::Errno;
use sbx_host::readiness::wait_readable;
use sbx_protocol::frame::MAX_PAYLOAD;
use std::io::{self, PipeWriter};
use std::os::fd::AsFd;
use tokio::sync::mpsc;

pub struct Keyboard {
    chunks: mpsc::Receiver<Vec<u8>>,
    /// Closing it wakes the thread.
    _alive: PipeWriter,
}

impl Keyboard {
    pub fn listen() -> io::Result<Self> {
        let (cancelled, alive) = io::pipe()?;
        let (sender, chunks) = mpsc::channel(1);
        std::thread::spawn(move || {
            sbx_host::scheduling::prefer_low_latency();
            let stdin = rustix::stdio::stdin();
            let mut buffer = vec![0; MAX_PAYLOAD];
            loop {
                let ready = wait_readable([stdin, cancelled.as_fd()]);
                if let Ok([_, true]) = ready {
                    return;
                }
                match ready.and_then(|_| rustix::io::read(stdin, &mut buffer[..])) {
                    Ok(count @ 1..) if sender.blocking_send(buffer[..count].to_vec()).is_ok() => {}
                    Err(Errno::INTR | Errno::AGAIN) => {}
                    _ => return,
                }
            }
        });
        Ok(Self { chunks, _alive: alive })
    }

    pub async fn next(&mut self) -> Option<Vec<u8>> {
        self.chunks.recv().await
    }
}
