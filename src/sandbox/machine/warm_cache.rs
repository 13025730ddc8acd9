//! Guests that were booted once and saved, so that sandboxes need not boot. Nothing of one sandbox's is ever in one.

use super::boot::{InitMode, Machine, VmConfig};
use super::guest_env;
use super::memory_snapshot::{CompatKey, MemorySnapshot, VmSnapshot};
use crate::file_ops::delete_or_warn;
use anyhow::Result;
use sbx_base::hash::sha256;
use sbx_host::sparse;

use sbx_protocol::{Mount, Request};
use sbx_vmm::{BackendKind, Disk, RamMode};
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

/// How the name of each entry starts.
pub const ENTRY_PREFIX: &str = "booted-";

pub const DISK: &str = "disk.ext4";
/// So many entries stay, the most recently used. Each size of guest, and each agent, has its own.
const MAX_ENTRIES: usize = 12;
/// The guest's kernel takes two seconds to report what the boot has freed, and that need then not be saved.
const FREE_PAGE_DELAY: Duration = Duration::from_millis(2300);
/// Emulation translates code when it first runs, anew after each restore. So while one vCPU personalises the guest,
/// this shell has another translate what a command needs.
const WARM_UP_SCRIPT: &str = r#"echo; read -r cue; exec "$0" -lc :"#;

/// How far a saved guest has come.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WarmStage {
    /// It has touched no disk, so it takes any.
    KernelOnly,
    /// It has its root file system and all that sandboxes have in common, on a disk that is saved with it.
    Provisioned,
}

/// A nameless disk that is all holes, and as long as the one at `path`.
fn empty_like(path: &Path, writable: bool, folder: &Path) -> Result<Disk> {
    let named = tempfile::NamedTempFile::new_in(folder)?;
    named.as_file().set_len(path.metadata()?.len())?;
    Ok(Disk { file: File::options().read(true).write(writable).open(&named)?, writable })
}

/// Reads an entry, and marks it as recently used.
fn read_entry(memory: MemorySnapshot, compat_key: &CompatKey) -> Result<(MemorySnapshot, VmSnapshot)> {
    let vm_snapshot = memory.read_compatible(compat_key)?;
    // The time only decides the order of eviction.
    let _ = File::open(&memory.0).and_then(|folder| folder.set_modified(SystemTime::now()));
    Ok((memory, vm_snapshot))
}

/// Leaves a place for one more entry. The caller has the cache's lock.
fn evict_oldest(warm_cache: &Path) -> Result<()> {
    let mut all = Vec::from_iter(
        warm_cache.read_dir()?.flatten().filter(|entry| entry.file_name().to_string_lossy().starts_with(ENTRY_PREFIX)),
    );
    all.sort_by_cached_key(|entry| std::cmp::Reverse(entry.metadata().and_then(|found| found.modified()).ok()));
    for entry in all.iter().skip(MAX_ENTRIES - 1) {
        delete_or_warn(&entry.path());
    }
    Ok(())
}

impl VmConfig<'_> {
    fn compat_key_at(&self, stage: WarmStage) -> Result<CompatKey> {
        let mut compat_key = self.base_compat_key()?;
        if stage != WarmStage::KernelOnly {
            let layer = self.image.layer().metadata()?;
            let furnishing = format!("Furnished {} {:?} {:?}", layer.ino(), layer.modified()?, self.common);
            compat_key.insert("furnishing".into(), sha256(furnishing.as_bytes()));
        }
        Ok(compat_key)
    }

    /// Boots a guest to `stage`, and returns it with its writable disk. A kernel-only one gets empty disks.
    async fn boot_template(&self, stage: WarmStage, warm_cache: &Path, changes: PathBuf) -> Result<(Machine, File)> {
        let nameless = VmConfig {
            shares: &[],
            changes,
            proxy: None,
            hostname: "sbx",
            own: guest_env::blanks(""),
            disk_work: None,
            ..self.clone()
        };
        let [base, layer, own] = self.disk_paths().map(|(path, writable)| {
            if stage == WarmStage::KernelOnly || writable {
                empty_like(&path, writable, warm_cache)
            } else {
                Ok(Disk { file: File::open(path)?, writable })
            }
        });
        let disks = [base?, layer?, own?];
        let disk = disks[2].file.try_clone()?;
        if stage == WarmStage::KernelOnly {
            let machine = nameless.boot(disks, None, || Ok(()), InitMode::Nothing).await?;
            if self.engine.ram_mode() != RamMode::Streamed {
                tokio::time::sleep(FREE_PAGE_DELAY).await;
            }
            return Ok((machine, disk));
        }
        sparse::fill(&File::open(self.image.blank())?, &disk)?;
        let (_, bare) = Box::pin(self.find_or_save(WarmStage::KernelOnly, warm_cache)).await?;
        let machine = nameless.boot(disks, Some(bare), || Ok(()), InitMode::Start).await?;
        // So that what a start reads is in memory.
        let filled = VmConfig { own: guest_env::blanks("\n"), ..nameless };
        if let Some(personalise) = filled.request(InitMode::Personalise, machine.controls.token)? {
            machine.guest.ask(&personalise).await?;
        }
        if self.engine.kind() == BackendKind::Tcg && self.size.cpus > 1 {
            let mount = Mount { target: format!("/tmp/{}", sbx_base::random::hex::<8>()?), read_only: false };
            // It only saves time, and an image may lack what it needs.
            let _ = machine.guest.ask(&Request::WarmUp(mount, guest_env::login_shell(WARM_UP_SCRIPT))).await;
        }
        // So that the disk is whole by itself.
        machine.guest.output(guest_env::login_shell("sync")).await?;
        Ok((machine, disk))
    }

    pub fn warm_cache_entry(&self, stage: WarmStage, warm_cache: &Path) -> Result<(MemorySnapshot, CompatKey)> {
        let compat_key = self.compat_key_at(stage)?;
        Ok((
            MemorySnapshot(
                warm_cache.join(format!("{ENTRY_PREFIX}{}", &sha256(format!("{compat_key:?}").as_bytes())[..12])),
            ),
            compat_key,
        ))
    }

    /// The caller has the cache's lock.
    async fn find_or_save(&self, stage: WarmStage, warm_cache: &Path) -> Result<(MemorySnapshot, VmSnapshot)> {
        let (memory, compat_key) = self.warm_cache_entry(stage, warm_cache)?;
        if memory.read_compatible(&compat_key).is_err() {
            let guest = if stage == WarmStage::KernelOnly { "a bare kernel" } else { "this image" };
            tracing::info!("booting {guest} once, to save it in the warm cache");
            evict_oldest(warm_cache).and_then(|()| memory.discard())?;
            let changes =
                tempfile::Builder::new().prefix(&format!("{ENTRY_PREFIX}000000000000")).tempdir_in(warm_cache)?;
            let (mut machine, disk) = self.boot_template(stage, warm_cache, changes.path().into()).await?;
            let vm_snapshot =
                async { machine.guest.ask(&Request::PrepareTemplate).await.and(machine.controls.snapshot().await) };
            let vm_snapshot = tokio::time::timeout(Duration::from_secs(120), vm_snapshot).await;
            machine.processes.kill().await;
            if stage == WarmStage::KernelOnly && self.engine.ram_mode() != RamMode::Streamed {
                // The kernel fills its initramfs with this when it frees that, and takes half a minute to report it.
                sparse::punch_out(&machine.controls.ram.file, &vec![0xcc; 2 << 20])?;
            }
            memory.write_with(
                compat_key.clone(),
                &VmSnapshot { file_server_state: Vec::new(), ..vm_snapshot?? },
                |folder| sparse::copy_without_zeros(&disk, &folder.join(DISK)),
            )?;
        }
        read_entry(memory, &compat_key)
    }

    /// Boots and saves a guest first, if the cache has no compatible one.
    pub async fn warm_snapshot(&self, stage: WarmStage, warm_cache: &Path) -> Result<(MemorySnapshot, VmSnapshot)> {
        let (memory, compat_key) = self.warm_cache_entry(stage, warm_cache)?;
        if let Ok(found) = read_entry(memory, &compat_key) {
            return Ok(found);
        }
        sbx_base::home::create_private(warm_cache)?;
        let lock = File::create(warm_cache.join("boot.lock"))?;
        while lock.try_lock().is_err() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        self.find_or_save(stage, warm_cache).await
    }
}
