//! Saves the running guest: into its own folder to pause it, or into another for a copy.

use super::{Ending, Server};
use crate::error::hinted;
use crate::image::sparse;
use crate::progress::Silent;
use crate::protocol::Request;
use crate::sandbox::Sandbox;
use crate::sandbox::memory::Still;
use crate::vm::Order;
use anyhow::{Context, Result};
use std::sync::Arc;
use std::time::Duration;
use tokio::time::timeout;

/// It may have gigabytes to flush.
const PATIENCE: Duration = Duration::from_secs(120);

impl Server {
    /// Runs `work` while the guest is still. It goes on afterwards, unless that `is_final` and has succeeded.
    async fn while_still(
        self: &Arc<Self>,
        is_final: bool,
        work: impl FnOnce(&Self, &Still) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let (name, server) = (&self.sandbox.name, self.clone());
        let silent = || hinted(format!("{name} does not answer"), format!("sbx stop {name}"));
        let (gate, mut is_held) = (self.gate.write().await, false);
        let result = async {
            timeout(PATIENCE, self.guest.ask(&Request::Freeze)).await.map_err(|_| silent())??;
            is_held = true;
            let still =
                timeout(PATIENCE, async { self.controls.lock().await.hold().await }).await.map_err(|_| silent())??;
            tokio::task::spawn_blocking(move || {
                let jobs = server.tracker.jobs();
                server.tracker.save(&jobs).and_then(|()| work(&server, &still))
            })
            .await?
        };
        let result = result.await;
        if is_final && result.is_ok() {
            // Callers wait until this process has ended, and then start another.
            std::mem::forget(gate);
            self.end(Ending::Now);
            return Ok(());
        }
        if is_held && self.controls.lock().await.vm.order(Order::Go).await.is_err() {
            self.end(Ending::Now);
            return result.and(Err(silent()));
        }
        let _ = timeout(PATIENCE, self.guest.ask(&Request::Thaw(None))).await;
        let _ = timeout(PATIENCE, self.guest.ask(&Request::SetClock(std::time::SystemTime::now()))).await;
        result.with_context(|| format!("{name} is still running, but cannot be saved"))
    }

    pub(super) async fn pause(self: &Arc<Self>) -> Result<()> {
        let write = |server: &Self, still: &Still| {
            server.store.make_room(sparse::allocated(&still.ram)?, &Silent)?;
            std::fs::File::open(server.sandbox.disk())?.sync_all()?;
            server.sandbox.memory().write(server.fit.clone(), still)
        };
        self.while_still(true, write).await
    }

    pub(super) async fn copy(self: &Arc<Self>, target: Sandbox, with_memory: bool) -> Result<()> {
        let write = move |server: &Self, still: &Still| {
            server.sandbox.copy_files(&target)?;
            if with_memory { target.memory().write(server.fit.clone(), still) } else { Ok(()) }
        };
        self.while_still(false, write).await
    }
}
