//! Standard output and error. A terminal gets them through the filter; a pipe or file gets every byte.

use rustix::io::Errno;
use sbx_terminal::filter::{Filter, Purpose};
use std::io::{self, IsTerminal};
use std::os::fd::BorrowedFd;

pub struct Output {
    pub standard: Sink,
    pub errors: Sink,
}

pub struct Sink {
    descriptor: BorrowedFd<'static>,
    filter: Option<Filter>,
}

impl Output {
    pub fn new(clipboard: bool) -> Self {
        Self::filtered(Purpose::Live { clipboard })
    }

    pub fn for_replay() -> Self {
        Self::filtered(Purpose::Replay)
    }

    fn filtered(purpose: Purpose) -> Self {
        let sink = |descriptor: BorrowedFd<'static>| Sink {
            descriptor,
            filter: descriptor.is_terminal().then(|| Filter::new(purpose)),
        };
        Self { standard: sink(rustix::stdio::stdout()), errors: sink(rustix::stdio::stderr()) }
    }
}

impl Sink {
    /// On another thread, so that a reader who is slow does not keep signals waiting.
    pub async fn write(&mut self, data: Vec<u8>) -> io::Result<()> {
        let descriptor = self.descriptor;
        let data = match &mut self.filter {
            Some(filter) => filter.pass(&data),
            None => data,
        };
        tokio::task::spawn_blocking(move || write_all(descriptor, &data)).await?
    }
}

impl Drop for Sink {
    fn drop(&mut self) {
        if let Some(filter) = &self.filter {
            // A terminal that has gone needs no resetting.
            let _ = write_all(self.descriptor, filter.reset().as_bytes());
        }
    }
}

pub fn write_all(descriptor: BorrowedFd<'_>, mut data: &[u8]) -> io::Result<()> {
    while !data.is_empty() {
        match rustix::io::write(descriptor, data) {
            Ok(count) => data = &data[count..],
            // Some parents leave their pipes non-blocking.
            Err(Errno::AGAIN | Errno::INTR) => {
                // If the wait fails, the next write retries or reports the error.
                let _ = sbx_host::readiness::wait_writable(descriptor);
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}
