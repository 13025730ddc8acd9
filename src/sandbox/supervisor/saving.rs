//! Saves the running guest: into its own folder to pause it, or into another for a copy.

use super::Supervisor;
use super::shutdown::ShutdownKind;
use crate::machine::memory_snapshot::VmSnapshot;
use crate::model::sandbox::Sandbox;
use crate::{removal, snapshot};
use anyhow::{Context as _, Result};
use sbx_base::error::{causes, hinted};
use sbx_base::progress::Silent;
use sbx_host::sparse;
use sbx_protocol::Request;
use sbx_vmm::VmCommand;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::timeout;

/// The guest may have gigabytes to flush.
const FREEZE_TIMEOUT: Duration = Duration::from_secs(120);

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
    /// Runs `work` while the guest is frozen. It goes on afterwards, unless that was a pause and has succeeded.
    async fn while_frozen(
        self: &Arc<Self>,
        saving: Saving,
        work: impl FnOnce(&Self, &VmSnapshot) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let name = &self.sandbox.name;
        let supervisor = self.clone();
        let unresponsive = || self.unresponsive();
        let gate = self.gate.write().await;
        let mut is_held = false;
        if saving == Saving::Pause(IfInUse::Refuse) && self.activity.attached() > 0 {
            return Err(hinted(format!("{name} is in use"), format!("sbx pause -f {name}")));
        }
        let result = async {
            timeout(FREEZE_TIMEOUT, self.guest.ask(&Request::Freeze)).await.map_err(|_| unresponsive())??;
            is_held = true;
            let vm_snapshot = timeout(FREEZE_TIMEOUT, async { self.controls.lock().await.snapshot().await })
                .await
                .map_err(|_| unresponsive())??;
            tokio::task::spawn_blocking(move || supervisor.tracker.while_saved(|| work(&supervisor, &vm_snapshot)))
                .await?
        };
        let result = result.await;
        if saving != Saving::Copy && result.is_ok() {
            // Callers wait until this process has ended, and then start another.
            std::mem::forget(gate);
            self.end(ShutdownKind::Now);
            return Ok(());
        }
        if let Err(error) = self.controls.lock().await.ram.after_save() {
            tracing::warn!("cannot free the space that saving took: {error}");
        }
        if is_held && self.controls.lock().await.vm.execute(VmCommand::Resume).await.is_err() {
            self.end(ShutdownKind::Crashed);
            return result.and(Err(unresponsive()));
        }
        self.ask_or_warn("thaw the guest", Request::Thaw(None)).await;
        self.ask_or_warn("set the guest's clock", Request::SetClock(std::time::SystemTime::now())).await;
        result.with_context(|| format!("{name} is still running, but cannot be saved"))
    }

    async fn ask_or_warn(&self, action: &str, request: Request) {
        let response =
            timeout(FREEZE_TIMEOUT, self.guest.ask(&request)).await.unwrap_or_else(|_| Err(self.unresponsive()));
        if let Err(error) = response {
            tracing::warn!("cannot {action}: {}", causes(&error));
        }
    }

    fn check_can_restore(&self) -> Result<()> {
        let Some(reason) = &self.cannot_restore else { return Ok(()) };
        let name = &self.sandbox.name;
        Err(hinted(format!("the programs of {name} cannot be saved, since {reason}"), format!("sbx stop {name}")))
    }

    pub(super) async fn pause(self: &Arc<Self>, if_in_use: IfInUse) -> Result<()> {
        self.check_can_restore()?;
        self.update_usage_or_warn().await;
        let write = |supervisor: &Self, vm_snapshot: &VmSnapshot| {
            removal::ensure_free_space(&supervisor.store, sparse::allocated(&vm_snapshot.ram)?, &Silent)?;
            std::fs::File::open(supervisor.sandbox.disk())?.sync_all()?;
            supervisor.sandbox.memory_snapshot().write(supervisor.compat_key.clone(), vm_snapshot)
        };
        self.while_frozen(Saving::Pause(if_in_use), write).await
    }

    pub(super) async fn copy(self: &Arc<Self>, target: Sandbox, with_memory: bool) -> Result<()> {
        if with_memory {
            self.check_can_restore()?;
        }
        let write = move |supervisor: &Self, vm_snapshot: &VmSnapshot| {
            snapshot::copy_files(&supervisor.sandbox, &target)?;
            if with_memory {
                target.memory_snapshot().write(supervisor.compat_key.clone(), vm_snapshot)
            } else {
                Ok(())
            }
        };
        self.while_frozen(Saving::Copy, write).await
    }
}
