//! The end of what a guest, its VM and its file server have printed.

use anyhow::Result;
use sbx_base::sync::lock;
use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tracing::Level;

const KEPT_BYTES: usize = 64 << 10;
const MAX_LINE: u64 = 4096;
/// For the output of a process that has just died to arrive.
const DRAIN_DELAY: std::time::Duration = std::time::Duration::from_millis(100);
const STALL: &str = "detected stalls on CPUs";

#[derive(Clone, Default)]
pub struct Console(Arc<Mutex<VecDeque<u8>>>);

fn socket_pair() -> Result<(tokio::net::UnixStream, OwnedFd)> {
    let (ours, theirs) = UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    Ok((ours.try_into()?, theirs.into()))
}

/// sbx's own children start each line with its level. QEMU prints only what has gone wrong.
fn log_line(process: &str, line: &str) {
    match line.split_once(' ').and_then(|(level, message)| Some((level.parse().ok()?, message))) {
        Some((Level::TRACE | Level::DEBUG, message)) => tracing::debug!("{process}: {message}"),
        Some((Level::INFO, message)) => tracing::info!("{process}: {message}"),
        Some((Level::WARN, message)) => tracing::warn!("{process}: {message}"),
        Some((_, message)) => tracing::error!("{process}: {message}"),
        None => tracing::warn!("{process}: {line}"),
    }
}

impl Console {
    /// A socket whose output ends up here.
    pub fn open(&self) -> Result<OwnedFd> {
        let (mut ours, theirs) = socket_pair()?;
        let console = self.clone();
        tokio::spawn(async move {
            let mut buffer = [0; 4096];
            while let Ok(count @ 1..) = ours.read(&mut buffer).await {
                console.append(&buffer[..count]);
            }
        });
        Ok(theirs)
    }

    /// Like [`Self::open`], for a child's own messages, which are also logged. A guest's may hold anything.
    pub fn open_logged(&self, process: &'static str) -> Result<OwnedFd> {
        let (ours, theirs) = socket_pair()?;
        let console = self.clone();
        tokio::spawn(async move {
            let mut ours = BufReader::new(ours);
            let mut line = Vec::new();
            while let Ok(1..) = (&mut ours).take(MAX_LINE).read_until(b'\n', &mut line).await {
                console.append(&line);
                log_line(process, String::from_utf8_lossy(&line).trim());
                line.clear();
            }
        });
        Ok(theirs)
    }

    fn append(&self, bytes: &[u8]) {
        let mut kept = lock(&self.0);
        kept.extend(bytes);
        let excess = kept.len().saturating_sub(KEPT_BYTES);
        kept.drain(..excess);
    }

    /// Safe to show on a terminal.
    pub fn text(&self) -> String {
        let mut kept = lock(&self.0);
        sbx_base::text::printable(&String::from_utf8_lossy(kept.make_contiguous()))
    }

    /// The reason that the guest's kernel gave, if it has panicked.
    pub async fn panic(&self) -> Option<String> {
        tokio::time::sleep(DRAIN_DELAY).await;
        let text = self.text();
        let (_, reason) = text.lines().find_map(|line| line.split_once("Kernel panic - not syncing: "))?;
        Some(reason.chars().take(200).collect())
    }

    /// Waits until the kernel says that a vCPU has stalled.
    pub async fn stall(&self) {
        let earlier = self.text().matches(STALL).count();
        while self.text().matches(STALL).count() <= earlier {
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        }
    }

    /// The last lines, to be appended to an error.
    pub async fn ending(&self) -> String {
        tokio::time::sleep(DRAIN_DELAY).await;
        let text = self.text();
        // A kernel's stack trace would push its reason out of sight.
        let end = text.find("Kernel panic").and_then(|start| Some(start + text[start..].find('\n')?));
        match sbx_base::text::tail(&text.as_bytes()[..end.unwrap_or(text.len())], 20) {
            tail if tail.is_empty() => "; its console is empty".into(),
            tail => format!("; its console ends:{tail}"),
        }
    }
}
