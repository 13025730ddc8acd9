//! Answers the commands that connect to a supervisor.

use super::listeners::Listeners;
use crate::error::{Report, hinted};
use crate::protocol::channel::Stream;
use crate::protocol::{self, Exec, FileEdit, Request};
use crate::proxy::Proxy;
use crate::sandbox::Sandbox;
use crate::sandbox::console::Console;
use crate::sandbox::control::{self, Answer, Call, Envelope, Status};
use crate::sandbox::guest::Guest;
use crate::sandbox::live::Live;
use crate::stored::Format;
use anyhow::Result;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};

const LOG_INTERVAL: Duration = Duration::from_secs(2);
/// A new connection or request sees a change at once. This is for those that are open.
const ENFORCE_INTERVAL: Duration = Duration::from_millis(500);

/// What a call's connection is used for after the answer.
enum Sequel {
    Nothing,
    Command(Stream),
    SetUp,
}

pub struct Server {
    sandbox: Sandbox,
    live: Arc<Live>,
    proxy: Arc<Proxy>,
    pub guest: Guest,
    console: Console,
    /// The edits that the guest has had.
    written: tokio::sync::Mutex<Vec<FileEdit>>,
    listeners: tokio::sync::Mutex<Listeners>,
    /// Each attached command holds a clone.
    attached: Arc<()>,
    /// Keeps an older log from overtaking a newer one.
    saving: Mutex<()>,
}

impl Server {
    pub fn new(
        sandbox: Sandbox,
        live: Arc<Live>,
        proxy: Arc<Proxy>,
        guest: Guest,
        console: Console,
        written: Vec<FileEdit>,
    ) -> Arc<Self> {
        Arc::new(Self {
            sandbox,
            live,
            proxy,
            guest,
            console,
            written: written.into(),
            listeners: Listeners::new().into(),
            attached: Arc::default(),
            saving: Mutex::default(),
        })
    }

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
        let result = self.carry_out(protocol::receive(&mut client, protocol::MAX_REQUEST).await?).await;
        let (attached, ports) = (Arc::strong_count(&self.attached) - 1, self.listeners.lock().await.list());
        let answer: Answer =
            result.as_ref().map(|_| Status { attached, problems: self.live.problems(), ports }).map_err(Report::from);
        let sent = protocol::send(&mut client, &answer).await;
        match result {
            Ok(Sequel::Command(stream)) if sent.is_ok() => {
                let _attached = self.attached.clone();
                join(client, stream).await;
            }
            Ok(Sequel::SetUp) => {
                let _ = client.read_u8().await;
                self.live.allow_for_setup(Vec::new())?;
                self.proxy.enforce();
            }
            _ => {}
        }
        sent
    }

    async fn carry_out(&self, envelope: Envelope<serde_json::Value>) -> Result<Sequel> {
        let call = serde_json::from_value(envelope.call).ok().filter(|_| envelope.version == control::VERSION);
        let name = &self.sandbox.name;
        match call.ok_or_else(|| {
            hinted(format!("{name} was started by another version of sbx"), format!("sbx stop {name}"))
        })? {
            Call::Refresh(handover) => {
                self.live.take(handover)?;
                self.proxy.enforce();
                self.publish().await?;
                self.outfit().await?;
            }
            Call::Exec(exec) => {
                return Ok(Sequel::Command(self.guest.open(&Request::Exec(self.complete(exec))).await?));
            }
            Call::Flush => {
                self.proxy.enforce();
                // The answer matters more than the files, if the disk is full.
                let _ = (self.save_log(), std::fs::write(self.sandbox.console_path(), self.console.text()));
            }
            Call::Settle { wanted, allow_once } => {
                self.proxy.log.dismiss(&wanted);
                allow_once.then(|| self.proxy.allow_once(wanted));
            }
            Call::SetUp(targets) => return self.live.allow_for_setup(targets).map(|()| Sequel::SetUp),
        }
        Ok(Sequel::Nothing)
    }

    pub async fn publish(&self) -> Result<()> {
        self.listeners.lock().await.follow(&self.live.current().spec.ports, &self.guest).await
    }

    /// Makes the edits that the guest has not had.
    async fn outfit(&self) -> Result<()> {
        let mut written = self.written.lock().await;
        let files = self.live.current().outfit.files.clone();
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
            env: settings.outfit.variables(exec.env),
            folder: Some(folder.components().as_path().to_string_lossy().into()),
            ..exec
        }
    }

    pub async fn follow_settings(self: &Arc<Self>) {
        let mut enforced = self.live.current().access;
        loop {
            tokio::time::sleep(ENFORCE_INTERVAL).await;
            let access = self.live.current().access;
            if !Arc::ptr_eq(&access, &enforced) {
                enforced = access;
                self.proxy.enforce();
                // Apart, since a guest need not answer.
                let server = self.clone();
                self.written.try_lock().is_ok().then(|| tokio::spawn(async move { server.outfit().await }));
            }
        }
    }

    pub fn save_log(&self) -> Result<()> {
        let _saving = self.saving.lock().unwrap_or_else(PoisonError::into_inner);
        self.proxy.log.summary().save(&self.sandbox.log_path())
    }

    pub async fn keep_log_saved(self: &Arc<Self>) {
        loop {
            self.proxy.log.changed().await;
            let server = self.clone();
            let _ = tokio::task::spawn_blocking(move || server.save_log()).await;
            tokio::time::sleep(LOG_INTERVAL).await;
        }
    }
}

/// Ends when either has left. A guest that stops listening is still heard to the end.
async fn join(mut client: UnixStream, guest: Stream) {
    let ((mut from_client, mut to_client), (from_guest, mut to_guest)) = (client.split(), tokio::io::split(guest));
    let input = async {
        let mut buffer = Vec::with_capacity(32 << 10);
        while let Ok(1..) = from_client.read_buf(&mut buffer).await {
            let _ = (to_guest.write_all(&buffer).await, to_guest.flush().await);
            buffer.clear();
        }
    };
    let mut from_guest = tokio::io::BufReader::with_capacity(64 << 10, from_guest);
    tokio::select! {
        () = input => {}
        _ = tokio::io::copy_buf(&mut from_guest, &mut to_client) => {}
    }
}
