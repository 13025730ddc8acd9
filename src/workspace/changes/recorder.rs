//! Opens and locks the [`Recorder`], and sets what the guest sees in place of the host's files.

use super::blob_store::{BLOB_STORE_FOLDER, BlobStore};
use super::event_log::{self, EVENT_LOG_FILE, EventLog, MAX_EVENT_LOG, Origin};
use super::flusher::Flusher;
use super::git::PackedCache;
use super::{Event, Object, OverlayEntry, OverlayKind, Recorder, Stamp, Unscanned, migrate};
use crate::git::Repositories;
use crate::git::refs::parse_ref;
use crate::guard::git_hazards::MAX_CHECKED;
use crate::guard::{Rules, Scan, ScanContext, Settings};
use crate::mask;
use crate::rooted_dirs::RootedDirs;
use anyhow::Context;
use rustix::fs::{FlockOperation, flock};
use rustix::io::{Errno, Result, retry_on_intr};
use sbx_base::error::hinted;
use sbx_base::versioned_file;
use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

impl Recorder {
    /// The event log and the blob store in `folder`, made if need be.
    pub fn files(folder: &Path) -> anyhow::Result<(File, File)> {
        sbx_base::home::create_private(&folder.join(BLOB_STORE_FOLDER))?;
        let path = folder.join(EVENT_LOG_FILE);
        if !path.exists() {
            versioned_file::write(
                &path,
                format!("{}\n", serde_json::to_string(&Event::Version(event_log::VERSION))?).as_bytes(),
            )?;
        }
        let event_log = File::options()
            .read(true)
            .append(true)
            .mode(0o600)
            .open(&path)
            .with_context(|| format!("cannot open {}", path.display()))?;
        Ok((event_log, File::open(folder.join(BLOB_STORE_FOLDER))?))
    }

    /// Brings the record in `folder` to today's format. Only while no older file server runs, and with the folder
    /// locked.
    pub fn open(folder: &Path, folders: RootedDirs) -> anyhow::Result<Self> {
        if migrate::is_needed(folder) {
            migrate::migrate(folder, folders.try_clone()?).context("cannot bring the record of changes up to date")?;
        }
        Self::new(folders, Self::files(folder)?)
    }

    pub fn new(folders: RootedDirs, (event_log, blob_store): (File, File)) -> anyhow::Result<Self> {
        let mut recorder = Self {
            folders,
            event_log: EventLog::new(event_log),
            blob_store: BlobStore(blob_store.into()),
            rules: Rules::new(Scan::default()),
            writing: HashMap::new(),
            packed: PackedCache::default(),
            flusher: Flusher::default(),
            repositories: Repositories::default(),
            mask_cache: mask::Cache::default(),
            unscanned: Unscanned::default(),
            being_written: HashSet::new(),
            left_loose: HashSet::new(),
            kept_commits: HashMap::new(),
            packs_seen: HashMap::new(),
            effects: Vec::new(),
            is_locked: false,
            has_own_scan: false,
        };
        recorder.catch_up().context("cannot read the record of changes")?;
        if recorder.event_log.version > event_log::VERSION {
            return Err(hinted(
                format!("the record of changes has format version {}", recorder.event_log.version),
                "upgrade sbx",
            ));
        }
        Ok(recorder)
    }

    pub fn catch_up(&mut self) -> Result<()> {
        self.event_log.catch_up().map(|()| self.follow_scan())
    }

    fn follow_scan(&mut self) {
        if let Some(scan) = self.event_log.scan.take().filter(|_| !self.has_own_scan) {
            let old = std::mem::replace(&mut self.rules, Rules::new(scan)).scan;
            let new = &self.rules.scan;
            if (&old.settings, &old.linked, &old.masked) != (&new.settings, &new.linked, &new.masked) {
                self.mask_cache.forget_verdicts();
            }
            self.apply_unscanned();
        }
    }

    /// Has this process alone go by a scan of `folders`, which may be more than the shares.
    pub fn scan_for_copying(&mut self, folders: &RootedDirs, settings: Settings, outside: ScanContext) {
        let earlier = Scan { settings, outside, ..self.rules.scan.clone() };
        let (scan, _) = Scan::take(folders, earlier, &|path| self.is_guests_own(path));
        self.has_own_scan = true;
        self.rules = Rules::new(scan);
    }

    pub(super) fn apply_unscanned(&mut self) {
        self.rules.add_references(&self.unscanned.references);
        for (git, top) in &self.unscanned.worktrees {
            self.rules.scan.worktrees.entry(git.into()).or_insert(top.into());
        }
    }

    pub fn record(&mut self, event: &Event) -> Result<()> {
        self.event_log.append(event).map(|()| self.follow_scan())
    }

    /// Waits until no other process is changing the shares or their steps, and keeps it so until [`Self::unlock`].
    pub fn lock(&mut self) -> Result<()> {
        retry_on_intr(|| flock(&self.event_log.file, FlockOperation::LockExclusive))?;
        self.is_locked = true;
        self.catch_up()
    }

    /// Whether [`Self::lock`] would not have had to wait just now. Not for a caller who has the lock.
    pub fn is_unlocked(&self) -> bool {
        let file = &self.event_log.file;
        flock(file, FlockOperation::NonBlockingLockExclusive).and_then(|()| flock(file, FlockOperation::Unlock)).is_ok()
    }

    /// Ends [`Self::lock`], and frees the copies that nothing needs any more.
    pub fn unlock(&mut self) {
        self.collect_blobs();
        self.is_locked = false;
        // It cannot fail on an open file, and the lock would go with the process.
        let _ = flock(&self.event_log.file, FlockOperation::Unlock);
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

    /// Whether the guest made `path`, where the host had nothing before.
    pub fn is_guests_own(&self, path: &Path) -> bool {
        self.event_log.steps.get(path).and_then(|steps| steps.first()).is_some_and(|first| {
            // What is hidden stays the user's when its folder is moved.
            first.before.is_absent() && !(first.is_unseen && first.moved_from.is_some())
        })
    }

    pub fn is_busy(&self, path: &Path) -> bool {
        self.event_log.last_step(path).is_some_and(|step| step.is_open)
    }

    /// Whether the last to touch what is there now was the guest, going by times alone.
    pub fn is_as_left(&self, path: &Path) -> bool {
        self.event_log.last_step(path).is_some_and(|step| {
            step.is_open || self.folders.metadata(path).is_ok_and(|now| now.as_ref().map(Stamp::of) == step.stamp)
        })
    }

    /// Replaces or ends the overlay entry at `path`. Its old object is left in the blob store.
    pub fn set_overlay(&mut self, path: &Path, new: Option<(OverlayKind, Option<Object>)>) -> Result<()> {
        if new.is_some() && self.event_log.length > MAX_EVENT_LOG {
            return Err(Errno::DQUOT);
        }
        let host = self.folders.metadata(path).unwrap_or_default();
        let is_held = matches!(new, Some((OverlayKind::Held, _)));
        let earlier = self.held_at(path);
        let origin = match earlier {
            _ if !is_held => Origin::default(),
            Some(earlier) => earlier.origin,
            None => self.drop_superseded(path).and_then(|()| self.origin(path, host.as_ref()))?,
        };
        let old_copy = self.event_log.overlay_entries.get(path).and_then(|old| old.origin.copy);
        let base = host.as_ref().map(Stamp::of);
        let run = self.event_log.run;
        self.record(&Event::Shadow(
            path.into(),
            new.map(|(kind, object)| OverlayEntry { kind, object, base, run, origin }),
        ))?;
        if let Some(copy) = old_copy.filter(|copy| Some(*copy) != origin.copy) {
            self.blob_store.remove(copy);
        }
        if new.is_none() {
            self.being_written.remove(path);
        }
        if is_held && earlier.is_none() { self.hold_checkout_of(path) } else { Ok(()) }
    }

    /// The same, and its old object is deleted.
    pub fn replace_overlay(&mut self, path: &Path, new: Option<(OverlayKind, Option<Object>)>) -> Result<()> {
        let old = self.event_log.overlay_entries.get(path).map(|overlaid| overlaid.object);
        if old.is_some() || new.is_some() {
            self.set_overlay(path, new)?;
        }
        if let Some(old) = old.flatten()
            && Some(old) != new.and_then(|(_, object)| object)
        {
            self.blob_store.remove(old);
        }
        Ok(())
    }

    /// Shows the guest an empty folder at `path`, to mount its own on.
    pub fn add_stub(&mut self, path: &Path) -> Result<()> {
        let object = self.blob_store.add_stub()?;
        self.replace_overlay(path, Some((OverlayKind::Private, Some(object))))
    }

    /// Whether the host has at `path` what the guest saw there when its change was first held.
    pub fn is_as_seen(&self, path: &Path, origin: Origin) -> Result<bool> {
        let now = self.folders.metadata(path)?.as_ref().map(Stamp::of);
        match (now, origin.stamp, origin.copy) {
            (Some(now), Some(then), Some(copy)) if now.mode() == then.mode() && now.size() == then.size() => {
                Ok(self.folders.read(path, MAX_CHECKED)? == self.blob_store.open(copy)?.read(MAX_CHECKED)?)
            }
            // Git may have packed a ref.
            (None, Some(_), Some(copy)) if let Some(value) = self.ref_value(path) => {
                Ok(self.object_content(copy).and_then(|bytes| parse_ref(&bytes)) == Some(value))
            }
            _ => Ok(now == origin.stamp),
        }
    }
}
