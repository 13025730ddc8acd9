//! The ledger and the vault together, and what the guest sees in place of the host's files.

use super::flusher::Flusher;
use super::git::PackedCache;
use super::ledger::{self, Ledger, Origin};
use super::record::Writing;
use super::vault::Vault;
use super::{Event, Object, Shadow, ShadowKind, Stamp, migrate};
use crate::error::hinted;
use crate::stored;
use crate::workspace::folders::{self, Folders, kind};
use crate::workspace::guard::judge::MAX_JUDGED;
use crate::workspace::guard::{Rules, Survey};
use crate::workspace::key::Key;
use anyhow::Context;
use rustix::fs::{FlockOperation, flock};
use rustix::io::{Errno, Result, retry_on_intr};
use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

pub(super) const LEDGER: &str = "ledger.jsonl";
pub(super) const VAULT: &str = "vault";
/// Past either, changes are refused as they are at the undo limit.
pub(super) const MAX_PATHS: usize = 2 << 20;
pub(super) const MAX_LEDGER: u64 = 2 << 30;

/// The shares, the rules about them, and the record of what was done to them.
pub struct Journal {
    pub folders: Folders,
    pub ledger: Ledger,
    pub vault: Vault,
    pub rules: Rules,
    /// The open steps that this process is making.
    pub(super) writing: HashMap<Key, Writing>,
    pub(super) packed: PackedCache,
    pub(super) flusher: Flusher,
}

impl Journal {
    /// The ledger and the vault in `folder`, made if need be.
    pub fn files(folder: &Path) -> anyhow::Result<(File, File)> {
        crate::home::create_private(&folder.join(VAULT))?;
        let path = folder.join(LEDGER);
        if !path.exists() {
            stored::write(&path, format!("{}\n", serde_json::to_string(&Event::Version(ledger::VERSION))?).as_bytes())?;
        }
        let ledger = File::options()
            .read(true)
            .append(true)
            .mode(0o600)
            .open(&path)
            .with_context(|| format!("cannot open {}", path.display()))?;
        Ok((ledger, File::open(folder.join(VAULT))?))
    }

    /// Brings the record in `folder` to today's format. Only while no older file server runs, and with the folder locked.
    pub fn open(folder: &Path, folders: Folders) -> anyhow::Result<Self> {
        if migrate::is_needed(folder) {
            migrate::migrate(folder, folders.try_clone()?).context("cannot bring the record of changes up to date")?;
        }
        Self::new(folders, Self::files(folder)?)
    }

    pub fn new(folders: Folders, (ledger, vault): (File, File)) -> anyhow::Result<Self> {
        let mut journal = Self {
            folders,
            ledger: Ledger::new(ledger),
            vault: Vault(vault.into()),
            rules: Rules::new(Survey::default()),
            writing: HashMap::new(),
            packed: PackedCache::default(),
            flusher: Flusher::default(),
        };
        journal.catch_up().context("cannot read the record of changes")?;
        if journal.ledger.version > ledger::VERSION {
            return Err(hinted(
                format!("the record of changes has format version {}", journal.ledger.version),
                "upgrade sbx",
            ));
        }
        Ok(journal)
    }

    pub fn catch_up(&mut self) -> Result<()> {
        self.ledger.catch_up().map(|()| self.follow_survey())
    }

    fn follow_survey(&mut self) {
        if let Some(survey) = self.ledger.survey.take() {
            self.rules = Rules::new(survey);
        }
    }

    pub fn record(&mut self, event: &Event) -> Result<()> {
        self.ledger.append(event).map(|()| self.follow_survey())
    }

    /// Waits until no other process is changing the shares or their steps, and keeps it so until [`Self::unlock`].
    pub fn lock(&mut self) -> Result<()> {
        retry_on_intr(|| flock(&self.ledger.file, FlockOperation::LockExclusive))?;
        self.catch_up()
    }

    /// Also frees the copies that nothing needs any more.
    pub fn unlock(&mut self) {
        self.collect_blobs();
        // It cannot fail on an open file, and the lock would go with the process.
        let _ = flock(&self.ledger.file, FlockOperation::Unlock);
    }

    /// Does `work` between [`Self::lock`] and [`Self::unlock`].
    pub(super) fn locked<T>(&mut self, work: impl FnOnce(&mut Self) -> anyhow::Result<T>) -> anyhow::Result<T> {
        let done = self.lock().map_err(Into::into).and_then(|()| work(self));
        self.unlock();
        done
    }

    /// Nothing was there before the guest came.
    pub fn is_guests_own(&self, path: &Path) -> bool {
        self.ledger.steps.get(path).and_then(|steps| steps.first()).is_some_and(|first| first.before.is_absent())
    }

    pub fn is_busy(&self, path: &Path) -> bool {
        self.ledger.last_step(path).is_some_and(|step| step.is_open)
    }

    /// Whether the last to touch what is there now was the guest, going by times alone.
    pub fn is_as_left(&self, path: &Path) -> bool {
        self.ledger.last_step(path).is_some_and(|step| {
            step.is_open || self.folders.status(path).is_ok_and(|now| now.as_ref().map(Stamp::of) == step.stamp)
        })
    }

    /// What the guest sees at `path` as a change to it begins to be held.
    fn origin(&self, path: &Path, host: Option<&rustix::fs::Statx>) -> Result<Origin> {
        let (source, stamp) = match (self.ledger.shadows.get(path), host) {
            (Some(held @ Shadow { kind: ShadowKind::Held, .. }), _) => return Ok(held.origin),
            (Some(Shadow { kind: ShadowKind::Private, object: Some(stand_in), .. }), _) => {
                (self.vault.open(*stand_in)?, None)
            }
            (_, Some(host)) if !self.rules.masks(&self.folders, path, false) => {
                (self.folders.open(path)?, Some(Stamp::of(host)))
            }
            _ => return Ok(Origin::default()),
        };
        let found = folders::status(&source, "")?;
        if kind(&found).is_dir() || found.stx_size > MAX_JUDGED {
            return Ok(Origin { stamp, copy: None });
        }
        Ok(Origin { stamp, copy: Some(self.vault.add(source, 0o600, None)?.0) })
    }

    /// Replaces or ends the shadow at `path`. Its old object is left in the vault.
    pub fn shadow(&mut self, path: &Path, new: Option<(ShadowKind, Option<Object>)>) -> Result<()> {
        if new.is_some() && self.ledger.length > MAX_LEDGER {
            return Err(Errno::DQUOT);
        }
        let host = self.folders.status(path).unwrap_or_default();
        let origin = match new {
            Some((ShadowKind::Held, _)) => self.origin(path, host.as_ref())?,
            _ => Origin::default(),
        };
        let old_copy = self.ledger.shadows.get(path).and_then(|old| old.origin.copy);
        let (base, run) = (host.as_ref().map(Stamp::of), self.ledger.run);
        self.record(&Event::Shadow(path.into(), new.map(|(kind, object)| Shadow { kind, object, base, run, origin })))?;
        if let Some(copy) = old_copy.filter(|copy| Some(*copy) != origin.copy) {
            self.vault.remove(copy);
        }
        Ok(())
    }

    /// The same, and its old object is deleted.
    pub fn replace_shadow(&mut self, path: &Path, new: Option<(ShadowKind, Option<Object>)>) -> Result<()> {
        let old = self.ledger.shadows.get(path).map(|shadow| shadow.object);
        if old.is_some() || new.is_some() {
            self.shadow(path, new)?;
        }
        old.flatten().filter(|old| Some(*old) != new.and_then(|new| new.1)).inspect(|old| self.vault.remove(*old));
        Ok(())
    }

    /// Shows the guest an empty folder at `path`, to mount its own on.
    pub fn add_stub(&mut self, path: &Path) -> Result<()> {
        let object = self.vault.add_stub()?;
        self.replace_shadow(path, Some((ShadowKind::Private, Some(object))))
    }

    /// Whether the host has at `path` what the guest saw there when its change was first held.
    pub fn is_as_seen(&self, path: &Path, origin: Origin) -> Result<bool> {
        let now = self.folders.status(path)?.as_ref().map(Stamp::of);
        match (now, origin.stamp, origin.copy) {
            (Some(now), Some(then), Some(copy)) if now.mode() == then.mode() && now.size() == then.size() => {
                Ok(self.folders.read(path, MAX_JUDGED)? == folders::content(self.vault.open(copy)?, MAX_JUDGED)?)
            }
            _ => Ok(now == origin.stamp),
        }
    }
}
