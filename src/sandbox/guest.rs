//! Requests to a guest's init.

use crate::protocol::channel::{Channel, Stream};
use crate::protocol::frame::Frame;
use crate::protocol::{self, Exec, Reply, Request};
use anyhow::{Context, Result, bail};

/// Of a script's output, this much of the end is kept.
const KEPT_OUTPUT: usize = 64 << 10;

#[derive(Clone)]
pub struct Guest(pub Channel);

impl Guest {
    pub async fn open(&self, request: &Request) -> Result<Stream> {
        let mut stream = self.0.open().await?;
        protocol::send(&mut stream, request).await?;
        Ok(stream)
    }

    pub async fn ask(&self, request: &Request) -> Result<()> {
        let reply = protocol::receive::<Reply>(&mut self.open(request).await?, protocol::MAX_FROM_GUEST).await;
        reply.context("the guest did not answer")?.map_err(anyhow::Error::msg)
    }

    /// Runs a command with no input, and returns its standard output if it succeeds.
    pub async fn output(&self, command: Exec) -> Result<Vec<u8>> {
        let mut stream = self.open(&Request::Exec(command)).await?;
        // It may have ended already.
        let _ = Frame::InputEnd.write(&mut stream).await;
        let (mut output, mut both) = (Vec::new(), Vec::new());
        loop {
            match Frame::read(&mut stream).await.context("the guest stopped")? {
                Frame::Output(data) => [&mut output, &mut both].into_iter().for_each(|kept| keep(kept, &data)),
                Frame::ErrorOutput(data) => keep(&mut both, &data),
                Frame::Exit(0) => return Ok(output),
                Frame::Exit(status) => bail!("it ended with status {status}:{}", crate::text::tail(&both, 20)),
                Frame::Failed(_, reason) => bail!("{reason}"),
                _ => {}
            }
        }
    }
}

pub fn keep(kept: &mut Vec<u8>, data: &[u8]) {
    kept.extend(data);
    kept.drain(..kept.len().saturating_sub(KEPT_OUTPUT));
}
