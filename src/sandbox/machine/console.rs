//! The end of what a guest, its VM and its file server have printed.

use anyhow::Result;
use sbx_base::sync::lock;
use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use tokio::io::AsyncReadExt;

const KEPT: usize = 64 << 10;
const LAST_WORDS: std::time::Duration = std::time::Duration::from_millis(100);
const STALL: &str = "detected stalls on CPUs";

#[derive(Clone, Default)]
pub struct Console(Arc<Mutex<VecDeque<u8>>>);

impl Console {
    /// A socket whose output ends up here.
    pub fn open(&self) -> Result<OwnedFd> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let (mut ours, kept) = (tokio::net::UnixStream::from_std(ours)?, self.0.clone());
        tokio::spawn(async move {
            let mut buffer = [0; 4096];
            while let Ok(count @ 1..) = ours.read(&mut buffer).await {
                let mut kept = lock(&kept);
                kept.extend(&buffer[..count]);
                let excess = kept.len().saturating_sub(KEPT);
                kept.drain(..excess);
            }
        });
        Ok(theirs.into())
    }

    /// Safe to show on a terminal.
    pub fn text(&self) -> String {
        let mut kept = lock(&self.0);
        sbx_base::text::printable(&String::from_utf8_lossy(kept.make_contiguous()))
    }

    /// The reason that the guest's kernel gave, if it has panicked. Waits a moment for last words.
    pub async fn panic(&self) -> Option<String> {
        tokio::time::sleep(LAST_WORDS).await;
        let text = self.text();
        let (_, reason) = text.lines().find_map(|line| line.split_once("Kernel panic - not syncing: "))?;
        Some(reason.chars().take(200).collect())
    }

    /// Waits until the kernel says that a processor has stopped answering.
    pub async fn stall(&self) {
        let earlier = self.text().matches(STALL).count();
        while self.text().matches(STALL).count() <= earlier {
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        }
    }

    /// To be appended to an error. Waits a moment for last words.
    pub async fn ending(&self) -> String {
        tokio::time::sleep(LAST_WORDS).await;
        let text = self.text();
        // A kernel's stack trace would push its reason out of sight.
        let end = text.find("Kernel panic").and_then(|start| Some(start + text[start..].find('\n')?));
        match sbx_base::text::tail(&text.as_bytes()[..end.unwrap_or(text.len())], 20) {
            tail if tail.is_empty() => "; its console is empty".into(),
            tail => format!("; its console ends:{tail}"),
        }
    }
}
