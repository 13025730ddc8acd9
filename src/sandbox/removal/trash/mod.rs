//! The trash: what outlives a sandbox, bounded by age and by size.
//!
//! Every change is made under one lock, in steps from which the next sweep can finish the work of a killed command.

mod budget;
mod entry;
mod restore;
#[cfg(test)]
mod tests;

pub use entry::TrashEntry;

use crate::config::{Config, TrashSettings};
use crate::model::store::entries;
use crate::{Keep, Name, Sandbox, Spec, Store};
use anyhow::{Context, Result};
use sbx_audit::{Event, Kind};
use sbx_base::error::{causes, hinted};
use sbx_base::progress::{Progress, Silent};
use sbx_base::time::HumanDuration;
use sbx_base::versioned_file::{self, Format};
use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::Path;

pub(crate) const FOLDER: &str = "trash";
/// What is being deleted has this name, so that no command takes the rest of it for whole.
const DISCARDED: &str = ".discarded";

/// The right to change the trash.
pub(crate) struct Trash<'a> {
    store: &'a Store,
    _lock: File,
}

/// A file or a folder. It is no error if it is not there.
pub(crate) fn delete(path: &Path) -> Result<()> {
    let deleted = match path.symlink_metadata() {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        _ => fs::remove_file(path),
    };
    match deleted {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other.with_context(|| format!("cannot delete {}", path.display())),
    }
}

impl Sandbox {
    /// Whether it is in the trash. It then cannot run, and another sandbox may have its name.
    pub fn is_removed(&self) -> bool {
        self.folder.parent().is_some_and(|parent| parent.ends_with(FOLDER))
    }
}

impl Store {
    pub(crate) fn trash(&self) -> Result<Trash<'_>> {
        Ok(Trash { store: self, _lock: versioned_file::lock_folder(&self.trash_folder, || ())? })
    }

    /// The newest first.
    pub fn trashed(&self) -> Result<Vec<TrashEntry>> {
        let names = entries(&self.trash_folder)?;
        let mut all = Vec::from_iter(names.iter().filter_map(|name| TrashEntry::parse(&self.trash_folder, name)));
        all.sort_by_key(|entry| std::cmp::Reverse(entry.millis));
        Ok(all)
    }

    /// The newest entry of this name, or else the one with this id.
    pub fn find_trashed(&self, name: &Name) -> Result<Option<TrashEntry>> {
        let (named, others): (Vec<_>, Vec<_>) =
            self.trashed()?.into_iter().partition(|entry| entry.sandbox.name == *name);
        Ok(named.into_iter().next().or_else(|| others.into_iter().find(|entry| entry.id() == name.as_str())))
    }

    /// The newest entry that had this sandbox's name before it. It may be live, or in the trash itself.
    pub fn predecessor(&self, sandbox: &Sandbox) -> Result<Option<TrashEntry>> {
        let mut named = self.trashed()?.into_iter().filter(|entry| entry.sandbox.name == sandbox.name);
        if sandbox.is_removed() {
            named.find(|entry| entry.sandbox.folder == sandbox.folder);
        }
        Ok(named.next())
    }

    /// The live sandbox of this name, or else what [`Self::find_trashed`] finds.
    pub fn get_or_removed(&self, name: &Name) -> Result<Sandbox> {
        if self.find(name).is_none()
            && let Some(entry) = self.find_trashed(name)?
        {
            return Ok(entry.sandbox);
        }
        self.get(name)
    }

    /// Discards what [`Self::find_trashed`] finds.
    pub fn purge_trashed(&self, name: &Name) -> Result<()> {
        let trash = self.trash()?;
        let missing = || hinted(format!("there is no sandbox named {name}, nor one in the trash"), "sbx trash ls");
        trash.discard(&self.find_trashed(name)?.ok_or_else(missing)?, "purged")
    }

    /// Discards these entries, and so none that has come since the user was asked.
    pub fn empty_trash(&self, entries: &[TrashEntry]) -> Result<()> {
        let trash = self.trash()?;
        entries
            .iter()
            .filter(|entry| entry.sandbox.folder.exists())
            .try_for_each(|entry| trash.discard(entry, "emptied"))
    }

    /// For when the host's disk is short of space: drops trashed disks, the oldest first, until `is_enough`.
    /// Old copies stay. Returns whether there is enough now.
    pub fn drop_trashed_disks(&self, progress: &dyn Progress, is_enough: impl Fn() -> bool) -> Result<bool> {
        if is_enough() || !self.trash_folder.exists() {
            return Ok(is_enough());
        }
        let trash = self.trash()?;
        for entry in self.trashed()?.iter().rev().filter(|entry| entry.has_disk()) {
            if is_enough() {
                break;
            }
            progress.notice(&format!("space is short, so the trash drops the disk of {entry}"));
            trash.evict_disk(entry, "space")?;
        }
        Ok(is_enough())
    }

    /// Finishes what killed commands began, and drops what is too old. It leaves a trash that is being changed alone.
    pub(crate) fn sweep_trash(&self) -> Result<()> {
        let Some(lock) = versioned_file::try_lock_folder(&self.trash_folder) else { return Ok(()) };
        let trash = Trash { store: self, _lock: lock };
        let settings = trash.settings();
        // One entry that cannot be dealt with must not keep the others for ever.
        let mut outcome = delete(&self.trash_folder.join(DISCARDED));
        for entry in self.trashed()? {
            let has_expired = settings.is_some_and(|settings| settings.has_expired(entry.age()));
            let swept = match has_expired && !entry.is_in_use() {
                true => trash.discard(&entry, "age"),
                false => trash.finish_interrupted(&entry),
            };
            outcome = outcome.and(swept);
        }
        if let Some(settings) = settings {
            trash.fit_disks(&settings, &Silent)?;
        }
        outcome
    }
}

impl Trash<'_> {
    /// `None` while `config.toml` is broken. Nothing is dropped then, since the user may have asked for more.
    fn settings(&self) -> Option<TrashSettings> {
        Config::load(&self.store.home).ok().map(|config| config.trash)
    }

    /// Moves a sandbox's folder here. [`Self::settle`] must follow.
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

    /// Takes out of a new entry what is not to be kept, and makes room for the rest.
    pub(crate) fn settle(&self, entry: &TrashEntry, keep: Keep, progress: &dyn Progress) -> Result<()> {
        self.detach(entry, progress)?;
        match keep {
            Keep::Nothing => return self.purge_with_earlier_disks(entry),
            Keep::OldCopies => self.drop_disk(entry)?,
            Keep::Everything => {}
        }
        let Some(settings) = self.settings().filter(|_| entry.sandbox.folder.exists()) else { return Ok(()) };
        self.fit_copies(&settings, progress)?;
        self.fit_disks(&settings, progress)?;
        announce(entry, &settings, progress);
        Ok(())
    }

    /// Takes away its secrets, and what only a live sandbox has. Its removal lock goes last, and so marks this as undone.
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
        // Its programs hold placeholders and certificates that are gone now. It flushed its disk when it paused.
        sandbox.memory().discard()?;
        for path in sandbox.leftovers() {
            delete(&path)?;
        }
        // It may have no log, and its repository may be gone. Neither is a reason to keep it.
        let _ = self.store.keep_log(sandbox);
        if self.store.find(&sandbox.name).is_none() {
            let _ = sandbox.unlink();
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
        // Variables often hold secrets, and only a restore has a use for them.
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

    /// Those are the disks that it had before it was rolled back to a snapshot.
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

    fn fit_disks(&self, settings: &TrashSettings, progress: &dyn Progress) -> Result<()> {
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

    fn fit_copies(&self, settings: &TrashSettings, progress: &dyn Progress) -> Result<()> {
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
    let [records, records_lock] = sandbox.records_paths();
    let needed = [sandbox.changes_folder(), sandbox.spec_path(), records, records_lock, sandbox.relink_draft()];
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
