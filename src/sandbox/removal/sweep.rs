//! Finds and clears what killed commands left behind.

use super::trash::delete;
use crate::model::store::entries;
use crate::{Keep, Sandbox, Store};
use anyhow::Result;
use sbx_base::progress::Silent;
use sbx_workspace::clone::Repository;
use std::fs::File;
use std::path::PathBuf;

/// What a sweep does about a sandbox that another process is removing.
#[derive(Clone, Copy, PartialEq)]
enum IfBusy {
    Wait,
    Skip,
}

impl Sandbox {
    /// Memory that was being saved or deleted, and objects that were being fetched into the user's repositories.
    pub(crate) fn leftovers(&self) -> Vec<PathBuf> {
        let mut found = Vec::new();
        if !self.is_running() {
            let memory = ["unfinished", "spent"].map(|stage| self.memory().0.with_extension(stage));
            found.extend(memory.into_iter().filter(|path| path.exists()));
        }
        let cloning = self.spec().ok().and_then(|spec| spec.clone);
        for part in cloning.iter().flat_map(|cloning| cloning.parts()) {
            if let Ok(repository) = Repository::open(&part.host) {
                found.extend(repository.abandoned_quarantines());
            }
        }
        found
    }

    fn is_abandoned(&self) -> bool {
        let is_ownerless = File::open(self.owner_path()).is_ok_and(|owner| owner.try_lock_shared().is_ok());
        (is_ownerless && self.state() == "stopped") || (self.has_expired() && !self.is_running())
    }
}

impl Store {
    /// Clears up after commands that were killed, leases that have run out, and the trash.
    pub fn sweep(&self) {
        self.sweep_with(IfBusy::Wait);
    }

    /// For a supervisor that is ending, since a removal may be waiting for that.
    pub(crate) fn sweep_without_waiting(&self) {
        self.sweep_with(IfBusy::Skip);
    }

    /// A failure here must not stop the command at hand. The next sweep tries again, and `prune` reports it.
    fn sweep_with(&self, if_busy: IfBusy) {
        for sandbox in self.list().unwrap_or_default().iter().filter(|sandbox| sandbox.is_abandoned()) {
            let _ = self.remove_abandoned(sandbox, if_busy);
        }
        let _ = self.clear_unfinished();
        let _ = self.sweep_trash();
    }

    /// One that may have work to save becomes an ordinary sandbox instead.
    fn remove_abandoned(&self, sandbox: &Sandbox, if_busy: IfBusy) -> Result<()> {
        let Some(lock) = sandbox.lock_for_removal(|| Ok(if_busy == IfBusy::Wait))? else { return Ok(()) };
        if !sandbox.is_abandoned() {
            return Ok(());
        }
        if sandbox.cloned_mark().exists() || sandbox.has_held_changes() {
            return sandbox.keep();
        }
        self.remove_locked(sandbox, &lock, Keep::OldCopies, &Silent)
    }

    /// Folders in the store that no sandbox could be named. The lock keeps a new one from being made meanwhile.
    fn unfinished(&self) -> Option<(File, Vec<PathBuf>)> {
        let is_ours = |name: &&String| *name == crate::model::store::UNFINISHED || name.starts_with(".removed-");
        let names = entries(&self.folder).ok()?;
        let mut found = Vec::from_iter(names.iter().filter(is_ours).map(|name| self.folder.join(name)));
        if found.is_empty() {
            return None;
        }
        let lock = sbx_base::versioned_file::try_lock_folder(&self.folder)?;
        found.retain(|path| path.exists());
        Some((lock, found))
    }

    fn clear_unfinished(&self) -> Result<()> {
        if let Some((_lock, found)) = self.unfinished() {
            found.iter().try_for_each(|path| delete(path))?;
        }
        crate::model::staging_dir::abandoned(&self.drafts).iter().try_for_each(|path| delete(path))
    }

    pub(crate) fn leftovers(&self) -> Result<Vec<PathBuf>> {
        let mut found = crate::model::staging_dir::abandoned(&self.drafts);
        found.extend(self.unfinished().into_iter().flat_map(|(_, found)| found));
        found.extend(self.list()?.iter().flat_map(Sandbox::leftovers));
        // Several sandboxes may be clones of one repository.
        found.sort();
        found.dedup();
        Ok(found)
    }

    /// More than a sweep has time for.
    pub fn clear_leftovers(&self) -> Result<()> {
        self.clear_unfinished()?;
        self.sweep_trash()?;
        for sandbox in self.list()? {
            // A guest needs its disk's lock to start, and so cannot begin to save its memory meanwhile.
            let disk = File::open(sandbox.disk()).ok().filter(|disk| disk.try_lock_shared().is_ok());
            let is_safe = |path: &&PathBuf| disk.is_some() || !path.starts_with(&sandbox.folder);
            sandbox.leftovers().iter().filter(is_safe).try_for_each(|path| delete(path))?;
        }
        Ok(())
    }
}
