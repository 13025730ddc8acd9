//! Saves the running guest: into its own folder to pause it, or into another for a copy.

use super::Supervisor;
use super::shutdown::Ending;
use crate::machine::memory_snapshot::VmSnapshot;
use crate::model::sandbox::Sandbox;
use crate::{removal, snapshot};
use anyhow::{Context as _, Result};
use sbx_base::error::hinted;
use sbx_base::progress::Silent;
use sbx_host::sparse;
use sbx_protocol::Request;
use sbx_vmm::VmCommand;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::timeout;

/// It may have gigabytes to flush.
const TIMEOUT: Duration = Duration::from_secs(120);

/// What a pause does about attached commands.
#[derive(Clone, Copy, PartialEq)]
pub enum IfInUse {
    Refuse,
    CutOff,
}

#[derive(Clone, Copy, PartialEq)]
enum Saving {
    /// The guest goes on afterwards.
    Copy,
    Pause(IfInUse),
}

impl Supervisor {
    /// Runs `work` while the guest is still. It goes on afterwards, unless that was a pause and has succeeded.
    async fn while_still(
        self: &Arc<Self>,
        saving: Saving,
        work: impl FnOnce(&Self, &VmSnapshot) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let (name, server) = (&self.sandbox.name, self.clone());
        let silent = || hinted(format!("{name} does not answer"), format!("sbx stop {name}"));
        let (gate, mut is_held) = (self.gate.write().await, false);
        if saving == Saving::Pause(IfInUse::Refuse) && self.activity.attached() > 0 {
            return Err(hinted(format!("{name} is in use"), format!("sbx pause -f {name}")));
        }
        let result = async {
            timeout(TIMEOUT, self.guest.ask(&Request::Freeze)).await.map_err(|_| silent())??;
            is_held = true;
            let still =
                timeout(TIMEOUT, async { self.controls.lock().await.hold().await }).await.map_err(|_| silent())??;
            tokio::task::spawn_blocking(move || {
                let jobs = server.tracker.jobs();
                server.tracker.save(&jobs).and_then(|()| work(&server, &still))
            })
            .await?
        };
        let result = result.await;
        if saving != Saving::Copy && result.is_ok() {
            // Callers wait until this process has ended, and then start another.
            std::mem::forget(gate);
            self.end(Ending::Now);
            return Ok(());
        }
        if is_held && self.controls.lock().await.vm.order(VmCommand::Go).await.is_err() {
            self.end(Ending::Crashed);
            return result.and(Err(silent()));
        }
        let _ = timeout(TIMEOUT, self.guest.ask(&Request::Thaw(None))).await;
        let _ = timeout(TIMEOUT, self.guest.ask(&Request::SetClock(std::time::SystemTime::now()))).await;
        result.with_context(|| format!("{name} is still running, but cannot be saved"))
    }

    pub(super) async fn pause(self: &Arc<Self>, if_in_use: IfInUse) -> Result<()> {
        // A full disk is reported by the save itself.
        let _ = self.measure(false).await;
        let write = |server: &Self, still: &VmSnapshot| {
            removal::make_room(&server.store, sparse::allocated(&still.ram)?, &Silent)?;
            std::fs::File::open(server.sandbox.disk())?.sync_all()?;
            server.sandbox.memory().write(server.fit.clone(), still)
        };
        self.while_still(Saving::Pause(if_in_use), write).await
    }

    pub(super) async fn copy(self: &Arc<Self>, target: Sandbox, with_memory: bool) -> Result<()> {
        let write = move |server: &Self, still: &VmSnapshot| {
            snapshot::copy_files(&server.sandbox, &target)?;
            if with_memory { target.memory().write(server.fit.clone(), still) } else { Ok(()) }
        };
        self.while_still(Saving::Copy, write).await
    }
}
