//! A command that waits in a saved guest, and goes on as soon as that is restored, to warm it up for the user's.

use crate::children::Children;
use crate::shares;
use crate::spawn::{self, Streams};
use anyhow::{Context, Result};
use sbx_protocol::{Exec, Mount};
use std::sync::{Mutex, MutexGuard};
use tokio::io::AsyncReadExt;

#[derive(Default)]
pub struct Warmup(Mutex<Option<Streams>>);

impl Warmup {
    fn waiting(&self) -> MutexGuard<'_, Option<Streams>> {
        crate::lock(&self.0)
    }

    /// Returns once the command has written its first byte.
    pub async fn prepare(&self, children: &Children, mount: &Mount, request: &Exec) -> Result<()> {
        let (_, mut streams) = spawn::start(children, &Exec { is_quiet: true, ..request.clone() })?;
        streams.output.as_mut().context("it has no output")?.read_u8().await?;
        *self.waiting() = Some(streams);
        shares::warm_up(mount)
    }

    /// Closes the command's input, for which it waits.
    pub fn release(&self) {
        *self.waiting() = None;
    }
}
