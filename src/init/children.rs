//! Starts processes and reaps every one that ends, as init must.

use rustix::process::{Pid, WaitOptions, wait};
use std::collections::HashMap;
use std::io;
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

#[derive(Default)]
pub struct Children {
    awaited: Mutex<HashMap<Pid, oneshot::Sender<u8>>>,
}

pub struct Child {
    pub pid: Pid,
    /// As a shell would report it.
    pub status: oneshot::Receiver<u8>,
}

impl Children {
    pub fn reap() -> io::Result<Arc<Self>> {
        let children = Arc::new(Self::default());
        let reaper = children.clone();
        let mut ended = signal(SignalKind::child())?;
        tokio::spawn(async move {
            while ended.recv().await.is_some() {
                reaper.collect();
            }
        });
        Ok(children)
    }

    fn awaited(&self) -> MutexGuard<'_, HashMap<Pid, oneshot::Sender<u8>>> {
        crate::lock(&self.awaited)
    }

    /// Returns whether any process is left.
    fn collect(&self) -> bool {
        loop {
            match wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) => {
                    let code = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
                    if let Some(parent) = self.awaited().remove(&pid) {
                        // Not every caller waits for the status.
                        let _ = parent.send(code.unwrap_or(255) as u8);
                    }
                }
                Ok(None) => return true,
                Err(_) => return false,
            }
        }
    }

    pub fn spawn(&self, command: &mut Command) -> io::Result<Child> {
        let pid = Pid::from_child(&command.spawn()?);
        let (parent, status) = oneshot::channel();
        self.awaited().insert(pid, parent);
        Ok(Child { pid, status })
    }

    /// Asks every process to end, and kills it after three seconds.
    #[allow(unsafe_code)]
    pub async fn end_all(&self) {
        // Interactive shells ignore SIGTERM, and save their history on SIGHUP.
        for signals in [&[libc::SIGTERM, libc::SIGHUP, libc::SIGCONT][..], &[libc::SIGKILL]] {
            for &signal in signals {
                // SAFETY: kill takes no pointers. In init, -1 means every other process of this guest.
                unsafe { libc::kill(-1, signal) };
            }
            for _ in 0..300 {
                if !self.collect() {
                    return;
                }
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        }
    }
}
