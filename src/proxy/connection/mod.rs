//! One stream from the guest, from its first message to its end.

mod decide;
mod half_close;
mod http_server;
pub mod no_rule;
mod opaque;
mod sniff;
mod ssh_agent;
mod tls_intercept;
mod tunnel;

use crate::counters::Cause;
use crate::diagnostics::{error_summary, is_hang_up, log_failure};
use crate::session::Session;
use crate::state::Proxy;
use sbx_audit::{Event, Kind};
use sbx_net::Destination;
use sbx_protocol::GuestRequest;
use sbx_protocol::channel::{Incoming, Port};
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tracing::{debug, info, warn};

/// A guest's init keeps to fewer, and has the rest wait. The slack covers those that are closing.
const MAX_CONNECTIONS: usize = 1152;
const FIRST_MESSAGE_TIMEOUT: Duration = Duration::from_secs(60);

impl Proxy {
    /// Starts a task that serves the guest's connections until the channel closes.
    ///
    /// An `async fn` is compiled where it is awaited, so a public one would put the whole proxy in its caller's crate.
    pub fn spawn(self: Arc<Self>, incoming: Incoming) -> JoinHandle<()> {
        tokio::spawn(self.serve(incoming))
    }

    async fn serve(self: Arc<Self>, mut incoming: Incoming) {
        let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Some(stream) = incoming.recv().await {
            let Ok(slot) = slots.clone().try_acquire_owned() else {
                warn!("dropped a connection: the guest already has {MAX_CONNECTIONS} open");
                continue;
            };
            let proxy = self.clone();
            self.threads.spawn(async move {
                proxy.serve_connection(stream).await;
                drop(slot);
            });
        }
    }

    /// Serves one stream of the guest's channel, and logs how it ended.
    pub async fn serve_connection(self: Arc<Self>, mut stream: impl Port) {
        match first_message(&mut stream).await {
            Ok(GuestRequest::Connect { host, port }) => connect(self, &host, port, stream).await,
            Ok(GuestRequest::SshAgent) => {
                if let Err(error) = ssh_agent::serve(&self, stream).await {
                    log_end("the SSH agent", &error);
                }
            }
            Ok(GuestRequest::LookedUp(names)) => self.looked_up(&names),
            Err(error) => log_end("the proxy", &error),
        }
    }
}

async fn first_message(stream: &mut impl Port) -> anyhow::Result<GuestRequest> {
    timeout(FIRST_MESSAGE_TIMEOUT, sbx_protocol::receive(stream, sbx_protocol::MAX_FROM_GUEST)).await?
}

async fn connect(proxy: Arc<Proxy>, host: &str, port: u16, stream: impl Port) {
    let Some(host) = host.parse().ok().filter(|_| port != 0) else { return refuse_invalid_host(&proxy, host, port) };
    let to = Destination { host, port };
    let session = Session::new(proxy, to.clone());
    match session.cut.clone().run_until_cancelled(decide::serve(session, stream)).await {
        Some(Ok(())) => debug!("the guest's connection to {to} closed"),
        Some(Err(error)) => log_end(&to, &error),
        None => info!("cut the guest's connection to {to}, which is no longer allowed"),
    }
}

fn refuse_invalid_host(proxy: &Proxy, host: &str, port: u16) {
    const REASON: &str = "it is not a valid host name";
    // It may be any text, such as a whole URL.
    info!("refused a connection to port {port}: {REASON}");
    let host = String::from_iter(host.chars().take(253).flat_map(char::escape_default));
    proxy.audit.record(Event::new(Kind::Connection, "open").with("host", &host).with("port", port).denied(REASON));
    proxy.log.block(host, port, REASON.into(), Cause::Other);
}

/// Clients hang up in many ways, none of which is worth a warning.
fn log_end(peer: impl std::fmt::Display, error: &anyhow::Error) {
    let is_ordinary = error.chain().any(|cause| {
        // A tunnel times out once one side has closed and the other stays silent.
        cause.downcast_ref().is_some_and(|error| is_hang_up(error) || error.kind() == ErrorKind::TimedOut)
            || cause.downcast_ref::<hyper::Error>().is_some_and(|error| !error.is_parse())
    });
    if let Some(failure) = error.downcast_ref() {
        log_failure(&peer, failure);
    } else if is_ordinary {
        debug!("the guest's connection to {peer} closed: {}", error_summary(error));
    } else {
        warn!("the guest's connection to {peer} failed: {}", error_summary(error));
    }
}
