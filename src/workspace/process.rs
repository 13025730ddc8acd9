//! Starts the file server as a confined child process, and is that child's entry point.

use crate::changes::Journal;
use crate::control::Remote;
use crate::quota::Quota;
use crate::server::Server;
use crate::share::Share;
use crate::transport;
use anyhow::Result;
use sbx_host::confine::{Access, Launch, Passed, Role};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use tokio::process::Child;

#[derive(Serialize, Deserialize)]
pub struct Job {
    listener: Passed,
    shares: Vec<(Share, Passed)>,
    ledger: Passed,
    vault: Passed,
    control: Passed,
    saved: Option<Passed>,
    most_written: u64,
    disk_reserve: Option<sbx_base::size::Size>,
}

pub struct Started {
    pub process: Child,
    pub for_vm: UnixStream,
    pub remote: Remote,
}

/// Starts a file server. `changes` is the private folder of its [`Journal`], and `saved` what [`Remote::save`] gave.
pub fn start(
    shares: &[Share],
    changes: &Path,
    saved: Option<File>,
    most_written: u64,
    output: &OwnedFd,
) -> Result<Started> {
    let (ledger, vault) = Journal::files(changes)?;
    let (listener, connection) = transport::connect(&vault)?;

    let mut launch = Launch::new(Role::FileServer);
    launch.grant(vault.try_clone()?.into(), Access::Write);
    let (near, far) = UnixStream::pair()?;
    near.set_nonblocking(true)?;
    let mut job = Job {
        listener: launch.pass(listener),
        shares: Vec::new(),
        ledger: launch.pass(ledger),
        vault: launch.pass(vault),
        control: launch.pass(far),
        saved: saved.map(|file| launch.pass(file)),
        most_written,
        disk_reserve: sbx_base::disk_reserve::setting(),
    };
    for share in shares {
        let root = share.open()?;
        launch.grant(root.try_clone()?, if share.read_only { Access::Read } else { Access::Write });
        job.shares.push((share.clone(), launch.pass(root)));
    }
    Ok(Started { process: launch.spawn(job, output)?, for_vm: connection, remote: Remote(near.try_into()?) })
}

/// The confined child's work.
pub fn serve(job: Job) -> Result<()> {
    // The guest has applied its own.
    rustix::process::umask(rustix::fs::Mode::empty());
    sbx_base::disk_reserve::configure(job.disk_reserve);
    let shares = job.shares.into_iter().map(|(share, descriptor)| (share, descriptor.take())).collect();
    let mut server = Server::new(shares, (job.ledger.take(), job.vault.take()))?;
    server.quota = Quota::of(job.most_written);
    if let Some(saved) = job.saved {
        server.load(std::io::read_to_string(saved.take::<File>())?.as_bytes())?;
    }
    transport::serve(server, job.listener.take(), job.control.take())
}
