//! Has the requests that no rule allows wait for the user's answer.

use super::connection::call;
use crate::model::sandbox::Sandbox;
use crate::rpc::{AskerEvent, Call};
use anyhow::Result;
use sbx_base::runtime::block_on;
use std::io::{ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

/// Requests wait while this lives. It does not count as a use of the sandbox.
pub struct Asker {
    announcements: tokio::net::UnixStream,
    /// The same socket, for writes that need no runtime.
    events: UnixStream,
}

impl Asker {
    /// With a `wait` of zero nothing waits, and it only hears of refusals.
    pub async fn open(sandbox: &Sandbox, wait: Duration) -> Result<Self> {
        let (status, socket) = call(sandbox, Call::Ask(wait)).await?;
        status?;
        let events = socket.into_std()?;
        Ok(Self { announcements: tokio::net::UnixStream::from_std(events.try_clone()?)?, events })
    }

    /// The user is there, so requests may wait again. It never blocks.
    pub fn key_pressed(&self) {
        self.send(AskerEvent::KeyPressed);
    }

    /// While this is set, no wait runs out for up to five minutes, and no entry of the queue changes or is dropped.
    pub fn hold(&self, is_holding: bool) {
        self.send(if is_holding { AskerEvent::Hold } else { AskerEvent::Release });
    }

    fn send(&self, event: AskerEvent) {
        // It fails only if the supervisor has gone or hangs, and then nothing is decided anyway.
        let _ = (&self.events).write(&[event as u8]);
    }

    /// Resolves once [`super::approvals`] lists something new, or with `None` once the supervisor has gone. Cancel-safe.
    pub async fn next(&self) -> Option<()> {
        loop {
            self.announcements.readable().await.ok()?;
            match self.announcements.try_read(&mut [0; 1024]) {
                Ok(1..) => return Some(()),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Ok(0) | Err(_) => return None,
            }
        }
    }
}

/// Has requests wait with no client attached, until the next run begins or the sandbox stops.
pub fn ask_during_detached_run(sandbox: &Sandbox, wait: Duration) -> Result<()> {
    block_on(call(sandbox, Call::AskDetached(wait)))?.0.map(drop)
}
