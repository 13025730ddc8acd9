//! Requests to a guest's init.

use anyhow::{Context as _, Result, bail};
use sbx_protocol::channel::{Channel, Stream};
use sbx_protocol::frame::{Frame, INPUT_WINDOW, MAX_PAYLOAD};
use sbx_protocol::{Exec, Reply, Request};
use std::io::Read;
use tokio::io::AsyncWrite;

/// Of a script's output, this much of the end is kept.
const KEPT_OUTPUT: usize = 64 << 10;

#[derive(Clone)]
pub struct Guest(pub Channel);

impl Guest {
    pub async fn open(&self, request: &Request) -> Result<Stream> {
        let mut stream = self.0.open().await?;
        sbx_protocol::send(&mut stream, request).await?;
        Ok(stream)
    }

    pub async fn ask(&self, request: &Request) -> Result<()> {
        let reply = sbx_protocol::receive::<Reply>(&mut self.open(request).await?, sbx_protocol::MAX_FROM_GUEST).await;
        reply.context("the guest did not respond")?.map_err(anyhow::Error::msg)
    }

    /// Runs a command with no input, and returns its standard output if it succeeds.
    pub async fn output(&self, command: Exec) -> Result<Vec<u8>> {
        self.feed(command, std::io::empty()).await
    }

    /// Like [`Self::output`], with `input`.
    pub async fn feed(&self, command: Exec, input: impl Read) -> Result<Vec<u8>> {
        let mut stream = self.open(&Request::Exec(Exec { is_quiet: true, ..command })).await?;
        let mut feeder = Feeder::new(input);
        let mut output = Vec::new();
        let mut both = Vec::new();
        loop {
            feeder.top_up(&mut stream).await?;
            match Frame::read(&mut stream).await.context("the guest stopped")? {
                Frame::Output(data) => {
                    keep_tail(&mut output, &data);
                    keep_tail(&mut both, &data);
                }
                Frame::ErrorOutput(data) => keep_tail(&mut both, &data),
                Frame::Taken(count) => feeder.taken(count as usize),
                Frame::Exit(0) => return Ok(output),
                Frame::Exit(status) => bail!("it ended with status {status}:{}", sbx_base::text::tail(&both, 20)),
                Frame::Failed(_, reason) => bail!("{reason}"),
                _ => {}
            }
        }
    }
}

/// Sends a command its input, as fast as it takes that.
pub struct Feeder<R> {
    /// Absent after its end.
    input: Option<R>,
    credit: usize,
}

impl<R: Read> Feeder<R> {
    pub fn new(input: R) -> Self {
        Self { input: Some(input), credit: INPUT_WINDOW }
    }

    pub async fn top_up(&mut self, command: &mut (impl AsyncWrite + Unpin)) -> Result<()> {
        while let Some(input) = self.input.as_mut().filter(|_| self.credit >= MAX_PAYLOAD) {
            let mut data = Vec::new();
            self.credit -= input.take(MAX_PAYLOAD as u64).read_to_end(&mut data)?;
            let frame = if data.is_empty() {
                self.input = None;
                Frame::InputEnd
            } else {
                Frame::Input(data)
            };
            // If the command has ended already, its status says why.
            let _ = frame.write(command).await;
        }
        Ok(())
    }

    pub fn taken(&mut self, count: usize) {
        self.credit = INPUT_WINDOW.min(self.credit + count);
    }
}

/// Appends `data`, and drops all but the end.
pub fn keep_tail(kept: &mut Vec<u8>, data: &[u8]) {
    kept.extend(data);
    kept.drain(..kept.len().saturating_sub(KEPT_OUTPUT));
}
