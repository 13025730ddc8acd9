//! The event log, `ledger.jsonl`, to which the file server, the supervisor and commands all append.
//!
//! Each keeps up by reading what is new, so they need no other way to talk, and a crash costs at most the last line.

use super::state::{Account, Blob, BlobId, Content, Place, Step, Version};
use super::{Object, Owner, Stamp};
use crate::guard::Scan;
use crate::mask::Replacement;
use crate::path_key::PathKey;
use rustix::io::{Errno, Result};
use sbx_base::time::Timestamp;
use sbx_host::fs::errno;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fs::File;
use std::io::{BufRead, BufReader, Seek, SeekFrom, Write};
use std::ops::Bound;
use std::path::Path;

pub const VERSION: u32 = 2;
pub const EVENT_LOG_FILE: &str = "ledger.jsonl";
/// Past either, changes are refused as they are at the undo limit.
pub const MAX_PATHS: usize = 2 << 20;
pub const MAX_EVENT_LOG: u64 = 2 << 30;

/// What the guest sees at a path instead of what the host has there.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct OverlayEntry {
    pub kind: OverlayKind,
    /// Absent if the guest has deleted it.
    pub object: Option<Object>,
    /// What the host had when this was made.
    pub base: Option<Stamp>,
    pub run: u64,
    #[serde(default)]
    pub origin: Origin,
}

/// What the guest saw at a path when its change was first held: the base of the merge that applies it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    /// Of the host's file, if it saw that.
    pub stamp: Option<Stamp>,
    /// Of that file if it is small, or of its placeholder.
    pub copy: Option<Object>,
    /// How what the guest saw differed from the host's file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replacement: Option<Replacement>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OverlayKind {
    /// A change that waits for the user.
    Held,
    /// What is shown in place of the host's file, which has a secret.
    View,
    /// A guest-only file; or an empty folder, on which the guest mounts one from its own disk.
    Private,
}

impl OverlayEntry {
    pub fn objects(&self) -> impl Iterator<Item = Object> + use<> {
        self.object.into_iter().chain(self.origin.copy)
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Run {
    pub started: Option<Timestamp>,
    pub is_undone: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Shortage {
    UndoLimit,
    DiskSpace,
}

/// A rename. It has happened if `to` has this inode.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rename {
    pub from: PathKey,
    pub to: PathKey,
    pub inode: u64,
    pub is_exchange: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    Version(u32),
    /// The run with the highest number is the current one.
    Run(u64, Option<Run>),
    /// A new scan of the shares.
    Survey(Box<Scan>),
    /// A path gets a further step.
    Begin(PathKey, Step),
    /// Its last step is open again.
    Reopen(PathKey),
    /// Its last step is closed like this, or came to nothing.
    Close(PathKey, Option<Step>),
    /// These are all its steps.
    Steps(PathKey, Vec<Step>),
    Blob(BlobId, Option<Blob>),
    Renaming(Rename),
    /// Whether that rename happened. If so, the blobs that are still in the share went with their files.
    Renamed(bool),
    Kept(Version),
    /// The kept versions of the runs before this one go.
    Expired(u64),
    /// The overlay entry at a path is set or removed.
    Shadow(PathKey, Option<OverlayEntry>),
    /// A held change that the guest no longer sees, since the host has a newer version. It was the path's overlay
    /// entry.
    Superseded(PathKey, Option<OverlayEntry>),
    /// Whether the path's last step leaves bytes that the guest has not seen.
    Unseen(PathKey, bool),
    /// A change was refused, because undo had no room.
    Full(Shortage),
    /// A change here or beneath was refused, because its share is read-only.
    Refused(PathKey),
    /// Whom the guest is shown as the owner of a path, and of all beneath it.
    Owner(PathKey, Option<Owner>),
}

pub struct EventLog {
    pub(super) file: File,
    pub length: u64,
    pub version: u32,
    pub run: u64,
    pub runs: BTreeMap<u64, Run>,
    /// A new scan, until the recorder takes it.
    pub scan: Option<Scan>,
    /// Oldest first, and never empty.
    pub steps: BTreeMap<PathKey, Vec<Step>>,
    pub versions: Vec<Version>,
    pub overlay_entries: BTreeMap<PathKey, OverlayEntry>,
    pub superseded: BTreeMap<PathKey, OverlayEntry>,
    pub(super) owners: BTreeMap<PathKey, Owner>,
    pub(super) blobs: Blobs,
    pub(super) renaming: Option<Rename>,
    /// Why changes of this run were last refused.
    pub shortage: Option<Shortage>,
    /// Whether a command of the user's is writing. Its lines start with a space, so that the audit log does not take
    /// them for the guest's doing.
    pub is_users: bool,
    /// Only for the watcher: the paths that the guest made and removed again, of which no step is left.
    pub vanished: Option<HashSet<PathKey>>,
    /// Only for the file server.
    pub view_changes: Option<ViewChanges>,
}

/// Where the events since this was last taken may have changed what the guest sees.
#[derive(Default)]
pub struct ViewChanges {
    pub paths: BTreeSet<PathKey>,
    /// These have a new owner, and so has all beneath them.
    pub owners: BTreeSet<PathKey>,
    pub has_new_rules: bool,
}

impl ViewChanges {
    fn note(&mut self, event: &Event) {
        if let Event::Shadow(path, _) | Event::Superseded(path, _) | Event::Owner(path, _) = event {
            self.paths.insert(path.clone());
        }
        match event {
            Event::Owner(path, _) => _ = self.owners.insert(path.clone()),
            Event::Survey(_) => self.has_new_rules = true,
            _ => {}
        }
    }
}

/// The blobs, and what follows from them.
#[derive(Default)]
pub struct Blobs {
    pub all: HashMap<BlobId, Blob>,
    pub highest: u64,
    /// Those that are still in a share, by path.
    pub in_share: BTreeMap<PathKey, BlobId>,
    /// How many states name each.
    pub users: HashMap<BlobId, u32>,
    /// The copy of each that has one while it is still in a share.
    pub backups: HashMap<BlobId, Content>,
    /// Those that no state names.
    pub unused: BTreeSet<BlobId>,
    /// The bytes in the blob store, by run.
    pub stored: BTreeMap<(u64, Account), u64>,
}

/// The entries of `map` at or beneath `folder`.
pub fn beneath<'a, T>(map: &'a BTreeMap<PathKey, T>, folder: &'a Path) -> impl Iterator<Item = (&'a PathKey, &'a T)> {
    map.range::<Path, _>((Bound::Included(folder), Bound::Unbounded))
        .take_while(move |(path, _)| path.starts_with(folder))
}

impl Blobs {
    fn set(&mut self, id: BlobId, blob: Option<Blob>) {
        match self.all.remove(&id).map(|old| old.place) {
            Some(Place::Share(path, _)) if self.in_share.get(&path) == Some(&id) => _ = self.in_share.remove(&path),
            Some(Place::Vault { bytes, run, account, .. }) => {
                self.stored.entry((run, account)).and_modify(|total| *total = total.saturating_sub(bytes));
            }
            _ => {}
        }
        self.highest = self.highest.max(id.0);
        let Some(blob) = blob else {
            self.unused.remove(&id);
            return;
        };
        match &blob.place {
            Place::Share(path, _) => {
                if let Some(displaced) = self.in_share.insert(path.clone(), id).and_then(|old| self.all.get_mut(&old)) {
                    displaced.place = Place::Lost;
                }
            }
            Place::Vault { bytes, run, account, .. } => {
                let total = self.stored.entry((*run, *account)).or_default();
                *total = total.saturating_add(*bytes);
            }
            Place::Lost => {}
        }
        if !self.users.contains_key(&id) {
            self.unused.insert(id);
        }
        self.all.insert(id, blob);
    }

    fn retain(&mut self, ids: impl Iterator<Item = BlobId>) {
        for id in ids {
            *self.users.entry(id).or_default() += 1;
            self.unused.remove(&id);
        }
    }

    fn release(&mut self, ids: impl Iterator<Item = BlobId>) {
        for id in ids {
            match self.users.get_mut(&id) {
                Some(count) if *count > 1 => *count -= 1,
                _ => {
                    self.users.remove(&id);
                    self.unused.insert(id);
                }
            }
        }
    }

    fn follow(&mut self, rename: &Rename) {
        let mut moves = Vec::new();
        let back = rename.is_exchange.then_some((&rename.to, &rename.from));
        for (from, to) in [(&rename.from, &rename.to)].into_iter().chain(back) {
            for (path, id) in beneath(&self.in_share, from) {
                moves.push((
                    *id,
                    PathKey(to.components().chain(path.components().skip(from.components().count())).collect()),
                ));
            }
        }
        let mut moved = Vec::new();
        for (id, path) in moves {
            if let Some(Blob { place: Place::Share(_, stamp), author }) = self.all.get(&id).cloned() {
                moved.push((id, Blob { place: Place::Share(path, stamp), author }));
                self.set(id, None);
            }
        }
        for (id, blob) in moved {
            self.set(id, Some(blob));
        }
    }
}

fn blob_of(version: &Version) -> impl Iterator<Item = BlobId> {
    version.state.body().map(|content| content.blob).into_iter()
}

impl EventLog {
    /// `file` is open to read and to append.
    pub fn new(file: File) -> Self {
        Self {
            file,
            length: 0,
            version: VERSION,
            run: 0,
            runs: BTreeMap::new(),
            scan: None,
            steps: BTreeMap::new(),
            versions: Vec::new(),
            overlay_entries: BTreeMap::new(),
            superseded: BTreeMap::new(),
            owners: BTreeMap::new(),
            blobs: Blobs::default(),
            renaming: None,
            shortage: None,
            is_users: false,
            vanished: None,
            view_changes: None,
        }
    }

    /// Has `events` report each append.
    pub fn watch(&self, events: &dyn sbx_host::fs::FileEvents) -> Result<()> {
        events.watch_writes(&self.file).map(drop)
    }

    pub fn last_step(&self, path: &Path) -> Option<&Step> {
        self.steps.get(path)?.last()
    }

    pub fn catch_up(&mut self) -> Result<()> {
        if rustix::fs::fstat(&self.file)?.st_size as u64 <= self.length {
            return Ok(());
        }
        let mut reader = BufReader::new(self.file.try_clone().map_err(errno)?);
        let mut line = Vec::new();
        reader.seek(SeekFrom::Start(self.length)).map_err(errno)?;
        while reader.read_until(b'\n', &mut line).map_err(errno)? > 0 && line.ends_with(b"\n") {
            self.length += line.len() as u64;
            // What does not parse was cut short, so what it announced was never done.
            if let Ok(event) = serde_json::from_slice(&line) {
                if let (Event::Close(path, None), Some(vanished)) = (&event, &mut self.vanished)
                    && !line.starts_with(b" ")
                {
                    vanished.insert(path.clone());
                }
                self.apply(event);
            }
            line.clear();
        }
        Ok(())
    }

    /// It starts on a new line, in case the last writer was cut short.
    pub fn append(&mut self, event: &Event) -> Result<()> {
        let line = format!(
            "\n{}{}\n",
            if self.is_users { " " } else { "" },
            serde_json::to_string(event).map_err(|_| Errno::INVAL)?
        );
        self.file.write_all(line.as_bytes()).map_err(errno)?;
        // Unless another process has written too, there is nothing new to read.
        if rustix::fs::tell(&self.file)? != self.length + line.len() as u64 {
            return self.catch_up();
        }
        self.length += line.len() as u64;
        self.apply(event.clone());
        Ok(())
    }

    pub(super) fn apply(&mut self, event: Event) {
        self.view_changes.iter_mut().for_each(|changes| changes.note(&event));
        match event {
            Event::Version(version) => self.version = version,
            Event::Run(number, Some(run)) => {
                self.shortage = self.shortage.filter(|_| number <= self.run);
                self.run = self.run.max(number);
                self.runs.insert(number, run);
            }
            Event::Run(number, None) => _ = self.runs.remove(&number),
            Event::Survey(scan) => {
                self.scan = Some(*scan);
                self.shortage = None;
            }
            Event::Full(shortage) => self.shortage = Some(shortage),
            Event::Refused(_) => {}
            Event::Owner(path, Some(owner)) => _ = self.owners.insert(path, owner),
            Event::Owner(path, None) => _ = self.owners.remove(&path),
            Event::Shadow(path, Some(overlaid)) => _ = self.overlay_entries.insert(path, overlaid),
            Event::Shadow(path, None) => _ = self.overlay_entries.remove(&path),
            Event::Superseded(path, Some(overlaid)) => {
                self.overlay_entries.remove(&path);
                self.superseded.insert(path, overlaid);
            }
            Event::Superseded(path, None) => _ = self.superseded.remove(&path),
            Event::Unseen(path, is_unseen) => {
                if let Some(step) = self.steps.get_mut(&path).and_then(|steps| steps.last_mut()) {
                    step.is_unseen = is_unseen;
                }
            }
            Event::Begin(path, step) => {
                self.blobs.retain(step.blobs());
                self.steps.entry(path).or_default().push(step);
            }
            Event::Reopen(path) => {
                if let Some(step) = self.steps.get_mut(&path).and_then(|steps| steps.last_mut()) {
                    step.is_open = true;
                }
            }
            Event::Close(path, closed) => {
                let mut steps = self.steps.remove(&path).unwrap_or_default();
                self.blobs.retain(closed.iter().flat_map(Step::blobs));
                self.blobs.release(steps.pop().iter().flat_map(Step::blobs));
                steps.extend(closed);
                if !steps.is_empty() {
                    self.steps.insert(path, steps);
                }
            }
            Event::Steps(path, steps) => {
                self.blobs.retain(steps.iter().flat_map(Step::blobs));
                self.blobs.release(self.steps.remove(&path).iter().flatten().flat_map(Step::blobs));
                if !steps.is_empty() {
                    self.steps.insert(path, steps);
                }
            }
            Event::Blob(id, blob) => self.blobs.set(id, blob),
            Event::Renaming(rename) => self.renaming = Some(rename),
            Event::Renamed(has_happened) => {
                if let Some(rename) = self.renaming.take().filter(|_| has_happened) {
                    self.blobs.follow(&rename);
                }
            }
            Event::Kept(version) => {
                self.blobs.retain(blob_of(&version));
                self.blobs.backups.extend(version.backup_of.zip(version.state.body().copied()));
                self.versions.push(version);
            }
            Event::Expired(oldest) => {
                for version in self.versions.extract_if(.., |version| version.run < oldest) {
                    self.blobs.release(blob_of(&version));
                    if let Some(id) = version.backup_of {
                        self.blobs.backups.remove(&id);
                    }
                }
            }
        }
    }
}
