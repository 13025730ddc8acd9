//! Runs a command in a sandbox for what it reads and writes, with no terminal.

use super::connection::{exec, interrupted};
use crate::machine::guest_client::{Feeder, keep_tail};
use crate::model::sandbox::Sandbox;
use crate::rpc::Command;
use anyhow::{Result, bail, ensure};
use sbx_base::runtime::block_on;
use sbx_protocol::Exec;
use sbx_protocol::frame::Frame;
use std::fs::File;
use std::io::{Read, Seek, Write};
use std::time::Duration;

/// The `limit` for an archive or a git pack. Nothing that a guest really has is larger than its disk.
pub const MAX_DATA: u64 = 32 << 30;
/// The `limit` for output that is read into memory, or not at all.
pub const MAX_TEXT: u64 = 64 << 20;

/// Returns the standard output, of at most `limit` bytes, in a file with no name. It fails if the command does.
pub fn capture(sandbox: &Sandbox, command: &[&str], input: impl Read, limit: u64) -> Result<File> {
    let command = command.iter().map(ToString::to_string).collect();
    capture_exec(sandbox, Exec { command, folder: Some("/".into()), ..Exec::default() }, input, limit)
}

pub fn capture_exec(sandbox: &Sandbox, exec: Exec, input: impl Read, limit: u64) -> Result<File> {
    capture_command(sandbox, Command::Tied(exec), input, limit)
}

pub(crate) fn capture_command(sandbox: &Sandbox, command: Command, input: impl Read, limit: u64) -> Result<File> {
    block_on(read_output(sandbox, command, input, limit))
}

/// Returns whether it has ended within `limit`. If not, it is hung up on.
pub(crate) fn run_within(sandbox: &Sandbox, exec: Exec, limit: Duration) -> Result<bool> {
    block_on(async {
        let output = read_output(sandbox, Command::Tied(exec), std::io::empty(), MAX_TEXT);
        Ok(tokio::time::timeout(limit, output).await.ok().transpose()?.is_some())
    })
}

async fn read_output(sandbox: &Sandbox, mut command: Command, input: impl Read, limit: u64) -> Result<File> {
    if let Command::Tied(exec) | Command::Own(exec) = &mut command {
        exec.is_quiet = true;
    }
    let mut output = tempfile::tempfile_in(&sandbox.folder)?;
    let mut errors = Vec::new();
    let mut total = 0;
    let mut connection = exec(sandbox, command).await?;
    let mut feeder = Feeder::new(input);
    loop {
        feeder.top_up(&mut connection).await?;
        match Frame::read(&mut connection).await.map_err(|_| interrupted(sandbox))? {
            Frame::Output(data) => {
                total += data.len() as u64;
                ensure!(total <= limit, "{} sent more than {}", sandbox.name, sbx_base::size::Size(limit));
                output.write_all(&data)?;
            }
            Frame::ErrorOutput(data) => keep_tail(&mut errors, &data),
            Frame::Taken(count) => feeder.taken(count as usize),
            Frame::Exit(0) => {
                output.rewind()?;
                return Ok(output);
            }
            Frame::Exit(status) if errors.trim_ascii().is_empty() => {
                bail!("in {}, with status {status}", sandbox.name)
            }
            Frame::Exit(_) => bail!("in {}:{}", sandbox.name, sbx_base::text::tail(&errors, 10)),
            Frame::Failed(_, reason) => bail!("{reason}"),
            _ => {}
        }
    }
}

/// It must precede any record on the host that something is on the guest's disk.
pub(crate) fn flush_disk(sandbox: &Sandbox) -> Result<()> {
    capture(sandbox, &["sync"], std::io::empty(), MAX_TEXT).map(drop)
}
