//! Listens on the published ports, and carries each connection into the guest.

use super::activity::{Activity, Use};
use crate::machine::guest_client::Guest;
use anyhow::Result;
use sbx_net::PortMapping;
use sbx_protocol::{Request, relay};
use std::sync::Arc;
use std::time::Duration;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::task::{JoinHandle, JoinSet};

/// Over all ports. Further clients wait, so that the channel always has room for a terminal.
const MAX_CONNECTIONS: usize = 512;

pub struct PortForwarder {
    open: Vec<(PortMapping, PortMapping, JoinHandle<()>)>,
    places: Arc<Semaphore>,
}

async fn carry(listener: TcpListener, port: u16, guest: Guest, places: Arc<Semaphore>, activity: Arc<Activity>) {
    let mut connections = JoinSet::new();
    loop {
        let Ok((client, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let (place, guest) = ((places.clone().acquire_owned().await, activity.begin(Use::Port)), guest.clone());
        while connections.try_join_next().is_some() {}
        connections.spawn(async move {
            let (_place, _) = (place, client.set_nodelay(true));
            anyhow::Ok(relay::join(client, guest.open(&Request::Connect(port)).await?).await?)
        });
    }
}

impl PortForwarder {
    pub fn new() -> Self {
        Self { open: Vec::new(), places: Semaphore::new(MAX_CONNECTIONS).into() }
    }

    /// A port that is no longer `wanted` is closed, and so are its connections.
    pub async fn follow(&mut self, wanted: &[PortMapping], guest: &Guest, activity: &Arc<Activity>) -> Result<()> {
        for (.., task) in Vec::from_iter(self.open.extract_if(.., |(asked, ..)| !wanted.contains(asked))) {
            task.abort();
            let _ = task.await;
        }
        for asked in wanted {
            if self.open.iter().all(|(known, ..)| known != asked) {
                let listener = asked.bind()?;
                listener.set_nonblocking(true)?;
                let bound = PortMapping { host: listener.local_addr()?, ..*asked };
                self.open.push((
                    *asked,
                    bound,
                    tokio::spawn(carry(
                        listener.try_into()?,
                        asked.guest,
                        guest.clone(),
                        self.places.clone(),
                        activity.clone(),
                    )),
                ));
            }
        }
        Ok(())
    }

    /// Each as it was asked for, and as it was bound.
    pub fn list(&self) -> Vec<(PortMapping, PortMapping)> {
        self.open.iter().map(|(asked, bound, _)| (*asked, *bound)).collect()
    }
}
