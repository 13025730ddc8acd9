//! The control socket between a supervisor and its file server: the write quota, and snapshots.

use crate::quota::Quota;
use crate::server::Server;
use anyhow::{Result, bail, ensure};
use sbx_base::sync::lock;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const COUNT: u8 = 0;
const SAVE: u8 = 1;
const MAX_STATE: u64 = 1 << 30;

/// The supervisor's side.
pub struct FileServerControl(pub(crate) tokio::net::UnixStream);

impl FileServerControl {
    /// Sets the limit, and returns how much is used.
    pub async fn count(&mut self, most: u64) -> Result<Quota> {
        self.0.write_all(&[&[COUNT][..], &most.to_be_bytes()].concat()).await?;
        Ok(Quota { used: self.0.read_u64().await?, most, has_refused: self.0.read_u8().await? != 0 })
    }

    /// The file server's part of a memory snapshot. Only while the VM is paused.
    pub async fn save(&mut self) -> Result<Vec<u8>> {
        self.0.write_all(&[SAVE; 9]).await?;
        let length = self.0.read_u64().await?;
        let mut state = Vec::new();
        ensure!(length <= MAX_STATE, "the guest has too many files in use");
        ensure!(
            (&mut self.0).take(length).read_to_end(&mut state).await? as u64 == length,
            "the file server has ended"
        );
        Ok(state)
    }
}

/// The file server's side.
pub(crate) fn serve(mut socket: UnixStream, server: &Mutex<Server>) {
    let mut request = [0; 9];
    while socket.read_exact(&mut request).is_ok() {
        let response = respond(&mut lock(server), request);
        if let Err(error) = response.and_then(|response| Ok(socket.write_all(&response)?)) {
            return tracing::warn!("the file server's control socket has failed: {error:#}");
        }
    }
    tracing::debug!("the supervisor has closed the control socket");
}

/// A request is a command's number, and eight bytes that only [`COUNT`] uses.
fn respond(server: &mut Server, [command, argument @ ..]: [u8; 9]) -> Result<Vec<u8>> {
    match command {
        COUNT => {
            let quota = &mut server.quota;
            quota.set_limit(u64::from_be_bytes(argument));
            Ok([&quota.used.to_be_bytes()[..], &[quota.has_refused.into()]].concat())
        }
        SAVE => {
            server.close_all_steps()?;
            let state = server.save()?;
            Ok([&(state.len() as u64).to_be_bytes()[..], &state].concat())
        }
        _ => bail!("unknown command {command}"),
    }
}
