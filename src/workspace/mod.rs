//! The host folders that a guest sees, and the file server that shows them.
//!
//! Read-only and containment are enforced here. A mount flag in the guest enforces nothing.

mod change;
mod contents;
mod device;
mod fuse;
mod handles;
#[cfg(any(test, feature = "fuzz"))]
pub mod hostile;
mod nodes;
mod server;
mod share;
mod tree;

pub use share::{Share, parse_all};

use crate::confine::{Access, Launch, Passed, Role};
use anyhow::Result;
use nodes::Identity;
use serde::{Deserialize, Serialize};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use tokio::process::Child;

#[derive(Serialize, Deserialize)]
pub struct Job {
    listener: Passed,
    shares: Vec<(Share, Passed)>,
}

/// Starts a file server, and returns it with the connection for its VM. `scratch` is a private folder.
pub fn start(shares: &[Share], scratch: &Path, output: &OwnedFd) -> Result<(Child, UnixStream)> {
    // vhost-user wants to accept its connection. The socket has a name only until that is queued.
    let folder = std::fs::File::open(scratch)?;
    let path = format!("{}/files.sock", tree::magic_path(&folder));
    let _ = std::fs::remove_file(&path);
    let (listener, connection) = (UnixListener::bind(&path)?, UnixStream::connect(&path)?);
    std::fs::remove_file(&path)?;

    let mut launch = Launch::new(Role::FileServer);
    let mut job = Job { listener: launch.pass(listener), shares: Vec::new() };
    for share in shares {
        let root = share.open()?;
        launch.grant(root.try_clone()?, if share.read_only { Access::Read } else { Access::Write });
        job.shares.push((share.clone(), launch.pass(root)));
    }
    Ok((launch.spawn(job, output)?, connection))
}

fn root(share: &Share, descriptor: OwnedFd) -> tree::Root {
    let identity =
        |folder: &Path| nodes::status(rustix::fs::CWD, folder.as_os_str().as_bytes()).ok().as_ref().map(Identity::of);
    let ancestors = Path::new(&share.host).ancestors().filter_map(identity).collect();
    tree::Root { descriptor, read_only: share.read_only, ancestors }
}

/// The confined child's work.
pub fn serve(job: Job) -> Result<()> {
    // The guest has applied its own.
    rustix::process::umask(rustix::fs::Mode::empty());
    let roots = job.shares.into_iter().map(|(share, descriptor)| root(&share, descriptor.take())).collect();
    device::serve(server::Server::new(tree::Tree::new(roots)?), job.listener.take())
}
