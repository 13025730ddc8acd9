//! The host folders that a guest sees, and the file server that shows them.
//!
//! Read-only, containment, masks and the guard are enforced here. A mount flag in the guest enforces nothing.

pub mod archive;
pub mod changes;
pub mod clone;
mod folders;
pub mod guard;
mod key;
mod overlay;
pub mod server;
mod share;
pub mod watch;

pub use key::{Key, normalise};
pub use share::{Share, parse_all};

use crate::confine::{Access, Launch, Passed, Role};
use anyhow::Result;
use changes::Journal;
use serde::{Deserialize, Serialize};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use tokio::process::Child;

#[derive(Serialize, Deserialize)]
pub struct Job {
    listener: Passed,
    shares: Vec<(Share, Passed)>,
    ledger: Passed,
    vault: Passed,
}

/// Starts a file server, and returns it with the connection for its VM. `changes` is the private folder of its [`Journal`].
pub fn start(shares: &[Share], changes: &Path, output: &OwnedFd) -> Result<(Child, UnixStream)> {
    let (ledger, vault) = Journal::files(changes)?;
    // vhost-user wants to accept its connection. The socket has a name only until that is queued.
    let path = format!("{}/files.sock", folders::magic_path(&vault));
    let _ = std::fs::remove_file(&path);
    let (listener, connection) = (UnixListener::bind(&path)?, UnixStream::connect(&path)?);
    std::fs::remove_file(&path)?;

    let mut launch = Launch::new(Role::FileServer);
    launch.grant(vault.try_clone()?.into(), Access::Write);
    let mut job = Job {
        listener: launch.pass(listener),
        shares: Vec::new(),
        ledger: launch.pass(ledger),
        vault: launch.pass(vault),
    };
    for share in shares {
        let root = share.open()?;
        launch.grant(root.try_clone()?, if share.read_only { Access::Read } else { Access::Write });
        job.shares.push((share.clone(), launch.pass(root)));
    }
    Ok((launch.spawn(job, output)?, connection))
}

/// The confined child's work.
pub fn serve(job: Job) -> Result<()> {
    // The guest has applied its own.
    rustix::process::umask(rustix::fs::Mode::empty());
    let shares = job.shares.into_iter().map(|(share, descriptor)| (share, descriptor.take())).collect();
    server::device::serve(server::Server::new(shares, (job.ledger.take(), job.vault.take()))?, job.listener.take())
}
