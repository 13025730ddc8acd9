//! Starts a client's command in the guest, and relays its frames.

use super::activity::{Use, UseGuard};
use super::{Supervisor, audit};
use crate::model::jobs::SBX_FAILED;
use crate::rpc::Command;
use anyhow::Result;
use sbx_base::error::with_hint;
use sbx_protocol::channel::Stream;
use sbx_protocol::frame::Frame;
use sbx_protocol::{Exec, Request, WindowSize};
use tokio::net::UnixStream;

/// A command that has been sent to the guest.
enum Started {
    /// With the number of its start in the audit log.
    Tied(Stream, UseGuard, Option<u64>),
    /// The client is to have this job. It has missed nothing if it has just started it.
    Job { number: u32, is_new: bool, use_guard: UseGuard },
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
            Ok(Started::Tied(stream, _using, mut record)) => {
                let mut ended = |status| {
                    if let Some(record) = record.take() {
                        audit::record_exit(&self.proxy.audit, Some(record), None, status);
                    }
                };
                relay_frames(&mut client, stream, |_| async {}, |status| ended(Some(status))).await;
                ended(None);
            }
            Ok(Started::Job { number, is_new, use_guard }) => {
                let has_ended = self.attach(number, is_new, &mut client).await;
                drop(use_guard);
                if !matches!(has_ended, Ok(true)) {
                    self.tracker.off_thread(move |tracker| tracker.leave(number)).await?;
                }
                has_ended?;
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
        Ok(match command {
            Command::Tied(exec) | Command::Own(exec) => {
                let exec = self.with_sandbox_context(exec).await;
                let record = self.audit_command_start(&exec);
                Started::Tied(self.guest.open(&Request::Exec(exec)).await?, use_guard, record)
            }
            Command::Job(exec, options) => {
                let exec = self.with_sandbox_context(exec).await;
                let record = self.audit_command_start(&exec);
                match self.tracker.launch(exec, options, record).await? {
                    Ok(_) if options.is_detached => Started::Frame(Frame::Exit(0)),
                    Ok(number) => {
                        Started::Job { number, is_new: true, use_guard: self.activity.begin(Use::Job(number)) }
                    }
                    Err(failure) => Started::Frame(failure),
                }
            }
            Command::Running(number) => Started::Job { number, is_new: false, use_guard },
        })
    }

    /// Relays a job's frames until the client leaves or the job ends, and returns whether that has.
    async fn attach(&self, job: u32, is_new: bool, client: &mut UnixStream) -> Result<bool> {
        let mut seen = 0;
        let mut first = None;
        if is_new {
            Frame::Job(job).write(client).await?;
        } else if self.tracker.job(job).is_some_and(|job| job.has_terminal)
            && let Frame::Resize(size) = *first.insert(Frame::read(client).await?)
            && let Some(joined) = self.tracker.off_thread(move |tracker| tracker.join(job, size)).await?
        {
            for frame in &joined.frames {
                frame.write(client).await?;
            }
            if joined.frames.last().and_then(Frame::status).is_some() {
                return Ok(true);
            }
            seen = joined.seen;
        }
        let mut stream = self.guest.open(&Request::Follow { job, seen, is_viewer: true }).await?;
        if let Some(frame) = first {
            // A job that has ended takes no input, and its status is still to be read.
            let _ = frame.write(&mut stream).await;
        }
        let resized = |size| async move {
            if let Err(error) = self.tracker.off_thread(move |tracker| tracker.resize(job, size)).await {
                tracing::warn!("cannot resize the screen of job {job}: {error}");
            }
        };
        let mut has_ended = false;
        relay_frames(client, stream, resized, |_| has_ended = true).await;
        Ok(has_ended)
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
async fn relay_frames<F: Future<Output = ()>>(
    client: &mut UnixStream,
    guest: Stream,
    resized: impl Fn(WindowSize) -> F,
    mut ended: impl FnMut(u8),
) {
    let (from_client, mut to_client) = client.split();
    let (from_guest, mut to_guest) = tokio::io::split(guest);
    let input = async {
        let mut from_client = tokio::io::BufReader::new(from_client);
        while let Ok(frame) = Frame::read(&mut from_client).await {
            if let Frame::Resize(size) = frame {
                resized(size).await;
            }
            // A guest that no longer reads may still have output, so the client's input is dropped.
            let _ = frame.write(&mut to_guest).await;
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
