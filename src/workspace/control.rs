//! The control socket between a supervisor and its file server: the write quota, and snapshots.

use crate::quota::Quota;
use crate::server::Server;
use anyhow::{Result, ensure};
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const COUNT: u8 = 0;
const SAVE: u8 = 1;
const INTERRUPT_WAITS: u8 = 2;
const MAX_STATE: u64 = 1 << 30;

pub struct FileServerControl(pub(crate) tokio::net::UnixStream);

impl FileServerControl {
    /// Sets the limit, and says how things stand.
    pub async fn count(&mut self, most: u64) -> Result<Quota> {
        self.0.write_all(&[&[COUNT][..], &most.to_be_bytes()].concat()).await?;
        Ok(Quota { used: self.0.read_u64().await?, most, has_refused: self.0.read_u8().await? != 0 })
    }

    /// Between freezing the guest's programs and holding it still, since a request in progress cannot be saved.
    pub async fn interrupt_lock_waits(&mut self) -> Result<()> {
        self.0.write_all(&[INTERRUPT_WAITS; 9]).await?;
        self.0.read_u8().await?;
        Ok(())
    }

    /// While the guest is held still.
    pub async fn save(&mut self) -> Result<Vec<u8>> {
        self.0.write_all(&[SAVE; 9]).await?;
        let (length, mut state) = (self.0.read_u64().await?, Vec::new());
        ensure!(length <= MAX_STATE, "the guest has too many files in use");
        ensure!(
            (&mut self.0).take(length).read_to_end(&mut state).await? as u64 == length,
            "the file server has ended"
        );
        Ok(state)
    }
}

/// The file server's side. `with_server` lends it the server between two of the guest's requests.
pub(crate) fn serve(mut socket: UnixStream, with_server: impl Fn(&mut dyn FnMut(&mut Server))) -> Result<()> {
    loop {
        let (mut order, mut answer) = ([0; 9], Ok(Vec::new()));
        socket.read_exact(&mut order)?;
        let [kind, most @ ..] = order;
        with_server(&mut |server| {
            answer = if kind == SAVE {
                let closed = server.close_all_steps().map_err(Into::into);
                closed
                    .and_then(|()| server.save())
                    .map(|state| [&(state.len() as u64).to_be_bytes()[..], &state].concat())
            } else if kind == INTERRUPT_WAITS {
                server.interrupt_waits();
                Ok(vec![0])
            } else {
                let (quota, most) = (&mut server.quota, u64::from_be_bytes(most));
                (quota.has_refused, quota.most) = (quota.has_refused && most <= quota.most, most);
                Ok([&quota.used.to_be_bytes()[..], &[quota.has_refused.into()]].concat())
            }
        });
        socket.write_all(&answer?)?;
    }
}
