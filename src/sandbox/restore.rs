//! Starts a guest the quickest way that works: from its own memory, from that of a guest that has only booted, or cold.

use super::machine::{Blueprint, Machine, NoBoot};
use super::memory::{Fit, Memory, Still, in_memory};
use crate::error::causes;
use crate::image::{initramfs, sha256};
use crate::protocol::{Request, Root};
use crate::vm::{self, Disk};
use anyhow::Result;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

pub const BOOTED: &str = "booted-";
pub const BUILD: &str = "build of sbx";
pub const IMAGE: &str = "image";
/// Those that were used last. Each size of guest has its own.
const KEPT: usize = 8;
/// The guest's kernel takes two seconds to report what the boot has freed, and that need then not be saved.
const SETTLING: Duration = Duration::from_millis(2300);

/// Where a guest may start from.
pub struct Origins {
    pub own: Option<Memory>,
    /// The folder of booted guests. Absent for a cold start.
    pub shelf: Option<PathBuf>,
}

pub struct Started {
    pub machine: Machine,
    pub has_resumed: bool,
    /// What was tried in vain.
    pub notices: Vec<String>,
}

fn reason(error: &anyhow::Error) -> String {
    causes(error).trim_start_matches(&format!("{NoBoot}: ")).into()
}

impl Blueprint<'_> {
    /// What a guest that has only booted depends on.
    fn machine_fit(&self) -> Result<Fit> {
        let sizes = self.disk_paths().map(|(path, _)| path.metadata().map(|found| found.len()).ok());
        let parts = [
            (BUILD, initramfs::build_id()?),
            ("processor", sha256(vm::processor().as_bytes())),
            ("back end", format!("{} {}", self.engine.kind().name(), self.engine.version())),
            ("size", format!("{} {} {sizes:?}", self.size.cpus, self.size.memory)),
            (IMAGE, self.image.manifest()?.id),
        ];
        Ok(parts.into_iter().map(|(what, value)| (what.into(), value)).collect())
    }

    pub fn fit(&self) -> Result<Fit> {
        let places = Vec::from_iter(self.shares.iter().map(|share| (&share.target, share.read_only)));
        Ok(self.machine_fit()?.into_iter().chain([("set of folders".into(), format!("{places:?}"))]).collect())
    }

    /// It gets empty disks of the same sizes and no share, so that nothing of one sandbox's can reach another.
    async fn save_booted(&self, memory: &Memory) -> Result<()> {
        let empty = |(path, writable): (PathBuf, bool)| {
            let file = in_memory(&[])?;
            file.set_len(path.metadata()?.len())?;
            let file =
                File::options().read(true).write(writable).open(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
            anyhow::Ok(Disk { file, writable })
        };
        let ([base, layer, own], changes) = (self.disk_paths().map(empty), memory.0.with_extension("changes"));
        let bare =
            Blueprint { shares: &[], changes: changes.clone(), proxy: None, root: Root::Sandbox, ..self.clone() };
        let raised = bare.raise([base?, layer?, own?], None, || Ok(()), None).await;
        let _ = std::fs::remove_dir_all(changes);
        let mut machine = raised?;
        tokio::time::sleep(SETTLING).await;
        let still = machine.controls.hold().await;
        machine.processes.kill().await;
        memory.write(self.machine_fit()?, &Still { files: Vec::new(), ..still? })
    }

    /// Makes it if there is none that fits.
    async fn booted(&self, shelf: &Path) -> Result<(Memory, Still)> {
        let fit = self.machine_fit()?;
        let memory = Memory(shelf.join(format!("{BOOTED}{}", &sha256(format!("{fit:?}").as_bytes())[..12])));
        if let Ok(still) = memory.read_for(&fit) {
            let _ = File::open(&memory.0).and_then(|folder| folder.set_modified(SystemTime::now()));
            return Ok((memory, still));
        }
        crate::home::create_private(shelf)?;
        let lock = File::create(shelf.join("boot.lock"))?;
        while lock.try_lock().is_err() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        if memory.read_for(&fit).is_err() {
            let mut others = Vec::from_iter(
                shelf.read_dir()?.flatten().filter(|entry| entry.file_name().to_string_lossy().starts_with(BOOTED)),
            );
            others.sort_by_cached_key(|entry| {
                std::cmp::Reverse(entry.metadata().and_then(|found| found.modified()).ok())
            });
            others.iter().skip(KEPT - 1).for_each(|entry| drop(std::fs::remove_dir_all(entry.path())));
            memory.discard()?;
            self.save_booted(&memory).await?;
        }
        memory.read_for(&fit).map(|still| (memory, still))
    }

    pub async fn start(&self, origins: Origins) -> Result<Started> {
        let (mut notices, mut suspect) = (Vec::new(), None);
        if let Some(own) = origins.own.filter(Memory::exists) {
            let disks = self.disks().await?;
            let resumed = async {
                self.raise(
                    disks,
                    Some(own.read_for(&self.fit()?)?),
                    || own.discard(),
                    Some(|identity| Request::Thaw(Some(identity))),
                )
                .await
            };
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
            let restored = match self.booted(shelf).await {
                Err(error) if error.is::<NoBoot>() => return Err(error),
                Err(error) => Err(error),
                Ok((memory, still)) => {
                    suspect = Some(memory);
                    self.raise(self.disks().await?, Some(still), || Ok(()), Some(Request::Start)).await
                }
            };
            match restored {
                Ok(machine) => return Ok(Started { machine, has_resumed: false, notices }),
                Err(error) => notices.push(format!("booting cold, since a quick start failed: {}", reason(&error))),
            }
        }
        let machine = self.boot().await?;
        // Only now is it clear that the fault was not this sandbox's.
        let _ = suspect.map(|memory| memory.discard());
        Ok(Started { machine, has_resumed: false, notices })
    }
}
