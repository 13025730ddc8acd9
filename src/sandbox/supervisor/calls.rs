//! Answers the commands that connect to a supervisor.

use crate::error::{Report, hinted};
use crate::kit::{Auth, Kit};
use crate::protocol::channel::Stream;
use crate::protocol::{self, Exec, Request};
use crate::proxy::Proxy;
use crate::sandbox::access::Keys;
use crate::sandbox::console::Console;
use crate::sandbox::control::{self, Answer, Call, Envelope, Status};
use crate::sandbox::guest::Guest;
use crate::sandbox::live::Live;
use crate::sandbox::{Sandbox, provision};
use crate::stored::Format;
use anyhow::Result;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};

const LOG_INTERVAL: Duration = Duration::from_secs(2);

pub struct Server {
    sandbox: Sandbox,
    live: Arc<Live>,
    proxy: Arc<Proxy>,
    pub guest: Guest,
    console: Console,
    /// The mode for which the agent's files were last written.
    auth: tokio::sync::Mutex<Option<Auth>>,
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
        auth: Option<Auth>,
    ) -> Arc<Self> {
        Arc::new(Self {
            sandbox,
            live,
            proxy,
            guest,
            console,
            auth: auth.into(),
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
        let status = Status { attached: Arc::strong_count(&self.attached) - 1 };
        let answer: Answer = result.as_ref().map(|_| status).map_err(Report::from);
        protocol::send(&mut client, &answer).await?;
        if let Ok(Some(stream)) = result {
            let _attached = self.attached.clone();
            join(client, stream).await;
        }
        Ok(())
    }

    async fn carry_out(&self, envelope: Envelope<serde_json::Value>) -> Result<Option<Stream>> {
        let call = serde_json::from_value(envelope.call).ok().filter(|_| envelope.version == control::VERSION);
        let name = &self.sandbox.name;
        match call.ok_or_else(|| {
            hinted(format!("{name} was started by another version of sbx"), format!("sbx stop {name}"))
        })? {
            Call::Refresh(keys) => self.refresh(keys).await?,
            Call::Exec(exec) => return Ok(Some(self.guest.open(&Request::Exec(self.complete(exec)?)).await?)),
            Call::Flush => {
                // The answer matters more than the files, if the disk is full.
                let _ = (self.save_log(), std::fs::write(self.sandbox.console_path(), self.console.text()));
            }
        }
        Ok(None)
    }

    async fn refresh(&self, keys: Keys) -> Result<()> {
        let (spec, mut written) = (self.live.refresh(keys)?.spec, self.auth.lock().await);
        if *written != spec.auth_mode() {
            let files = Kit::find(&spec.agent)?.files(spec.auth_mode(), &spec.values(&self.sandbox.name));
            self.guest.ask(&Request::Edit(files)).await?;
            *written = spec.auth_mode();
        }
        Ok(())
    }

    /// Adds the sandbox's variables and working folder.
    fn complete(&self, exec: Exec) -> Result<Exec> {
        let settings = self.live.current();
        let (spec, mut env) = (&settings.spec, provision::variables());
        env.extend([
            ("SANDBOX_NAME".into(), self.sandbox.name.to_string()),
            ("WORKSPACE_DIR".into(), spec.working_folder().into()),
        ]);
        env.extend(Kit::find(&spec.agent)?.env(spec.auth_mode()));
        env.extend(spec.env.clone().into_iter().chain(exec.env));
        // Last, so that not even `-e` can carry a brokered key in.
        env.extend(
            settings
                .access
                .broker
                .services
                .iter()
                .map(|(service, _)| (service.env.clone(), service.placeholder.clone())),
        );
        let folder = std::path::Path::new(spec.working_folder()).join(exec.folder.unwrap_or_default());
        Ok(Exec { env, folder: Some(folder.components().as_path().to_string_lossy().into()), ..exec })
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
