//! The trash: what outlives a sandbox, bounded by age and by size.
//!
//! Every change is made under one lock, in steps from which the next sweep can finish the work of a killed command.

mod budget;
pub(super) mod restore;
#[cfg(test)]
mod tests;

use super::leftovers::leftovers_of;
use crate::config::{Config, TrashSettings};
use crate::file_ops::delete;
use crate::model::folder_ids;
use crate::model::name::Name;
use crate::model::sandbox::Sandbox;
use crate::model::spec::Spec;
use crate::model::store::{Store, entries};
use crate::model::trash_entry::TrashEntry;
use crate::{git, transfer};
use anyhow::{Context as _, Result};
use sbx_audit::{Event, Kind};
use sbx_base::error::{causes, hinted};
use sbx_base::progress::{Progress, Silent};
use sbx_base::time::HumanDuration;
use sbx_base::versioned_file::{self, Format};
use std::fs::{self, File};
use std::path::Path;

/// What of a removed sandbox goes to the trash.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Keep {
    /// Its disk, and the old copies of the user's files.
    Everything,
    OldCopies,
    Nothing,
}

/// What is being deleted has this name, so that no command takes the rest of it for whole.
const DISCARDED: &str = ".discarded";

/// The right to change the trash.
pub(crate) struct Trash<'a> {
    store: &'a Store,
    _lock: File,
}

pub(crate) fn lock_trash(store: &Store) -> Result<Trash<'_>> {
    Ok(Trash { store, _lock: versioned_file::lock_folder(&store.trash_folder, || ())? })
}

/// Discards what [`Store::find_trashed`] finds.
pub fn purge_trashed(store: &Store, name: &Name) -> Result<()> {
    let trash = lock_trash(store)?;
    let missing = || hinted(format!("there is no sandbox named {name}, nor one in the trash"), "sbx trash ls");
    trash.discard(&store.find_trashed(name)?.ok_or_else(missing)?, "purged")
}

/// Discards these entries, and so none that has come since the user was asked.
pub fn empty_trash(store: &Store, entries: &[TrashEntry]) -> Result<()> {
    let trash = lock_trash(store)?;
    entries.iter().filter(|entry| entry.sandbox.folder.exists()).try_for_each(|entry| trash.discard(entry, "emptied"))
}

/// For when the host's disk is short of space: drops trashed disks, the oldest first, until `is_enough`.
/// Old copies stay. Returns whether there is enough now.
pub fn drop_trashed_disks(store: &Store, progress: &dyn Progress, is_enough: impl Fn() -> bool) -> Result<bool> {
    if is_enough() || !store.trash_folder.exists() {
        return Ok(is_enough());
    }
    let trash = lock_trash(store)?;
    for entry in store.trashed()?.iter().rev().filter(|entry| entry.has_disk()) {
        if is_enough() {
            break;
        }
        progress.notice(&format!("space is short, so the trash drops the disk of {entry}"));
        trash.evict_disk(entry, "space")?;
    }
    Ok(is_enough())
}

/// Finishes what killed commands began, and drops what is too old. It leaves a trash that is being changed alone.
pub(crate) fn sweep_trash(store: &Store) -> Result<()> {
    let Some(lock) = versioned_file::try_lock_folder(&store.trash_folder) else { return Ok(()) };
    let trash = Trash { store, _lock: lock };
    let settings = trash.settings();
    // One entry that cannot be dealt with must not keep the others for ever.
    let mut outcome = delete(&store.trash_folder.join(DISCARDED));
    for entry in store.trashed()? {
        let has_expired = settings.is_some_and(|settings| settings.has_expired(entry.age()));
        let swept = if has_expired && !entry.is_in_use() {
            trash.discard(&entry, "age")
        } else {
            trash.finish_interrupted(&entry)
        };
        outcome = outcome.and(swept);
    }
    if let Some(settings) = settings {
        trash.enforce_disk_budget(&settings, &Silent)?;
    }
    outcome
}

impl Trash<'_> {
    /// `None` while `config.toml` is broken. Nothing is dropped then, since the user may have asked for more.
    fn settings(&self) -> Option<TrashSettings> {
        Config::load(&self.store.home).ok().map(|config| config.trash)
    }

    /// Moves a sandbox's folder here. [`Self::finish_adding`] must follow.
    pub(crate) fn take_in(&self, name: &Name, folder: &Path) -> Result<TrashEntry> {
        let taken = self.store.trashed()?;
        let mut millis = u64::try_from(std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis())?;
        while taken.iter().any(|entry| entry.millis == millis) {
            millis += 1;
        }
        let entry = TrashEntry::new(&self.store.trash_folder, millis, name);
        fs::rename(folder, &entry.sandbox.folder).with_context(|| format!("cannot remove {}", folder.display()))?;
        Ok(entry)
    }

    /// Takes out of a new entry what is not to be kept, and frees space for the rest.
    pub(crate) fn finish_adding(&self, entry: &TrashEntry, keep: Keep, progress: &dyn Progress) -> Result<()> {
        self.detach(entry, progress)?;
        match keep {
            Keep::Nothing => return self.purge_with_earlier_disks(entry),
            Keep::OldCopies => self.drop_disk(entry)?,
            Keep::Everything => {}
        }
        let Some(settings) = self.settings().filter(|_| entry.sandbox.folder.exists()) else { return Ok(()) };
        self.enforce_copy_budget(&settings, progress)?;
        self.enforce_disk_budget(&settings, progress)?;
        announce(entry, &settings, progress);
        Ok(())
    }

    /// Deletes an entry's secrets, and what only a live sandbox has. The removal lock goes last, as the mark of that.
    fn detach(&self, entry: &TrashEntry, progress: &dyn Progress) -> Result<()> {
        let sandbox = &entry.sandbox;
        if let Err(error) = sbx_secrets::Store::forget(&sandbox.folder) {
            progress.notice(&format!(
                "the secrets of {} may still be in the keychain: {}",
                sandbox.name,
                causes(&error)
            ));
        }
        delete(&sbx_secrets::Store::path(&sandbox.folder))?;
        delete(&sandbox.folder.join("ca.json"))?;
        // A killed command's copy of either.
        for name in entries(&sandbox.folder)?.iter().filter(|name| name.starts_with(".tmp")) {
            delete(&sandbox.folder.join(name))?;
        }
        // Its processes hold placeholders and certificates that are gone now. It flushed its disk when it paused.
        sandbox.memory_snapshot().discard()?;
        for path in leftovers_of(sandbox) {
            delete(&path)?;
        }
        // Neither of these is a reason to keep it.
        if let Err(error) = self.store.keep_logs(sandbox) {
            tracing::warn!("cannot keep the logs of {}: {}", sandbox.name, causes(&error));
        }
        // The errors are left out, since they may quote the repository's config.
        if self.store.find(&sandbox.name).is_none() {
            if git::remove_remote(sandbox).is_err() {
                tracing::warn!("cannot remove the git remote {}", sandbox.remote());
            }
            if transfer::drop_merged_refs(sandbox).is_err() {
                tracing::warn!("cannot remove the merged refs of {}", sandbox.remote());
            }
        }
        delete(&sandbox.removal_lock_path())
    }

    fn finish_interrupted(&self, entry: &TrashEntry) -> Result<()> {
        let sandbox = &entry.sandbox;
        if sandbox.removal_lock_path().exists() {
            self.detach(entry, &Silent)?;
        }
        let is_stripped =
            || Ok::<_, anyhow::Error>(sandbox.changes_folder().exists() && spare_parts(sandbox)?.is_empty());
        if !entry.has_disk() && !is_stripped()? {
            self.drop_disk(entry)?;
        }
        Ok(())
    }

    /// Leaves only its old copies, with the spec that says where they belong. With none, it leaves nothing,
    /// unless its name would then lead `undo` to an earlier sandbox's changes.
    fn drop_disk(&self, entry: &TrashEntry) -> Result<()> {
        let sandbox = &entry.sandbox;
        delete(&sandbox.disk())?;
        if !entry.has_old_copies() && !self.store.predecessor(sandbox)?.is_some_and(|earlier| earlier.has_old_copies())
        {
            return self.delete_whole(&sandbox.folder);
        }
        // Environment variables often hold secrets, and only a restore has a use for them.
        if let Ok(spec) = sandbox.spec()
            && !spec.env.is_empty()
        {
            Spec { env: Default::default(), ..spec }.save(&sandbox.spec_path())?;
        }
        spare_parts(sandbox)?.iter().try_for_each(|part| delete(part))
    }

    fn evict_disk(&self, entry: &TrashEntry, reason: &str) -> Result<()> {
        self.finish_interrupted(entry)?;
        self.drop_disk(entry)?;
        self.note(entry, "disk", reason);
        Ok(())
    }

    fn discard(&self, entry: &TrashEntry, reason: &str) -> Result<()> {
        if entry.sandbox.removal_lock_path().exists() {
            self.detach(entry, &Silent)?;
        }
        self.delete_whole(&entry.sandbox.folder)?;
        self.note(entry, "all", reason);
        Ok(())
    }

    /// The earlier disks are those that the sandbox had before it was rolled back to a snapshot.
    fn purge_with_earlier_disks(&self, entry: &TrashEntry) -> Result<()> {
        let id_of = |entry: &TrashEntry| entry.sandbox.spec().ok().map(|spec| spec.id);
        let id = id_of(entry);
        self.delete_whole(&entry.sandbox.folder)?;
        let is_earlier =
            |other: &&TrashEntry| other.sandbox.name == entry.sandbox.name && id.is_some() && id_of(other) == id;
        self.store.trashed()?.iter().filter(is_earlier).try_for_each(|other| self.discard(other, "purged"))
    }

    fn delete_whole(&self, folder: &Path) -> Result<()> {
        let discarded = self.store.trash_folder.join(DISCARDED);
        delete(&discarded)?;
        fs::rename(folder, &discarded).with_context(|| format!("cannot delete {}", folder.display()))?;
        delete(&discarded)
    }

    fn enforce_disk_budget(&self, settings: &TrashSettings, progress: &dyn Progress) -> Result<()> {
        let all = Vec::from_iter(self.store.trashed()?.into_iter().filter(TrashEntry::has_disk));
        let disks = Vec::from_iter(all.iter().map(|entry| (entry.size_of_disk(), entry.age())));
        let most = settings.max_disks;
        for (entry, goes) in all.iter().zip(budget::excess_disks(&disks, most)) {
            if goes {
                progress.notice(&format!("the trash keeps {most} of disks, so it drops that of {entry}"));
                self.evict_disk(entry, "size")?;
            }
        }
        Ok(())
    }

    fn enforce_copy_budget(&self, settings: &TrashSettings, progress: &dyn Progress) -> Result<()> {
        let most = settings.max_copies;
        let mut all = Vec::from_iter(self.store.trashed()?.into_iter().map(|entry| (entry.size_of_copies(), entry)));
        if all.iter().map(|(size, _)| size.0).sum::<u64>() <= most.0 {
            return Ok(());
        }
        // An empty record, which comes with a disk, must not push out a user's file.
        all.retain(|(_, entry)| entry.has_old_copies());
        let sizes = Vec::from_iter(all.iter().map(|(size, _)| *size));
        for ((_, entry), goes) in all.iter().zip(budget::excess_copies(&sizes, most)) {
            if !goes || entry.is_in_use() {
                continue;
            }
            progress.notice(&format!("the trash keeps {most} of old copies, so it drops those of {entry}"));
            if entry.has_disk() {
                self.delete_whole(&entry.sandbox.changes_folder())?;
                self.note(entry, "old_copies", "size");
            } else {
                self.discard(entry, "size")?;
            }
        }
        Ok(())
    }

    fn note(&self, entry: &TrashEntry, what: &str, reason: &str) {
        let event = Event::new(Kind::Lifecycle, "discard").with("entry", entry.id());
        self.store.note(&entry.sandbox.name, event.with("what", what).with("why", reason));
    }
}

/// What an entry has no use for without its disk.
fn spare_parts(sandbox: &Sandbox) -> Result<Vec<std::path::PathBuf>> {
    let [records, records_lock] = folder_ids::records_paths(sandbox);
    let needed = [sandbox.changes_folder(), sandbox.spec_path(), records, records_lock, sandbox.relink_staging_dir()];
    let parts = entries(&sandbox.folder)?.into_iter().map(|name| sandbox.folder.join(name));
    Ok(parts.filter(|part| !needed.contains(part)).collect())
}

/// Says how to get a new entry back, and whether any of it is too large to keep.
fn announce(entry: &TrashEntry, settings: &TrashSettings, progress: &dyn Progress) {
    let name = &entry.sandbox.name;
    let copies = entry.size_of_copies();
    if copies > settings.max_copies && entry.has_old_copies() {
        progress.notice(&format!(
            "the old copies of {name} take {}, which is too large for the trash's {}, so they go when others that \
             large come (`sbx undo {name}`, or raise `trash.max_copies` in config.toml)",
            copies.rounded(),
            settings.max_copies
        ));
    }
    if !entry.has_disk() {
        return;
    }
    let disk = entry.size_of_disk();
    if disk > settings.max_disks {
        progress.notice(&format!(
            "the disk of {name} takes {}, which is too large to keep in the trash's {}, so it goes in {} \
             (`sbx trash restore {name}`, or raise `trash.max_disks` in config.toml)",
            disk.rounded(),
            settings.max_disks,
            HumanDuration(budget::GRACE)
        ));
    } else {
        let time = if settings.keep.0.is_zero() { String::new() } else { format!(" for {}", settings.keep) };
        progress.notice(&format!("the disk that {name} had is in the trash{time} (`sbx trash restore {name}`)"));
    }
}
