//! Saves a sandbox as it is, and takes it back there.

use crate::{Environment, Keep, Name, Sandbox, StopMode};
use anyhow::Result;
use sbx_audit::{Event, Kind};
use sbx_base::error::hinted;
use sbx_host::sparse;
use std::fs;

impl Environment<'_> {
    pub fn save_snapshot(&self, sandbox: &Sandbox, name: &Name) -> Result<()> {
        self.snapshots().check_free(name)?;
        let (draft, spec) = (self.copy_of(sandbox, name, true)?, sandbox.spec()?);
        draft.sandbox.write_label(&spec, &sandbox.name)?;
        self.snapshots().add(draft)?;
        self.store.note(&sandbox.name, Event::new(Kind::Lifecycle, "snapshot").with("snapshot", name));
        self.warn_about_copy(sandbox, &spec)
    }

    /// Its disk and its programs go back. Its rules, its secrets and the record of its changes to the host stay as they are.
    /// The disk that it had goes to the trash, and a clone's work is fetched first, unless that is `forced`.
    pub fn roll_back(&self, sandbox: &Sandbox, snapshot: &Sandbox, forced: bool) -> Result<()> {
        let (name, spec) = (&sandbox.name, sandbox.spec()?);
        if snapshot.spec()?.id != spec.id {
            return Err(hinted(
                format!("{} is a snapshot of another sandbox than {name}", snapshot.name),
                format!("sbx create --from {}", snapshot.name),
            ));
        }
        sandbox.check_shares(&spec)?;
        let draft = self.copy_of(snapshot, name, true)?;
        let copy = &draft.sandbox;
        let force = format!("sbx snapshot restore -f {name} {}", snapshot.name);
        let saved = if forced { None } else { self.save_clone(sandbox, &force)? };
        let lock = match saved {
            Some(lock) => lock,
            None => sandbox
                .seize(StopMode::Graceful)?
                .ok_or_else(|| hinted(format!("{name} was removed"), "sbx trash ls"))?,
        };
        sandbox.release_disk(&lock, StopMode::Graceful)?;
        // A command that makes a copy meanwhile waits for one of the two disks.
        let disks =
            [crate::machine::boot::open(&sandbox.disk(), false)?, crate::machine::boot::open(&copy.disk(), false)?];
        for disk in &disks {
            disk.lock()?;
        }
        if !sandbox.unused_mark().exists() {
            self.trash_disk(sandbox)?;
        }
        // In this order, a crash leaves no memory beside a disk that it does not fit.
        sandbox.memory().discard()?;
        let _ = fs::remove_dir_all(sandbox.folder.join("jobs"));
        for part in ["disk.ext4", "jobs", "memory"].into_iter().filter(|part| copy.folder.join(part).exists()) {
            fs::rename(copy.folder.join(part), sandbox.folder.join(part))?;
            crate::machine::memory_snapshot::sync_parent(&sandbox.disk())?;
        }
        drop((disks, lock));
        self.store.note(name, Event::new(Kind::Lifecycle, "restore").with("snapshot", &snapshot.name));
        if spec.clone.is_none() {
            self.progress.notice(&format!(
                "your folder was not rolled back; `sbx undo {name}` takes back the guest's changes there"
            ));
        }
        if sandbox.is_paused() { self.start(sandbox) } else { Ok(()) }
    }

    /// Puts its disk in the trash, with all that it takes to run. It has both names until the sandbox gets another disk.
    fn trash_disk(&self, sandbox: &Sandbox) -> Result<()> {
        let draft = self.store.draft(&sandbox.name)?;
        let old = &draft.sandbox;
        sandbox.copy_all_but_disk(old)?;
        if fs::hard_link(sandbox.disk(), old.disk()).is_err() {
            sparse::copy(&sandbox.disk(), &old.disk())?;
        }
        // As in a removed sandbox, this has a sweep take the secrets out if this command is killed.
        fs::write(old.removal_lock_path(), "")?;
        rustix::fs::syncfs(fs::File::open(&old.folder)?)?;
        let trash = self.store.trash()?;
        let entry = trash.take_in(&sandbox.name, &old.folder)?;
        crate::machine::memory_snapshot::sync_parent(&entry.sandbox.folder)?;
        trash.settle(&entry, Keep::Everything, self.progress)
    }
}
