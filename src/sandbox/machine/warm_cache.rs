//! Guests that were booted once and saved, so that sandboxes need not boot. Nothing of one sandbox's is ever in one.

use super::boot::{InitMode, Machine, VmConfig};
use super::guest_env;
use super::memory_snapshot::{CompatKey, Memory, VmSnapshot, in_memory};
use anyhow::Result;
use sbx_base::hash::sha256;
use sbx_host::sparse;
use sbx_image::initramfs;
use sbx_protocol::{Mount, Request};
use sbx_vmm::{Disk, Kind};
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

pub const BOOTED: &str = "booted-";
pub const BUILD: &str = "build of sbx";
pub const IMAGE: &str = "image";
pub const DISK: &str = "disk.ext4";
/// Those that were used last. Each size of guest, and each agent, has its own.
const KEPT: usize = 12;
/// The guest's kernel takes two seconds to report what the boot has freed, and that need then not be saved.
const SETTLING: Duration = Duration::from_millis(2300);
/// Emulation translates code when it first runs, anew after each restore. So while one processor adopts the guest,
/// this shell has another translate what a command needs.
const REHEARSAL: &str = r#"echo; read -r cue; exec "$0" -lc :"#;

/// How far a saved guest has come.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    /// It has touched no disk, so it takes any.
    Bare,
    /// It has its root file system and all that sandboxes have in common, on a disk that is saved with it.
    Furnished,
}

fn reopen(file: &File, writable: bool) -> Result<Disk> {
    Ok(Disk {
        file: File::options().read(true).write(writable).open(sbx_host::process::descriptor_path(file))?,
        writable,
    })
}

/// It then counts as used last.
fn take(memory: Memory, fit: &CompatKey) -> Result<(Memory, VmSnapshot)> {
    let still = memory.read_for(fit)?;
    let _ = File::open(&memory.0).and_then(|folder| folder.set_modified(SystemTime::now()));
    Ok((memory, still))
}

/// Under the shelf's lock.
fn make_room(shelf: &Path) -> Result<()> {
    let mut all = Vec::from_iter(
        shelf.read_dir()?.flatten().filter(|entry| entry.file_name().to_string_lossy().starts_with(BOOTED)),
    );
    all.sort_by_cached_key(|entry| std::cmp::Reverse(entry.metadata().and_then(|found| found.modified()).ok()));
    all.iter().skip(KEPT - 1).for_each(|entry| drop(std::fs::remove_dir_all(entry.path())));
    Ok(())
}

impl VmConfig<'_> {
    /// What any saved guest depends on.
    pub fn machine_fit(&self) -> Result<CompatKey> {
        let sizes = self.disk_paths().map(|(path, _)| path.metadata().map(|found| found.len()).ok());
        let parts = [
            (BUILD, initramfs::build_id()?),
            ("processor", sha256(sbx_vmm::processor().as_bytes())),
            ("back end", format!("{} {}", self.engine.kind().name(), self.engine.version())),
            ("size", format!("{} {} {sizes:?}", self.size.cpus, self.size.memory)),
            (IMAGE, self.image.manifest()?.id),
        ];
        Ok(parts.into_iter().map(|(what, value)| (what.into(), value)).collect())
    }

    fn fit_at(&self, stage: Stage) -> Result<CompatKey> {
        let mut fit = self.machine_fit()?;
        if stage != Stage::Bare {
            let layer = self.image.layer().metadata()?;
            let furnishing = format!("{stage:?} {} {:?} {:?}", layer.ino(), layer.modified()?, self.common);
            fit.insert("furnishing".into(), sha256(furnishing.as_bytes()));
        }
        Ok(fit)
    }

    /// Returns it with its writable disk. A bare one gets empty disks of the right sizes.
    async fn boot_template(&self, stage: Stage, shelf: &Path, changes: PathBuf) -> Result<(Machine, File)> {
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
            let empty = in_memory(&[])?;
            empty.set_len(path.metadata()?.len())?;
            if stage == Stage::Bare || writable {
                reopen(&empty, writable)
            } else {
                Ok(Disk { file: File::open(path)?, writable })
            }
        });
        let disks = [base?, layer?, own?];
        let disk = disks[2].file.try_clone()?;
        if stage == Stage::Bare {
            let machine = nameless.boot(disks, None, || Ok(()), InitMode::Nothing).await?;
            tokio::time::sleep(SETTLING).await;
            return Ok((machine, disk));
        }
        sparse::fill(&File::open(self.image.blank())?, &disk)?;
        let (_, bare) = Box::pin(self.find_or_save(Stage::Bare, shelf)).await?;
        let machine = nameless.boot(disks, Some(bare), || Ok(()), InitMode::Start).await?;
        // So that what a start reads is in memory.
        let filled = VmConfig { own: guest_env::blanks("\n"), ..nameless };
        if let Some(adoption) = filled.request(InitMode::Adopt, machine.controls.token)? {
            machine.guest.ask(&adoption).await?;
        }
        if self.engine.kind() == Kind::Tcg && self.size.cpus > 1 {
            let mount = Mount { target: format!("/tmp/{}", sbx_base::random::hex::<8>()?), read_only: false };
            // It only saves time, and an image may lack what it needs.
            let _ = machine.guest.ask(&Request::Rehearse(mount, guest_env::login_shell(REHEARSAL))).await;
        }
        // So that the disk is whole by itself.
        machine.guest.output(guest_env::login_shell("sync")).await?;
        Ok((machine, disk))
    }

    pub fn place(&self, stage: Stage, shelf: &Path) -> Result<(Memory, CompatKey)> {
        let fit = self.fit_at(stage)?;
        Ok((Memory(shelf.join(format!("{BOOTED}{}", &sha256(format!("{fit:?}").as_bytes())[..12]))), fit))
    }

    /// Under the shelf's lock.
    async fn find_or_save(&self, stage: Stage, shelf: &Path) -> Result<(Memory, VmSnapshot)> {
        let (memory, fit) = self.place(stage, shelf)?;
        if memory.read_for(&fit).is_err() {
            make_room(shelf).and_then(|()| memory.discard())?;
            let changes = tempfile::Builder::new().prefix(&format!("{BOOTED}000000000000")).tempdir_in(shelf)?;
            let (mut machine, disk) = self.boot_template(stage, shelf, changes.path().into()).await?;
            let still = async { machine.guest.ask(&Request::Tidy).await.and(machine.controls.hold().await) };
            let still = tokio::time::timeout(Duration::from_secs(120), still).await;
            machine.processes.kill().await;
            if stage == Stage::Bare {
                // The kernel fills its initramfs with this when it frees that, and takes half a minute to report it.
                sparse::punch_out(&machine.controls.ram, &vec![0xcc; 2 << 20])?;
            }
            memory.write_with(fit.clone(), &VmSnapshot { files: Vec::new(), ..still?? }, |folder| {
                sparse::squeeze(&disk, &folder.join(DISK))
            })?;
        }
        take(memory, &fit)
    }

    /// Makes it if there is none that fits.
    pub async fn booted(&self, stage: Stage, shelf: &Path) -> Result<(Memory, VmSnapshot)> {
        let (memory, fit) = self.place(stage, shelf)?;
        if let Ok(found) = take(memory, &fit) {
            return Ok(found);
        }
        sbx_base::home::create_private(shelf)?;
        let lock = File::create(shelf.join("boot.lock"))?;
        while lock.try_lock().is_err() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        self.find_or_save(stage, shelf).await
    }
}
