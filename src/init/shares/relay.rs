//! Copies FUSE messages between the kernel and a port, for a VM with no virtio-fs device.
//!
//! It has threads of its own, since init's others use the shares themselves.

use crate::{boot, lock};
use anyhow::{Context, Result};
use sbx_protocol::RELAY_PORT;
use sbx_protocol::shares::{MAX_FUSE_MESSAGE, REQUEST_HEADER, has_reply};
use std::ffi::{CStr, CString};
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::os::fd::AsRawFd;
use std::sync::{Condvar, Mutex, OnceLock, PoisonError};

#[derive(Default)]
struct Traffic {
    is_paused: bool,
    awaited_replies: usize,
}

struct Relay {
    port: File,
    /// Held while a request is written.
    sending: Mutex<()>,
    traffic: Mutex<Traffic>,
    has_changed: Condvar,
}

static RELAY: OnceLock<Relay> = OnceLock::new();

/// `mount` is given the file system's options.
pub(super) fn start(mount: impl FnOnce(&CStr) -> Result<()>) -> Result<()> {
    let port = boot::open_port(RELAY_PORT)?.into();
    let kernel = File::options().read(true).write(true).open("/dev/fuse").context("cannot open /dev/fuse")?;
    let descriptor = kernel.as_raw_fd();
    mount(&CString::new(format!(
        "fd={descriptor},rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions"
    ))?)?;
    let relay = RELAY.get_or_init(|| Relay {
        port,
        sending: Mutex::new(()),
        traffic: Mutex::default(),
        has_changed: Condvar::new(),
    });
    for (direction, kernel) in
        [(Relay::send_requests as fn(_, _) -> _, kernel.try_clone()?), (Relay::take_replies, kernel)]
    {
        std::thread::spawn(move || {
            direction(relay, kernel).inspect_err(|error| tracing::warn!("the relay has ended: {error}"))
        });
    }
    Ok(())
}

impl Relay {
    fn send_requests(&self, mut kernel: File) -> io::Result<()> {
        let mut request = vec![0; MAX_FUSE_MESSAGE];
        loop {
            let length = match kernel.read(&mut request) {
                // The request was cancelled.
                Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::Interrupted) => continue,
                other => other?,
            };
            let paused = self.has_changed.wait_while(lock(&self.traffic), |traffic| traffic.is_paused);
            let mut traffic = paused.unwrap_or_else(PoisonError::into_inner);
            traffic.awaited_replies += usize::from(has_reply(&request));
            let _sending = lock(&self.sending);
            drop(traffic);
            (&self.port).write_all(&request[..length])?;
        }
    }

    fn take_replies(&self, mut kernel: File) -> io::Result<()> {
        let mut replies = BufReader::with_capacity(4096, &self.port);
        let mut reply = vec![0; MAX_FUSE_MESSAGE];
        loop {
            let mut length = [0; 4];
            replies.read_exact(&mut length)?;
            let message = reply.get_mut(..u32::from_le_bytes(length) as usize).filter(|message| message.len() >= 4);
            let message = message.ok_or(io::ErrorKind::InvalidData)?;
            message[..4].copy_from_slice(&length);
            replies.read_exact(&mut message[4..])?;
            // It fails if nobody waits for this reply any more.
            let _ = kernel.write(message);
            let mut traffic = lock(&self.traffic);
            traffic.awaited_replies = traffic.awaited_replies.saturating_sub(1);
            if traffic.is_paused {
                self.has_changed.notify_all();
            }
        }
    }

    fn pause(&self) -> io::Result<()> {
        {
            let mut traffic = lock(&self.traffic);
            traffic.is_paused = true;
            traffic.awaited_replies += 1;
        }
        // The file server refuses this, once it has read all that came before.
        let mut last = [0; REQUEST_HEADER];
        last[0] = REQUEST_HEADER as u8;
        last[8..16].fill(0xfe);
        let sending = lock(&self.sending);
        (&self.port).write_all(&last)?;
        drop(sending);
        drop(
            self.has_changed
                .wait_while(lock(&self.traffic), |traffic| traffic.is_paused && traffic.awaited_replies > 0),
        );
        Ok(())
    }
}

/// Returns once no message is on its way, and sends none until [`resume`]. A snapshot would lose it.
pub async fn pause() -> Result<()> {
    match RELAY.get() {
        Some(relay) => Ok(tokio::task::spawn_blocking(|| relay.pause()).await??),
        None => Ok(()),
    }
}

pub fn resume() {
    if let Some(relay) = RELAY.get() {
        lock(&relay.traffic).is_paused = false;
        relay.has_changed.notify_all();
    }
}
