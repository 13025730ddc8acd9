//! Opens and locks the [`Journal`], and sets what the guest sees in place of the host's files.

use super::blob_store::{VAULT, Vault};
use super::event_log::{self, LEDGER, Ledger, MAX_LEDGER, Origin};
use super::flusher::Flusher;
use super::git::PackedCache;
use super::{Event, Journal, Learnt, Object, Shadow, ShadowKind, Stamp, migrate};
use crate::git::Repositories;
use crate::git::refs::parse_ref;
use crate::guard::git_hazards::MAX_JUDGED;
use crate::guard::{Outside, Rules, Settings, Survey};
use crate::mask;
use crate::rooted_dirs::Folders;
use anyhow::Context;
use rustix::fs::{FlockOperation, flock};
use rustix::io::{Errno, Result, retry_on_intr};
use sbx_base::error::hinted;
use sbx_base::versioned_file;
use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

impl Journal {
    /// The ledger and the vault in `folder`, made if need be.
    pub fn files(folder: &Path) -> anyhow::Result<(File, File)> {
        sbx_base::home::create_private(&folder.join(VAULT))?;
        let path = folder.join(LEDGER);
        if !path.exists() {
            versioned_file::write(
                &path,
                format!("{}\n", serde_json::to_string(&Event::Version(event_log::VERSION))?).as_bytes(),
            )?;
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
            repositories: Repositories::default(),
            mask_cache: mask::Cache::default(),
            learnt: Learnt::default(),
            being_written: HashSet::new(),
            left_loose: HashSet::new(),
            kept_commits: HashMap::new(),
            packs_seen: HashMap::new(),
            effects: Vec::new(),
            is_locked: false,
            has_own_survey: false,
        };
        journal.catch_up().context("cannot read the record of changes")?;
        if journal.ledger.version > event_log::VERSION {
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
        if let Some(survey) = self.ledger.survey.take().filter(|_| !self.has_own_survey) {
            let old = std::mem::replace(&mut self.rules, Rules::new(survey)).survey;
            let new = &self.rules.survey;
            if (&old.settings, &old.linked, &old.masked) != (&new.settings, &new.linked, &new.masked) {
                self.mask_cache.forget_verdicts();
            }
            self.apply_learnt();
        }
    }

    /// Has this process alone go by a survey of `folders`, which may be more than the shares.
    pub fn survey_for_copying(&mut self, folders: &Folders, settings: Settings, outside: Outside) {
        let earlier = Survey { settings, outside, ..self.rules.survey.clone() };
        let (survey, _) = Survey::take(folders, earlier, &|path| self.is_guests_own(path));
        self.has_own_survey = true;
        self.rules = Rules::new(survey);
    }

    pub(super) fn apply_learnt(&mut self) {
        self.rules.add_references(&self.learnt.references);
        for (git, top) in &self.learnt.worktrees {
            self.rules.survey.worktrees.entry(git.into()).or_insert(top.into());
        }
    }

    pub fn record(&mut self, event: &Event) -> Result<()> {
        self.ledger.append(event).map(|()| self.follow_survey())
    }

    /// Waits until no other process is changing the shares or their steps, and keeps it so until [`Self::unlock`].
    pub fn lock(&mut self) -> Result<()> {
        retry_on_intr(|| flock(&self.ledger.file, FlockOperation::LockExclusive))?;
        self.is_locked = true;
        self.catch_up()
    }

    /// Also frees the copies that nothing needs any more.
    pub fn unlock(&mut self) {
        self.collect_blobs();
        self.is_locked = false;
        // It cannot fail on an open file, and the lock would go with the process.
        let _ = flock(&self.ledger.file, FlockOperation::Unlock);
    }

    /// Does `work` between [`Self::lock`] and [`Self::unlock`].
    pub(super) fn locked<T>(&mut self, work: impl FnOnce(&mut Self) -> anyhow::Result<T>) -> anyhow::Result<T> {
        let done = self.lock().map_err(Into::into).and_then(|()| work(self));
        self.unlock();
        done
    }

    /// The same, for a caller who may have the lock already.
    pub(super) fn while_locked(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        if self.is_locked {
            return work(self);
        }
        let done = self.lock().and_then(|()| work(self));
        self.unlock();
        done
    }

    /// Nothing was there before the guest came.
    pub fn is_guests_own(&self, path: &Path) -> bool {
        self.ledger.steps.get(path).and_then(|steps| steps.first()).is_some_and(|first| {
            // What is hidden stays the user's when its folder is moved.
            first.before.is_absent() && !(first.is_unseen && first.moved_from.is_some())
        })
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

    /// Replaces or ends the shadow at `path`. Its old object is left in the vault.
    pub fn shadow(&mut self, path: &Path, new: Option<(ShadowKind, Option<Object>)>) -> Result<()> {
        if new.is_some() && self.ledger.length > MAX_LEDGER {
            return Err(Errno::DQUOT);
        }
        let host = self.folders.status(path).unwrap_or_default();
        let (is_held, earlier) = (matches!(new, Some((ShadowKind::Held, _))), self.held_at(path));
        let origin = match earlier {
            _ if !is_held => Origin::default(),
            Some(earlier) => earlier.origin,
            None => self.drop_superseded(path).and_then(|()| self.origin(path, host.as_ref()))?,
        };
        let old_copy = self.ledger.shadows.get(path).and_then(|old| old.origin.copy);
        let (base, run) = (host.as_ref().map(Stamp::of), self.ledger.run);
        self.record(&Event::Shadow(path.into(), new.map(|(kind, object)| Shadow { kind, object, base, run, origin })))?;
        if let Some(copy) = old_copy.filter(|copy| Some(*copy) != origin.copy) {
            self.vault.remove(copy);
        }
        if new.is_none() {
            self.being_written.remove(path);
        }
        if is_held && earlier.is_none() { self.hold_checkout_of(path) } else { Ok(()) }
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
                Ok(self.folders.read(path, MAX_JUDGED)? == self.vault.open(copy)?.read(MAX_JUDGED)?)
            }
            // Git may have packed a ref.
            (None, Some(_), Some(copy)) if let Some(value) = self.ref_value(path) => {
                Ok(self.object_content(copy).and_then(|bytes| parse_ref(&bytes)) == Some(value))
            }
            _ => Ok(now == origin.stamp),
        }
    }
}
