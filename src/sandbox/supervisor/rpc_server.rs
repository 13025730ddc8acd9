//! Serves the RPCs of the commands that connect to a supervisor.

use super::Supervisor;
use super::activity::{Use, UseGuard};
use super::metering::Measure;
use super::saving::IfInUse;
use super::shutdown::ShutdownKind;
use crate::model::sandbox::Sandbox;
use crate::rpc;
use crate::rpc::{Call, Command, Envelope, Response, Status};
use anyhow::Result;
use sbx_base::error::{Report, causes, hinted};
use sbx_protocol::Request;
use sbx_proxy::Asker;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::AsyncReadExt;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;
use tokio::time::timeout;

const PING_TIMEOUT: Duration = Duration::from_secs(120);
/// From a lost connection to the exit of the process at its other end.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);

/// What a call's connection is used for after the response.
enum AfterReply {
    Nothing,
    Command(Command, UseGuard),
    Ask(Asker, watch::Receiver<()>),
    SetUp,
}

fn is_owner_or_root(client: &UnixStream) -> bool {
    client.peer_cred().is_ok_and(|peer| [0, rustix::process::geteuid().as_raw()].contains(&peer.uid()))
}

impl Supervisor {
    pub async fn accept(self: Arc<Self>, listener: UnixListener) {
        loop {
            match listener.accept().await {
                Ok((client, _)) if is_owner_or_root(&client) => {
                    sbx_host::socket::enlarge_buffers(&client);
                    tokio::spawn(self.clone().serve(client));
                }
                Ok(_) => tracing::warn!("refused an RPC from another user"),
                Err(error) => {
                    tracing::warn!("cannot accept an RPC: {error}");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }

    async fn serve(self: Arc<Self>, mut client: UnixStream) {
        // The error is left out, since it may quote the request.
        let Ok(envelope) = sbx_protocol::receive(&mut client, sbx_protocol::MAX_REQUEST).await else {
            return tracing::warn!("cannot read an RPC");
        };
        let result = self.handle(envelope).await;
        let status = self.status().await;
        let response: Response = result.as_ref().map(|_| status).map_err(Report::from);
        let sent = sbx_protocol::send(&mut client, &response).await;
        if sent.is_err() {
            tracing::debug!("the client left before the response");
        }
        match result {
            Ok(AfterReply::Command(command, use_guard)) if sent.is_ok() => {
                if let Err(error) = self.run_command(command, use_guard, client).await {
                    tracing::warn!("cannot tell a client how its command went: {}", causes(&error));
                }
            }
            Ok(AfterReply::Ask(asker, news)) => self.serve_asker(asker, news, client).await,
            Ok(AfterReply::SetUp) => {
                // Whatever the read returns, the client has finished.
                let _ = client.read_u8().await;
                match self.live.allow_for_setup(Vec::new()) {
                    Ok(()) => self.proxy.enforce(),
                    Err(_) => {
                        tracing::warn!("stopping, since the settings do not load and the set-up's rules would stay");
                        self.end(ShutdownKind::Graceful);
                    }
                }
            }
            _ => {}
        }
    }

    async fn status(&self) -> Status {
        let ports = self.port_forwarder.lock().await.list();
        Status {
            attached: self.activity.attached(),
            watched: self.activity.attached_jobs(),
            problems: self.live.problems(),
            ports,
            alerts: self.proxy.audit.alerts(),
            unlogged: self.proxy.audit.problem(),
            stale: self.folder_tracker.stale(),
        }
    }

    /// Decodes a call, carries it out, and logs how that went.
    async fn handle(self: &Arc<Self>, envelope: Envelope<serde_json::Value>) -> Result<AfterReply> {
        let call = serde_json::from_value::<Call>(envelope.call).ok().filter(|_| envelope.version == rpc::VERSION);
        let Some(call) = call else {
            let name = &self.sandbox.name;
            tracing::warn!("refused an RPC from another version of sbx");
            return Err(hinted(format!("{name} was started by another version of sbx"), format!("sbx stop {name}")));
        };
        let name = call.name();
        // The errors of these may quote the user's settings, or a file of the guest's.
        let may_quote = matches!(call, Call::Refresh(_) | Call::SetUp(_));
        tracing::debug!("RPC {name}");
        let result = self.carry_out(call).await;
        match &result {
            Ok(_) => {}
            Err(_) if may_quote => tracing::warn!("the RPC {name} failed; its caller was told why"),
            Err(error) => tracing::warn!("the RPC {name} failed: {}", causes(error)),
        }
        result
    }

    async fn carry_out(self: &Arc<Self>, call: Call) -> Result<AfterReply> {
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

    /// Returns once the guest and its file server have responded, and no save is under way. If this supervisor is on its
    /// way out, it never returns: the caller sees its connection close, and starts another.
    pub(super) async fn wait_for_guest(&self) -> Result<()> {
        let [most_written, _] = self.live.current().spec.limits.left(&self.used_before);
        let mut response = self.controls.lock().await.files.count(most_written).await.map(drop);
        if response.is_ok() {
            response = timeout(PING_TIMEOUT, self.guest.ask(&Request::Ping)).await.map_err(|_| self.unresponsive())?;
        }
        if let Err(error) = response {
            let mut shutdown_requests = self.shutdown.subscribe();
            if timeout(EXIT_TIMEOUT, shutdown_requests.wait_for(Option::is_some)).await.is_err() {
                tracing::warn!("the guest or its file server does not respond: {}", causes(&error));
                return Err(self.unresponsive());
            }
        }
        drop(self.gate.read().await);
        if self.shutdown.borrow().is_some() {
            std::future::pending::<()>().await;
        }
        Ok(())
    }

    pub(super) fn unresponsive(&self) -> anyhow::Error {
        let name = &self.sandbox.name;
        hinted(format!("{name} does not respond"), format!("sbx stop {name}"))
    }

    async fn dispatch(self: &Arc<Self>, call: Call) -> Result<AfterReply> {
        // A command counts from here on, with no wait since the gate: so a pause either sees it, or has held it back.
        let accept = |command, kind| Ok(AfterReply::Command(command, self.activity.begin(kind)));
        match call {
            Call::Refresh(caller_secrets) => {
                self.live.take(caller_secrets)?;
                self.proxy.enforce();
                self.update_usage_or_warn().await;
                self.forward_ports().await?;
                self.push_guest_config().await?;
            }
            Call::Exec(exec) => return accept(Command::Tied(exec), Use::Command),
            Call::Launch(exec, options) => return accept(Command::Job(exec, options), Use::Command),
            Call::Attach(job) => return accept(Command::Running(job), Use::Job(job)),
            Call::BeginRun => {
                self.begin_run();
                *sbx_base::sync::lock(&self.tokens_before_run) = self.proxy.tokens.used();
                self.proxy.audit.begin_run();
                self.proxy.queue.set_detached_wait(Duration::ZERO);
                self.proxy.log.forget_rejected_keys();
                self.locked.follow(&self.live.current().access.policy.packages);
            }
            Call::Measure => self.update_usage(Measure::CountersAndRam).await?,
            Call::Pause => self.pause(IfInUse::CutOff).await?,
            Call::PauseIfUnused => self.pause(IfInUse::Refuse).await?,
            Call::Copy { folder, with_memory } => {
                self.copy(Sandbox { name: self.sandbox.name.clone(), folder }, with_memory).await?
            }
            Call::Flush => {
                self.proxy.catch_up().await;
                self.audit_file_events();
                self.proxy.enforce();
                // The response matters more than the files, if the disk is full.
                self.save_network_log_or_warn();
                super::save_console(&self.sandbox, &self.console);
            }
            Call::ResolveApproval { wanted, allow_once, extent } => {
                if allow_once {
                    self.proxy.allow_once(&wanted, extent);
                } else {
                    self.proxy.dismiss(&wanted);
                }
                // A group's rule answers other entries too.
                self.proxy.enforce();
                self.save_network_log_or_warn();
            }
            Call::Ask(wait) => return Ok(AfterReply::Ask(self.proxy.queue.attach(wait), self.proxy.queue.subscribe())),
            Call::AskDetached(wait) => self.proxy.queue.set_detached_wait(wait),
            Call::SetUp(targets) => return self.live.allow_for_setup(targets).map(|()| AfterReply::SetUp),
        }
        Ok(AfterReply::Nothing)
    }

    /// Makes the edits that the guest has not had.
    pub(super) async fn push_guest_config(&self) -> Result<()> {
        let mut guest_edits = self.guest_edits.lock().await;
        let files = self.live.current().guest_config.files.clone();
        let new = Vec::from_iter(files.iter().filter(|edit| !guest_edits.contains(edit)).cloned());
        if !new.is_empty() {
            // One that fails is not tried again, or a file that the guest broke would stop every command.
            *guest_edits = files;
            self.guest.ask(&Request::Edit(new)).await?;
        }
        Ok(())
    }
}
