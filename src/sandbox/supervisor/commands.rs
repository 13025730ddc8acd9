//! Starts a client's command in the guest, and relays its frames.

use super::activity::{Use, UseGuard};
use super::{Supervisor, audit};
use crate::model::jobs::SBX_FAILED;
use crate::rpc::Command;
use anyhow::Result;
use sbx_base::error::with_hint;
use sbx_protocol::channel::Stream;
use sbx_protocol::frame::Frame;
use sbx_protocol::{Exec, Request};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

/// A command that has been sent to the guest.
enum Started {
    /// With the number of its start in the audit log, unless it is a job.
    Attached(Stream, UseGuard, Option<u64>),
    /// All that there is to say about it.
    Frame(Frame),
}

impl Supervisor {
    pub(super) async fn run_command(
        &self,
        command: Command,
        use_guard: UseGuard,
        mut client: UnixStream,
    ) -> Result<()> {
        match self.start_command(command, use_guard).await {
            Ok(Started::Attached(stream, _using, mut record)) => {
                let mut ended = |status| {
                    if let Some(record) = record.take() {
                        audit::record_exit(&self.proxy.audit, Some(record), None, status);
                    }
                };
                relay_frames(client, stream, |status| ended(Some(status))).await;
                ended(None);
            }
            Ok(Started::Frame(frame)) => frame.write(&mut client).await?,
            Err(error) => {
                // If the guest has died, the client learns that, with the cause, once this process has ended.
                self.wait_for_guest().await?;
                Frame::Failed(SBX_FAILED, with_hint(&error)).write(&mut client).await?;
            }
        }
        Ok(())
    }

    async fn start_command(&self, command: Command, use_guard: UseGuard) -> Result<Started> {
        let job = match command {
            Command::Tied(exec) | Command::Own(exec) => {
                let exec = self.with_sandbox_context(exec).await;
                let record = self.audit_command_start(&exec);
                return Ok(Started::Attached(self.guest.open(&Request::Exec(exec)).await?, use_guard, record));
            }
            Command::Job(exec, options) => {
                let exec = self.with_sandbox_context(exec).await;
                let record = self.audit_command_start(&exec);
                match self.tracker.launch(exec, options, record).await? {
                    Ok(job) if !options.is_detached => job,
                    Ok(_) => return Ok(Started::Frame(Frame::Exit(0))),
                    Err(failure) => return Ok(Started::Frame(failure)),
                }
            }
            Command::Running(job) => job,
        };
        let stream = self.guest.open(&Request::Follow { job, seen: 0, is_viewer: true }).await?;
        Ok(Started::Attached(stream, self.activity.begin(Use::Job(job)), None))
    }

    /// Adds the sandbox's environment variables and working folder.
    async fn with_sandbox_context(&self, exec: Exec) -> Exec {
        let settings = self.live.current();
        let folder = std::path::Path::new(settings.spec.working_folder()).join(exec.folder.unwrap_or_default());
        let mut env = settings.guest_config.variables(exec.env);
        if let Some(signing) = self.git.signing(settings.access.ssh_agent.as_deref()).await {
            signing.add_to(&mut env);
        }
        Exec { env, folder: Some(folder.components().as_path().to_string_lossy().into()), ..exec }
    }
}

/// Ends when either has left. A guest that stops listening is still heard to the end.
/// `ended` hears the status before the client does.
async fn relay_frames(mut client: UnixStream, guest: Stream, mut ended: impl FnMut(u8)) {
    let (mut from_client, mut to_client) = client.split();
    let (from_guest, mut to_guest) = tokio::io::split(guest);
    let input = async {
        let mut buffer = Vec::with_capacity(32 << 10);
        while let Ok(1..) = from_client.read_buf(&mut buffer).await {
            // A guest that no longer reads may still have output, so the client's input is dropped.
            if to_guest.write_all(&buffer).await.is_ok() {
                let _ = to_guest.flush().await;
            }
            buffer.clear();
        }
    };
    let mut from_guest = tokio::io::BufReader::with_capacity(64 << 10, from_guest);
    let output = async {
        while let Ok(frame) = Frame::read(&mut from_guest).await {
            if let Some(status) = frame.status() {
                ended(status);
            }
            frame.write(&mut to_client).await?;
        }
        std::io::Result::Ok(())
    };
    tokio::select! {
        () = input => {}
        _ = output => {}
    }
}
