//! Starts a guest the quickest way that works: from its own memory snapshot, from the warm cache, or cold.

use super::boot::{InitMode, Machine, VmConfig};
use super::boot_error::BootError;
use super::memory_snapshot::{MemorySnapshot, VmSnapshot};
use super::warm_cache::{DISK, WarmStage};
use anyhow::{Context as _, Result, anyhow};
use sbx_base::error::causes;
use sbx_host::sparse;
use std::fs::File;
use std::path::PathBuf;
use std::time::Instant;

/// Where a guest may start from.
pub struct BootSources {
    /// Where the guest's own snapshot is, if it was paused.
    pub own: Option<MemorySnapshot>,
    /// The warm cache's folder. Absent for a cold start.
    pub warm_cache: Option<PathBuf>,
    /// `Provisioned` only if its disk has never been used, since that is written anew.
    pub stage: WarmStage,
}

pub struct Started {
    pub machine: Machine,
    pub has_resumed: bool,
    /// Which ways failed first, and why.
    pub notices: Vec<String>,
}

fn reason(error: &anyhow::Error) -> String {
    match error.downcast_ref::<BootError>() {
        Some(failure) => format!("{}{}", failure.cause, failure.console),
        None => causes(error),
    }
}

impl VmConfig<'_> {
    pub async fn start(&self, sources: BootSources) -> Result<Started> {
        let began = Instant::now();
        let (strategy, started) = self.try_strategies(sources).await?;
        tracing::debug!("the guest is up after {} ms, by {strategy}", began.elapsed().as_millis());
        Ok(started)
    }

    async fn restore(&self, stage: WarmStage, memory: &MemorySnapshot, vm_snapshot: VmSnapshot) -> Result<Machine> {
        if stage == WarmStage::KernelOnly {
            return self.boot(self.disks().await?, Some(vm_snapshot), || Ok(()), InitMode::Start).await;
        }
        let saved = File::open(memory.0.join(DISK))?;
        let disks = self.disks().await?;
        let disk = disks[2].file.try_clone()?;
        anyhow::ensure!(saved.metadata()?.len() == disk.metadata()?.len(), "a saved disk is cut short");
        // Before the VM starts, since that measures the disk.
        sparse::clear(&disk, disk.metadata()?.len())?;
        let copying = std::thread::spawn(move || sparse::fill(&saved, &disk));
        let copied = || copying.join().map_err(|_| anyhow!("its disk was not copied"))?;
        self.boot(disks, Some(vm_snapshot), copied, InitMode::Personalise).await
    }

    /// Also names the one that worked, for the log.
    async fn try_strategies(&self, sources: BootSources) -> Result<(&'static str, Started)> {
        let mut notices = Vec::new();
        if let Some(own) = sources.own.filter(MemorySnapshot::exists) {
            let disks = self.disks().await?;
            let resumed = async {
                self.boot(disks, Some(own.read_compatible(&self.compat_key()?)?), || own.discard(), InitMode::Thaw)
                    .await
            };
            match resumed.await {
                Ok(machine) => return Ok(("a resume", Started { machine, has_resumed: true, notices })),
                Err(error) => notices.push(format!(
                    "{} boots with all its files, but its programs cannot be resumed: {}",
                    self.hostname,
                    reason(&error)
                )),
            }
            own.discard()?;
        }
        if let Some(warm_cache) = &sources.warm_cache {
            let restored = match self.warm_snapshot(sources.stage, warm_cache).await {
                // That was a cold boot, which `with_backend` may retry.
                Err(error) if error.downcast_ref::<BootError>().is_some_and(|it| it.is_transient) => return Err(error),
                Err(error) => Err(error),
                Ok((memory, vm_snapshot)) => self.restore(sources.stage, &memory, vm_snapshot).await,
            };
            match restored {
                Ok(machine) => return Ok(("a warm start", Started { machine, has_resumed: false, notices })),
                Err(error) => notices.push(format!("booting cold, since a warm start failed: {}", reason(&error))),
            }
        }
        let disks = self.disks().await?;
        if sources.stage != WarmStage::KernelOnly {
            sparse::overwrite(&File::open(self.image.blank())?, &disks[2].file).context("cannot write its disk")?;
        }
        let machine = self.boot(disks, None, || Ok(()), InitMode::Start).await?;
        // Only now is it clear that the fault was not this sandbox's. A provisioned guest is made from the kernel-only one.
        for (warm_cache, stage) in sources
            .warm_cache
            .iter()
            .flat_map(|warm_cache| [(warm_cache, sources.stage), (warm_cache, WarmStage::KernelOnly)])
        {
            match self.warm_cache_entry(stage, warm_cache) {
                Ok((memory, _)) => memory.discard_or_warn(),
                Err(error) => tracing::warn!("cannot find the warm guest that failed: {}", causes(&error)),
            }
        }
        Ok(("a cold boot", Started { machine, has_resumed: false, notices }))
    }
}
