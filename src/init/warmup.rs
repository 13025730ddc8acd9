//! A command that waits in a saved guest, and goes on as soon as that is restored.

use crate::children::Children;
use crate::root;
use crate::spawn::{self, Ends};
use anyhow::{Context, Result};
use sbx_protocol::{Exec, Mount};
use std::sync::Mutex;
use tokio::io::AsyncReadExt;

#[derive(Default)]
pub struct Rehearsal(Mutex<Option<Ends>>);

impl Rehearsal {
    pub async fn prepare(&self, children: &Children, mount: &Mount, request: &Exec) -> Result<()> {
        let (_, mut ends) = spawn::start(children, request)?;
        ends.output.as_mut().context("it has no output")?.read_u8().await?;
        let _ = self.0.lock().map(|mut waiting| *waiting = Some(ends));
        root::try_out(mount)
    }

    pub fn cue(&self) {
        let _ = self.0.lock().map(|mut waiting| waiting.take());
    }
}
