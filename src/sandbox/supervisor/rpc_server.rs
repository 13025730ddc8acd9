//! Answers the commands that connect to a supervisor.

use super::activity::{Use, Using};
use super::saving::IfInUse;
use super::{Supervisor, audit};
use crate::client::connection::Command;
use crate::model::sandbox::Sandbox;
use crate::rpc;
use crate::rpc::{Answer, Call, Envelope, Status};
use anyhow::Result;
use sbx_base::error::{Report, causes, hinted, with_hint};
use sbx_protocol::channel::Stream;
use sbx_protocol::frame::Frame;
use sbx_protocol::{Exec, Request};
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::timeout;

const PING_TIMEOUT: Duration = Duration::from_secs(120);
/// From a lost connection to the exit of the process at its other end.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);
/// The status of a command that sbx itself could not start.
const NOT_STARTED: u8 = 125;

/// What a call's connection is used for after the answer.
enum AfterReply {
    Nothing,
    Command(Command, Using),
    SetUp,
}

/// A command that has been sent to the guest.
enum Started {
    /// With the number of its start in the audit log, unless it is a job.
    Attached(Stream, Using, Option<u64>),
    /// All that there is to say about it.
    Frame(Frame),
}

impl Supervisor {
    pub async fn accept(self: Arc<Self>, listener: UnixListener) {
        loop {
            match listener.accept().await {
                Ok((client, _))
                    if client
                        .peer_cred()
                        .is_ok_and(|peer| [0, rustix::process::geteuid().as_raw()].contains(&peer.uid())) =>
                {
                    tokio::spawn(self.clone().serve(client));
                }
                Ok(_) => {}
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    }

    async fn serve(self: Arc<Self>, mut client: UnixStream) -> Result<()> {
        let result = self.carry_out(sbx_protocol::receive(&mut client, sbx_protocol::MAX_REQUEST).await?).await;
        let (uses, ports) = (self.activity.uses(), self.listeners.lock().await.list());
        let watched =
            uses.iter().filter_map(|kind| if let Use::Job(number) = kind { Some(*number) } else { None }).collect();
        let status = Status {
            attached: self.activity.attached(),
            watched,
            problems: self.live.problems(),
            ports,
            alerts: self.proxy.audit.alerts(),
            unlogged: self.proxy.audit.problem(),
            stale: self.moves.stale(),
        };
        let answer: Answer = result.as_ref().map(|_| status).map_err(Report::from);
        let sent = sbx_protocol::send(&mut client, &answer).await;
        match result {
            Ok(AfterReply::Command(command, using)) if sent.is_ok() => self.run_command(command, using, client).await?,
            Ok(AfterReply::SetUp) => {
                let _ = client.read_u8().await;
                self.live.allow_for_setup(Vec::new())?;
                self.proxy.enforce();
            }
            _ => {}
        }
        sent
    }

    async fn carry_out(self: &Arc<Self>, envelope: Envelope<serde_json::Value>) -> Result<AfterReply> {
        let call = serde_json::from_value(envelope.call).ok().filter(|_| envelope.version == rpc::VERSION);
        let name = &self.sandbox.name;
        let call = call.ok_or_else(|| {
            hinted(format!("{name} was started by another version of sbx"), format!("sbx stop {name}"))
        })?;
        // The caller may have changed a file within the moment for which the proxy trusts what it has read.
        self.live.current();
        if matches!(call, Call::Refresh(_) | Call::Exec(_) | Call::Launch(..) | Call::Attach(_)) {
            self.activity.touch();
        } else if !matches!(call, Call::Pause | Call::PauseIfUnused | Call::Copy { .. }) {
            return self.dispatch(call).await;
        }
        self.wait_for_guest().await?;
        let result = self.dispatch(call).await;
        if result.is_err() {
            // The cause may be that the guest has died meanwhile.
            self.wait_for_guest().await?;
        }
        result
    }

    /// Returns once the guest and its file server have answered, and no save is under way. If this supervisor is on its
    /// way out, it never returns: the caller sees its connection close, and starts another.
    async fn wait_for_guest(&self) -> Result<()> {
        let name = &self.sandbox.name;
        let silent = || hinted(format!("{name} does not answer"), format!("sbx stop {name}"));
        let [most_written, _] = self.live.current().spec.limits.left(&self.used_before);
        let mut answered = self.controls.lock().await.files.count(most_written).await.map(drop);
        if answered.is_ok() {
            answered = timeout(PING_TIMEOUT, self.guest.ask(&Request::Ping)).await.map_err(|_| silent())?;
        }
        if let Err(error) = answered {
            let mut orders = self.ending.subscribe();
            if timeout(EXIT_TIMEOUT, orders.wait_for(Option::is_some)).await.is_err() {
                tracing::warn!("no answer: {}", causes(&error));
                return Err(silent());
            }
        }
        drop(self.gate.read().await);
        if self.ending.borrow().is_some() {
            std::future::pending::<()>().await;
        }
        Ok(())
    }

    async fn dispatch(self: &Arc<Self>, call: Call) -> Result<AfterReply> {
        // A command counts from here on, with no wait since the gate: so a pause either sees it, or has held it back.
        let accept = |command, kind| Ok(AfterReply::Command(command, self.activity.begin(kind)));
        match call {
            Call::Refresh(caller_secrets) => {
                self.live.take(caller_secrets)?;
                self.proxy.enforce();
                let _ = self.measure(false).await;
                self.publish().await?;
                self.guest_config().await?;
            }
            Call::Exec(exec) => return accept(Command::Tied(exec), Use::Command),
            Call::Launch(exec, manner) => return accept(Command::Job(exec, manner), Use::Command),
            Call::Attach(job) => return accept(Command::Running(job), Use::Job(job)),
            Call::BeginRun => {
                self.begin_run();
                self.proxy.audit.begin_run();
                self.locked.follow(&self.live.current().access.policy.packages);
            }
            Call::Measure => self.measure(true).await?,
            Call::Pause => self.pause(IfInUse::CutOff).await?,
            Call::PauseIfUnused => self.pause(IfInUse::Refuse).await?,
            Call::Copy { folder, with_memory } => {
                self.copy(Sandbox { name: self.sandbox.name.clone(), folder }, with_memory).await?
            }
            Call::Flush => {
                self.witness_rest(false);
                self.proxy.enforce();
                // The answer matters more than the files, if the disk is full.
                let _ = (self.save_log(), std::fs::write(self.sandbox.console_path(), self.console.text()));
            }
            Call::Settle { wanted, allow_once } => {
                allow_once.then(|| self.proxy.allow_once(wanted.clone()));
                self.proxy.log.dismiss(&wanted);
            }
            Call::SetUp(targets) => return self.live.allow_for_setup(targets).map(|()| AfterReply::SetUp),
        }
        Ok(AfterReply::Nothing)
    }

    async fn run_command(&self, command: Command, using: Using, mut client: UnixStream) -> Result<()> {
        match self.start_command(command, using).await {
            Ok(Started::Attached(stream, _using, mut record)) => {
                let mut ended = |status| {
                    if let Some(record) = record.take() {
                        audit::exit(&self.proxy.audit, Some(record), None, status);
                    }
                };
                join(client, stream, |status| ended(Some(status))).await;
                ended(None);
            }
            Ok(Started::Frame(frame)) => frame.write(&mut client).await?,
            Err(error) => {
                // If the guest has died, the client learns that, with the cause, once this process has ended.
                self.wait_for_guest().await?;
                Frame::Failed(NOT_STARTED, with_hint(&error)).write(&mut client).await?;
            }
        }
        Ok(())
    }

    async fn start_command(&self, command: Command, using: Using) -> Result<Started> {
        let job = match command {
            Command::Tied(exec) | Command::Own(exec) => {
                let exec = self.complete(exec);
                let record = self.witness_command(&exec);
                return Ok(Started::Attached(self.guest.open(&Request::Exec(exec)).await?, using, record));
            }
            Command::Job(exec, manner) => {
                let exec = self.complete(exec);
                let record = self.witness_command(&exec);
                match self.tracker.launch(exec, manner, record).await? {
                    Ok(job) if !manner.is_detached => job,
                    Ok(_) => return Ok(Started::Frame(Frame::Exit(0))),
                    Err(failure) => return Ok(Started::Frame(failure)),
                }
            }
            Command::Running(job) => job,
        };
        let stream = self.guest.open(&Request::Follow { job, seen: 0, is_viewer: true }).await?;
        Ok(Started::Attached(stream, self.activity.begin(Use::Job(job)), None))
    }

    pub async fn publish(&self) -> Result<()> {
        self.listeners.lock().await.follow(&self.live.current().spec.ports, &self.guest, &self.activity).await
    }

    /// Makes the edits that the guest has not had.
    pub(super) async fn guest_config(&self) -> Result<()> {
        let mut written = self.written.lock().await;
        let files = self.live.current().guest_config.files.clone();
        let new = Vec::from_iter(files.iter().filter(|edit| !written.contains(edit)).cloned());
        if !new.is_empty() {
            // One that fails is not tried again, or a file that the guest broke would stop every command.
            *written = files;
            self.guest.ask(&Request::Edit(new)).await?;
        }
        Ok(())
    }

    /// Adds the sandbox's variables and working folder.
    fn complete(&self, exec: Exec) -> Exec {
        let settings = self.live.current();
        let folder = std::path::Path::new(settings.spec.working_folder()).join(exec.folder.unwrap_or_default());
        Exec {
            env: settings.guest_config.variables(exec.env),
            folder: Some(folder.components().as_path().to_string_lossy().into()),
            ..exec
        }
    }
}

/// Ends when either has left. A guest that stops listening is still heard to the end.
/// `ended` hears the status before the client does.
async fn join(mut client: UnixStream, guest: Stream, mut ended: impl FnMut(u8)) {
    let ((mut from_client, mut to_client), (from_guest, mut to_guest)) = (client.split(), tokio::io::split(guest));
    let input = async {
        let mut buffer = Vec::with_capacity(32 << 10);
        while let Ok(1..) = from_client.read_buf(&mut buffer).await {
            let _ = (to_guest.write_all(&buffer).await, to_guest.flush().await);
            buffer.clear();
        }
    };
    let mut from_guest = tokio::io::BufReader::with_capacity(64 << 10, from_guest);
    let output = async {
        while let Ok(frame) = Frame::read(&mut from_guest).await {
            frame.status().into_iter().for_each(&mut ended);
            frame.write(&mut to_client).await?;
        }
        std::io::Result::Ok(())
    };
    tokio::select! {
        () = input => {}
        _ = output => {}
    }
}
