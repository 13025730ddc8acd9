//! Port forwarding: listens on the published ports, and relays each connection into the guest.

use super::Supervisor;
use super::activity::{Activity, Use};
use crate::machine::guest_client::Guest;
use crate::model::spec::Spec;
use anyhow::{Context, Result};
use sbx_base::error::causes;
use sbx_net::PortMapping;
use sbx_protocol::{Request, relay};
use std::sync::Arc;
use std::time::Duration;
use tokio::io::AsyncReadExt;
use tokio::net::TcpListener;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

/// Over all ports. Further clients wait, so that the channel always has a stream left for a terminal.
const MAX_CONNECTIONS: usize = 512;

struct Forward {
    requested: PortMapping,
    /// It has the real port, if that was requested as 0 or has moved.
    bound: PortMapping,
    /// One for each address.
    tasks: JoinSet<()>,
}

pub struct PortForwarder {
    forwards: Vec<Forward>,
    permits: Arc<Semaphore>,
}

impl Supervisor {
    /// Brings the listeners up to date with the spec. Returns a notice for each port that had to move.
    pub(super) async fn forward_ports(&self) -> Result<Vec<String>> {
        self.port_forwarder.lock().await.update(&self.live.current().spec, &self.guest, &self.activity).await
    }
}

impl PortForwarder {
    pub fn new() -> Self {
        Self { forwards: Vec::new(), permits: Semaphore::new(MAX_CONNECTIONS).into() }
    }

    /// A port that is no longer wanted is closed, and so are its connections.
    async fn update(&mut self, spec: &Spec, guest: &Guest, activity: &Arc<Activity>) -> Result<Vec<String>> {
        let is_outdated = |forward: &mut Forward| {
            !spec.ports.contains(&forward.requested)
                || (spec.is_fixed(&forward.requested) && forward.bound != forward.requested)
        };
        for mut forward in Vec::from_iter(self.forwards.extract_if(.., is_outdated)) {
            forward.tasks.shutdown().await;
        }
        let mut missing = spec.ports.clone();
        missing.retain(|port| self.forwards.iter().all(|forward| forward.requested != *port));
        missing.sort_by_key(|port| (port.host.port() == 0, !spec.is_fixed(port)));
        let mut notices = Vec::new();
        for requested in missing {
            let listening = match requested.bind(&spec.ports) {
                Err(error) if spec.movable_ports.contains(&requested) => {
                    let why = if error.kind() == std::io::ErrorKind::AddrInUse { "taken" } else { "not available" };
                    requested.on_any_port().bind(&spec.ports).inspect(|(bound, _)| {
                        notices.push(format!(
                            "{} is {why}, so port {} moves to {}",
                            requested.host, bound.guest, bound.host
                        ));
                    })
                }
                other => other,
            };
            let (bound, listeners) = listening.with_context(|| format!("cannot listen on {}", requested.host))?;
            tracing::debug!("forwarding {} to port {}", bound.host, bound.guest);
            let mut tasks = JoinSet::new();
            for listener in listeners {
                listener.set_nonblocking(true)?;
                let permits = self.permits.clone();
                tasks.spawn(forward_port(listener.try_into()?, bound.guest, guest.clone(), permits, activity.clone()));
            }
            self.forwards.push(Forward { requested, bound, tasks });
        }
        Ok(notices)
    }

    /// Each port as it was requested, and as it was bound.
    pub fn list(&self) -> Vec<(PortMapping, PortMapping)> {
        self.forwards.iter().map(|forward| (forward.requested, forward.bound)).collect()
    }
}

async fn forward_port(
    listener: TcpListener,
    port: u16,
    guest: Guest,
    permits: Arc<Semaphore>,
    activity: Arc<Activity>,
) {
    let mut connections = JoinSet::new();
    loop {
        let client = match listener.accept().await {
            Ok((client, _)) => client,
            Err(error) => {
                tracing::warn!("cannot accept a connection for port {port}: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        let permit = permits.clone().acquire_owned().await;
        let in_use = activity.begin(Use::Port);
        let guest = guest.clone();
        while connections.try_join_next().is_some() {}
        connections.spawn(async move {
            if let Err(error) = forward_connection(client, port, &guest).await {
                tracing::warn!("a connection to port {port} failed: {}", causes(&error));
            }
            drop((permit, in_use));
        });
    }
}

async fn forward_connection(client: TcpStream, port: u16, guest: &Guest) -> Result<()> {
    // It only lowers the latency.
    let _ = client.set_nodelay(true);
    let (from_guest, to_guest) = tokio::io::split(guest.open(&Request::Connect(port)).await?);
    // Its limit counts the bytes, since a guest that cannot connect only closes the stream.
    let mut from_guest = from_guest.take(u64::MAX);
    relay::join(client, tokio::io::join(&mut from_guest, to_guest)).await?;
    if from_guest.limit() == u64::MAX {
        tracing::info!("a connection to port {port} got no data; perhaps nothing listens there in the guest");
    }
    Ok(())
}
