//! Removes a sandbox: keeps other commands out, ends its programs, saves its work, and only then moves it to the trash.

use crate::{Environment, Sandbox, Spec, StopMode, Store, Unreachable};
use anyhow::{Context, Result, anyhow};
use sbx_audit::{Event, Kind};
use sbx_base::error::{Report, hinted, with_next_step};
use sbx_base::progress::{Progress, Silent};
use sbx_protocol::Exec;
use sbx_workspace::clone::Repository;
use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// What of a removed sandbox goes to the trash.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Keep {
    /// Its disk, and the old copies of the user's files.
    Everything,
    OldCopies,
    Nothing,
}

/// While this lasts, the sandbox cannot start, and takes no command but sbx's own scripts.
pub(crate) struct RemovalLock {
    _file: File,
}

fn is_at(file: &File, path: &Path) -> bool {
    match (file.metadata(), path.metadata()) {
        (Ok(opened), Ok(named)) => (opened.dev(), opened.ino()) == (named.dev(), named.ino()),
        _ => false,
    }
}

impl Sandbox {
    pub(crate) fn removal_lock_path(&self) -> PathBuf {
        self.folder.join("removal.lock")
    }

    /// `None` if the sandbox is gone.
    fn open_removal_lock(&self) -> Result<Option<File>> {
        let path = self.removal_lock_path();
        match File::options().read(true).append(true).create(true).open(&path) {
            Ok(file) => Ok(Some(file)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error).with_context(|| format!("cannot open {}", path.display())),
        }
    }

    /// Fails if it is being removed. Otherwise no removal begins until the result is dropped.
    pub(crate) fn hold_off_removal(&self) -> Result<File> {
        let removed = || hinted(format!("{} was removed", self.name), "sbx trash ls");
        let file = self.open_removal_lock()?.ok_or_else(removed)?;
        match file.try_lock_shared() {
            Ok(()) if is_at(&file, &self.removal_lock_path()) => Ok(file),
            Ok(()) => Err(removed()),
            Err(TryLockError::WouldBlock) => {
                Err(with_next_step(Unreachable(format!("{} is being removed or rolled back", self.name)), "sbx ls"))
            }
            Err(TryLockError::Error(error)) => Err(error).context("cannot take the sandbox's removal lock"),
        }
    }

    /// The same, but it waits for a removal or a roll-back that is under way, and fails only if the sandbox is then gone.
    pub(crate) fn wait_out_removal(&self) -> Result<File> {
        let removed = || hinted(format!("{} was removed", self.name), "sbx trash ls");
        let file = self.open_removal_lock()?.ok_or_else(removed)?;
        file.lock_shared().context("cannot take the sandbox's removal lock")?;
        if is_at(&file, &self.removal_lock_path()) { Ok(file) } else { Err(removed()) }
    }

    /// `before_waiting` runs if another process has the lock, and says whether to wait for it.
    /// `None` if it says no, or if the sandbox is gone.
    pub(crate) fn lock_for_removal(
        &self,
        before_waiting: impl FnOnce() -> Result<bool>,
    ) -> Result<Option<RemovalLock>> {
        let Some(file) = self.open_removal_lock()? else { return Ok(None) };
        if file.try_lock().is_err() {
            if !before_waiting()? {
                return Ok(None);
            }
            file.lock().context("cannot take the sandbox's removal lock")?;
        }
        Ok(is_at(&file, &self.removal_lock_path()).then_some(RemovalLock { _file: file }))
    }

    /// The same for one that may hang, with a command waiting for it. A stop ends that wait.
    pub(crate) fn seize(&self, urgency: StopMode) -> Result<Option<RemovalLock>> {
        self.lock_for_removal(|| self.stop_if_running(urgency).map(|()| true))
    }

    /// A paused one keeps its memory, in case the removal goes no further.
    fn stop_if_running(&self, urgency: StopMode) -> Result<()> {
        if self.is_running() { self.stop(urgency) } else { Ok(()) }
    }

    /// Stops it, and waits for whatever still has its disk: a VM that is dying, or a command that makes a copy.
    pub(crate) fn release_disk(&self, _lock: &RemovalLock, urgency: StopMode) -> Result<()> {
        self.stop_if_running(urgency)?;
        match File::open(self.disk()) {
            Ok(disk) => disk.lock().context("cannot lock the sandbox's disk"),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            Err(error) => Err(error).with_context(|| format!("cannot open {}", self.disk().display())),
        }
    }

    fn end_programs(&self) -> Result<()> {
        let exec = Exec {
            command: ["bash", "-c", include_str!("end-programs.sh")].map(Into::into).into(),
            user: Some("0".into()),
            folder: Some("/".into()),
            ..Exec::default()
        };
        self.capture_command(crate::Command::Own(exec), std::io::empty(), crate::client::exec_capture::MAX_TEXT)?;
        // If the sandbox stays after all, its next command starts the kits' services again.
        match fs::remove_file(self.startup_mark()) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
            _ => Ok(()),
        }
    }

    /// A record that cannot be read does not count: the trash keeps it as it is.
    pub(crate) fn has_held_changes(&self) -> bool {
        let listed = self.changes().map(|changes| changes.list(sbx_workspace::changes::Runs::Current));
        listed.is_ok_and(|listed| listed.iter().any(|change| change.held))
    }
}

impl Keep {
    /// A disk that is kept has to be flushed first.
    fn urgency(self) -> StopMode {
        if self == Self::Everything { StopMode::Graceful } else { StopMode::Force }
    }
}

impl Store {
    /// For one whose disk nobody wants. Only the old copies of the user's files stay.
    pub fn remove(&self, sandbox: &Sandbox) -> Result<()> {
        self.remove_unsaved(sandbox, Keep::OldCopies, &Silent)
    }

    /// Removes it whatever it is doing, and does not fetch a clone's work.
    pub fn remove_unsaved(&self, sandbox: &Sandbox, keep: Keep, progress: &dyn Progress) -> Result<()> {
        match sandbox.seize(keep.urgency())? {
            Some(lock) => self.remove_locked(sandbox, &lock, keep, progress),
            None => Ok(()),
        }
    }

    pub(crate) fn remove_locked(
        &self,
        sandbox: &Sandbox,
        lock: &RemovalLock,
        keep: Keep,
        progress: &dyn Progress,
    ) -> Result<()> {
        sandbox.release_disk(lock, keep.urgency())?;
        // An undo or an apply that is under way finishes first.
        let changes_lock = match File::open(sandbox.changes_folder()) {
            Ok(folder) => folder.lock().map(|()| Some(folder)).context("cannot lock the record of changes")?,
            Err(_) => None,
        };
        let trash = match self.trash() {
            // On a full file system, this makes the room for the trash's own folder.
            Err(_) if keep != Keep::Everything && fs::remove_file(sandbox.disk()).is_ok() => self.trash()?,
            other => other?,
        };
        let entry = trash.take_in(&sandbox.name, &sandbox.folder)?;
        drop(changes_lock);
        self.note(&sandbox.name, Event::new(Kind::Lifecycle, "remove"));
        trash.settle(&entry, keep, progress)
    }
}

impl Environment<'_> {
    /// Saves what only the sandbox has, and removes it. If that cannot be saved, it stays, and the error says why.
    pub fn remove(&self, sandbox: &Sandbox, keep: Keep) -> Result<(), RemoveError> {
        let name = &sandbox.name;
        let force = format!("sbx rm -f {name}");
        if sandbox.has_held_changes() {
            let hint = format!("look with `sbx diff {name}`, then `sbx apply {name}`; or `{force}`");
            return Err(RemoveError::Unsaved(hinted(format!("{name} has held changes"), hint)));
        }
        let removed = match self.save_clone(sandbox, &force).map_err(RemoveError::Unsaved)? {
            Some(lock) => self.store.remove_locked(sandbox, &lock, keep, self.progress),
            None => self.store.remove_unsaved(sandbox, keep, self.progress),
        };
        removed.map_err(RemoveError::Failed)
    }

    /// Ends the programs in a clone, and saves its work. It gains none while the lock is held.
    /// `None` if the sandbox has no clone. `force` is the command that goes on without saving.
    pub(crate) fn save_clone(&self, sandbox: &Sandbox, force: &str) -> Result<Option<RemovalLock>> {
        let name = &sandbox.name;
        if !sandbox.cloned_mark().exists() {
            return Ok(None);
        }
        let or_force = format!("or `{force}`, which leaves the work on its disk, in the trash");
        let failed = |error: anyhow::Error| {
            let Report { message, hint } = Report::from(&error);
            let hint = hint.unwrap_or("fix that".into());
            hinted(format!("cannot save the work in {name}: {message}"), format!("{hint}; {or_force}"))
        };
        let unsaved = |work: String| {
            let hint = format!("commit it, and run `sbx fetch {name}` in a repository; {or_force}");
            hinted(format!("{name} has work that is nowhere else ({work})"), hint)
        };
        let spec = sandbox.spec().map_err(failed)?;
        sandbox.check_source(&spec).map_err(failed)?;
        let Spec { clone, ephemeral, .. } = spec;
        let Some(cloning) = clone else { return Ok(None) };
        for part in cloning.parts() {
            Repository::open(&part.host).map_err(failed)?;
        }
        let was_stopped = sandbox.state() == "stopped";
        let save = || {
            self.start(sandbox).map_err(failed)?;
            // A refusal that can be foreseen ends no program. A look that fails while they run proves nothing.
            if !was_stopped && !ephemeral {
                if let Ok(Some(folder)) = sandbox.nested_work(&cloning) {
                    let cause = "is a repository of its own, with work that is nowhere else; sbx cp can copy it out";
                    return Err(failed(anyhow!("{folder} {cause}")));
                }
                if cloning.address().is_some()
                    && let Ok(Some(work)) = sandbox.unfetched_work(&cloning)
                {
                    return Err(unsaved(work));
                }
            }
            let Some(lock) = sandbox.lock_for_removal(|| Ok(true)).map_err(failed)? else { return Ok(None) };
            sandbox.end_programs().map_err(failed)?;
            if cloning.address().is_none() {
                for saved in self.fetch_all_work(sandbox, &cloning).map_err(failed)? {
                    self.progress.notice(&format!("saved as {saved}"));
                }
            } else if let Some(work) = sandbox.unfetched_work(&cloning).map_err(failed)? {
                return Err(unsaved(work));
            }
            Ok(Some(lock))
        };
        let saved = save();
        if saved.is_err() && was_stopped && sandbox.attached() == Some(0) {
            sandbox.stop(StopMode::Graceful)?;
        }
        saved
    }

    /// Removes the ephemeral sandbox whose `owner` lock this process has.
    /// If that would lose work, it is stopped and kept instead, and the reason is returned.
    pub fn remove_or_keep(&self, sandbox: &Sandbox, owner: &File) -> Result<Option<anyhow::Error>> {
        // It may have been removed, and another may have its name by now.
        if !is_at(owner, &sandbox.owner_path()) {
            return Ok(None);
        }
        match self.remove(sandbox, Keep::OldCopies) {
            Ok(()) => Ok(None),
            Err(RemoveError::Failed(error)) => Err(error),
            Err(RemoveError::Unsaved(reason)) => {
                sandbox.keep()?;
                sandbox.stop(StopMode::Graceful)?;
                Ok(Some(reason))
            }
        }
    }
}

/// Why a sandbox was not removed.
pub enum RemoveError {
    /// It has work that is nowhere else.
    Unsaved(anyhow::Error),
    Failed(anyhow::Error),
}

impl From<RemoveError> for anyhow::Error {
    fn from(refusal: RemoveError) -> Self {
        let (RemoveError::Unsaved(error) | RemoveError::Failed(error)) = refusal;
        error
    }
}
