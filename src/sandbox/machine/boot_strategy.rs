//! Starts a guest the quickest way that works: from its own memory, from that of a guest that has booted, or cold.

use super::boot::{InitMode, Machine, VmConfig};
use super::boot_error::BootError;
use super::memory_snapshot::{CompatKey, Memory, VmSnapshot};
use super::warm_cache::{DISK, Stage};
use anyhow::{Context as _, Result, anyhow};
use sbx_base::error::causes;
use sbx_host::sparse;
use std::fs::File;
use std::path::PathBuf;

/// Where a guest may start from.
pub struct Origins {
    pub own: Option<Memory>,
    /// The folder of booted guests. Absent for a cold start.
    pub shelf: Option<PathBuf>,
    /// Furnished only if its disk has never been used, since that is written anew.
    pub stage: Stage,
}

pub struct Started {
    pub machine: Machine,
    pub has_resumed: bool,
    /// What was tried in vain.
    pub notices: Vec<String>,
}

fn reason(error: &anyhow::Error) -> String {
    match error.downcast_ref::<BootError>() {
        Some(failure) => format!("{}{}", failure.cause, failure.console),
        None => causes(error),
    }
}

impl VmConfig<'_> {
    /// What its own saved memory depends on.
    pub fn fit(&self) -> Result<CompatKey> {
        let places = Vec::from_iter(self.shares.iter().map(|share| (&share.target, share.read_only)));
        Ok(self.machine_fit()?.into_iter().chain([("set of folders".into(), format!("{places:?}"))]).collect())
    }

    async fn restore(&self, stage: Stage, memory: &Memory, still: VmSnapshot) -> Result<Machine> {
        if stage == Stage::Bare {
            return self.boot(self.disks().await?, Some(still), || Ok(()), InitMode::Start).await;
        }
        let (saved, disks) = (File::open(memory.0.join(DISK))?, self.disks().await?);
        let disk = disks[2].file.try_clone()?;
        anyhow::ensure!(saved.metadata()?.len() == disk.metadata()?.len(), "a saved disk is cut short");
        // Before the VM starts, since that measures the disk.
        sparse::clear(&disk, disk.metadata()?.len())?;
        let copying = std::thread::spawn(move || sparse::fill(&saved, &disk));
        let copied = || copying.join().map_err(|_| anyhow!("its disk was not copied"))?;
        self.boot(disks, Some(still), copied, InitMode::Adopt).await
    }

    pub async fn start(&self, origins: Origins) -> Result<Started> {
        let mut notices = Vec::new();
        if let Some(own) = origins.own.filter(Memory::exists) {
            let disks = self.disks().await?;
            let resumed =
                async { self.boot(disks, Some(own.read_for(&self.fit()?)?), || own.discard(), InitMode::Thaw).await };
            match resumed.await {
                Ok(machine) => return Ok(Started { machine, has_resumed: true, notices }),
                Err(error) => notices.push(format!(
                    "{} boots with all its files, but its programs cannot be resumed: {}",
                    self.hostname,
                    reason(&error)
                )),
            }
            own.discard()?;
        }
        if let Some(shelf) = &origins.shelf {
            let restored = match self.booted(origins.stage, shelf).await {
                // That was a cold boot, and the caller knows when to try one again.
                Err(error) if error.downcast_ref::<BootError>().is_some_and(|it| it.is_transient) => return Err(error),
                Err(error) => Err(error),
                Ok((memory, still)) => self.restore(origins.stage, &memory, still).await,
            };
            match restored {
                Ok(machine) => return Ok(Started { machine, has_resumed: false, notices }),
                Err(error) => notices.push(format!("booting cold, since a quick start failed: {}", reason(&error))),
            }
        }
        let disks = self.disks().await?;
        if origins.stage != Stage::Bare {
            sparse::overwrite(&File::open(self.image.blank())?, &disks[2].file).context("cannot write its disk")?;
        }
        let machine = self.boot(disks, None, || Ok(()), InitMode::Start).await?;
        // Only now is it clear that the fault was not this sandbox's. The later saved guest is made from the bare one.
        for (shelf, stage) in origins.shelf.iter().flat_map(|shelf| [(shelf, origins.stage), (shelf, Stage::Bare)]) {
            let _ = self.place(stage, shelf).and_then(|(memory, _)| memory.discard());
        }
        Ok(Started { machine, has_resumed: false, notices })
    }
}
