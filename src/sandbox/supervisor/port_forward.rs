//! Port forwarding: listens on the published ports, and relays each connection into the guest.

use super::Supervisor;
use super::activity::{Activity, Use};
use crate::machine::guest_client::Guest;
use anyhow::Result;
use sbx_base::error::causes;
use sbx_net::PortMapping;
use sbx_protocol::{Request, relay};
use std::sync::Arc;
use std::time::Duration;
use tokio::io::AsyncReadExt;
use tokio::net::TcpListener;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::task::{JoinHandle, JoinSet};

/// Over all ports. Further clients wait, so that the channel always has a stream left for a terminal.
const MAX_CONNECTIONS: usize = 512;

struct Forward {
    requested: PortMapping,
    /// It has the real port, if any was requested as 0.
    bound: PortMapping,
    task: JoinHandle<()>,
}

pub struct PortForwarder {
    forwards: Vec<Forward>,
    permits: Arc<Semaphore>,
}

impl Supervisor {
    /// Brings the listeners up to date with the spec.
    pub(super) async fn forward_ports(&self) -> Result<()> {
        self.port_forwarder.lock().await.update(&self.live.current().spec.ports, &self.guest, &self.activity).await
    }
}

impl PortForwarder {
    pub fn new() -> Self {
        Self { forwards: Vec::new(), permits: Semaphore::new(MAX_CONNECTIONS).into() }
    }

    /// A port that is no longer `wanted` is closed, and so are its connections.
    async fn update(&mut self, wanted: &[PortMapping], guest: &Guest, activity: &Arc<Activity>) -> Result<()> {
        let unwanted = Vec::from_iter(self.forwards.extract_if(.., |forward| !wanted.contains(&forward.requested)));
        for forward in unwanted {
            forward.task.abort();
            // This waits for the port to close. The result only says that the task was cancelled.
            let _ = forward.task.await;
        }
        for &requested in wanted {
            if self.forwards.iter().any(|forward| forward.requested == requested) {
                continue;
            }
            let listener = requested.bind()?;
            listener.set_nonblocking(true)?;
            let bound = PortMapping { host: listener.local_addr()?, ..requested };
            tracing::debug!("forwarding {} to port {}", bound.host, bound.guest);
            let accepting =
                forward_port(listener.try_into()?, bound.guest, guest.clone(), self.permits.clone(), activity.clone());
            self.forwards.push(Forward { requested, bound, task: tokio::spawn(accepting) });
        }
        Ok(())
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
