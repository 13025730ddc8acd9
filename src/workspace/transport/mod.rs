//! Carries FUSE messages between the guest and the file server.

mod stream;
#[cfg(target_os = "linux")]
mod vhost_user;

use crate::server::Server;
use anyhow::Result;
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Transport {
    /// The file server maps the guest's RAM, and takes requests off its virtio-fs queues.
    #[cfg(target_os = "linux")]
    VhostUser,
    /// Plain FUSE messages on a socket.
    Stream,
}

impl Transport {
    /// The end for [`Self::serve`], and the VMM's. `private` is a private folder.
    #[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
    pub(crate) fn connect(self, private: &File) -> io::Result<(OwnedFd, UnixStream)> {
        match self {
            #[cfg(target_os = "linux")]
            Self::VhostUser => vhost_user::connect(private).map(|(listener, far)| (listener.into(), far)),
            Self::Stream => sbx_host::socket::pair().map(|(near, far)| (near.into(), far)),
        }
    }

    /// Serves one VM, until it hangs up.
    pub(crate) fn serve(self, server: Arc<Mutex<Server>>, socket: OwnedFd) -> Result<()> {
        match self {
            #[cfg(target_os = "linux")]
            Self::VhostUser => vhost_user::serve(server, socket.into()),
            Self::Stream => stream::serve(&server, &socket.into()),
        }
    }
}
