//! Watches the host's side of the shares: keeps the scan current, and reports edits to the guest's file watchers.

use crate::changes::{Event, OverlayKind, Recorder};
use crate::guard::{Candidates, Guarded, Scan, ScanContext, Settings};
use crate::mask::Visibility;
use crate::path_key::PathKey;
use crate::rooted_dirs::RootedDirs;
use crate::share::Share;
use anyhow::{Context, Result};
use rustix::io::Errno;
use sbx_host::fs::Metadata;

use rustix::fs::FileType;
use sbx_base::versioned_file;
use sbx_host::fs::{self as host, WatchBatch, WatchEvent};
use sbx_protocol::{Content, Edit, FileEdit, Request};
use sbx_secret_scan::{FileKind, MAX_SCANNED};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use tracing::{debug, warn};

/// At most this many edits of one burst, such as a checkout, are passed on to the guest.
const MAX_EDITS: usize = 2000;
const MAX_EVENTS: usize = 100_000;
/// For the notice at the start, files whose names say nothing are read until this many bytes have been. Each counts
/// for at least a thousandth of that.
const MAX_SCANNED_BYTES: u64 = 32 << 20;
const BURST: Duration = Duration::from_millis(60);
/// Where edits raise no events, only time tells that the scan may be stale.
const POLL_INTERVAL: Duration = Duration::from_secs(5);

pub struct Watcher {
    recorder: Recorder,
    shares: Vec<Share>,
    /// Absent if the user has too many watchers already.
    host: Option<host::Watcher>,
    /// Whether a share can change with no event, as on a network file system or a Windows drive.
    has_remote_share: bool,
    next_scan: Instant,
    candidates: Candidates,
}

impl Watcher {
    /// Tidies the record of changes and takes the first scan. To be done before the file server starts.
    pub fn new(changes: &Path, shares: &[Share], settings: Settings, outside: ScanContext) -> Result<Self> {
        let _lock = versioned_file::lock_folder(changes, || ())?;
        let open = || Recorder::open(changes, RootedDirs::of(shares)?);
        open()?.compact(changes)?;
        let host = host::Watcher::new(&Vec::from_iter(shares.iter().map(|share| Path::new(&share.host))));
        if let Err(error) = &host {
            warn!(%error, "cannot watch the shares, so edits on the host raise no events in the guest");
        }
        let recorder = open()?;
        let mut watcher = Self {
            has_remote_share: !recorder.folders.0.iter().all(|(_, root)| host::is_local(root)),
            recorder,
            shares: shares.into(),
            host: host.ok(),
            next_scan: Instant::now(),
            candidates: Candidates::default(),
        };
        watcher.recorder.event_log.vanished = Some(Default::default());
        let read_only = shares.iter().filter(|share| share.read_only).map(|share| PathKey::from(&share.host)).collect();
        let roots = shares.iter().map(|share| PathKey::from(&share.host)).collect();
        watcher
            .rescan(Scan { settings, outside, read_only, roots, ..watcher.recorder.rules.scan.clone() })
            .context("cannot scan the workspace")?;
        Ok(watcher)
    }

    fn rescan(&mut self, earlier: Scan) -> Result<()> {
        let start = Instant::now();
        let recorder = &mut self.recorder;
        let (scan, mut candidates) = Scan::take(&recorder.folders, earlier, &|path| recorder.is_guests_own(path));
        let mut folders = std::mem::take(&mut candidates.folders);
        if scan != recorder.rules.scan {
            recorder.record(&Event::Survey(scan.into()))?;
        }
        for path in recorder.rules.scan.guest_only.clone() {
            let is_there =
                recorder.folders.metadata(&path).is_ok_and(|found| found.is_some_and(|found| found.kind().is_dir()));
            match (
                recorder.rules.is_guest_only(&recorder.folders, &path, true),
                recorder.event_log.overlay_entries.get(&path).map(|overlaid| overlaid.kind),
            ) {
                (true, None) if is_there => recorder.add_stub(&path)?,
                // The user has since asked to share it.
                (false, Some(OverlayKind::Private)) => recorder.replace_overlay(&path, None)?,
                _ => {}
            }
        }
        // If there is not room for all, git's folders and the shallow ones matter most.
        folders
            .sort_by_cached_key(|folder| (recorder.rules.git_folder_of(folder).is_none(), folder.components().count()));
        for folder in &folders {
            self.watch(folder);
        }
        self.next_scan = Instant::now() + 10 * start.elapsed();
        self.candidates = candidates;
        Ok(())
    }

    /// Notes which of the files that the last scan saw are hidden. No mask waits for this, so a guest may boot
    /// meanwhile.
    pub fn find_hidden(&mut self) -> Result<()> {
        self.recorder.catch_up()?;
        let Candidates { named, others, .. } = std::mem::take(&mut self.candidates);
        let recorder = &self.recorder;
        let mut budget = MAX_SCANNED_BYTES;
        let is_affordable = |path: &PathBuf| {
            let size = recorder.folders.metadata(path).ok().flatten().map_or(0, |found| found.size);
            budget = budget.saturating_sub(if size > MAX_SCANNED { 0 } else { size.max(MAX_SCANNED_BYTES / 1000) });
            budget > 0
        };
        let untracked =
            others.into_iter().filter(|path| !recorder.masks().is_tracked(path, false)).take_while(is_affordable);
        let known = recorder.masks().concealed_beneath(Path::new("/"));
        let all = BTreeSet::from_iter(named.into_iter().chain(untracked).chain(known));
        let hidden = Vec::from_iter(
            all.into_iter()
                .filter(|path| !recorder.folders.is_absent(path) && recorder.visibility(path) != Visibility::Shown),
        );
        let packed = recorder.masks().packed_secrets(&hidden).into_iter().map(PathKey).collect();
        let masked = hidden.into_iter().map(PathKey).collect();
        let old = &recorder.rules.scan;
        if (&masked, &packed) != (&old.masked, &old.packed) {
            self.recorder.record(&Event::Survey(Scan { masked, packed, ..old.clone() }.into()))?;
        }
        Ok(())
    }

    /// Has the guest's git ignore what may be shown in place of an untracked file, so that no `git add -A` takes that.
    /// `None` if there is no such file.
    pub fn ignore_files(&self) -> Option<Vec<FileEdit>> {
        let masks = self.recorder.masks();
        let scan = &self.recorder.rules.scan;
        let is_replaced = |path: &Path| {
            FileKind::of(path) == FileKind::Dotenv || matches!(self.recorder.visibility(path), Visibility::Replaced(..))
        };
        let pattern = |path: &PathKey| {
            let name = masks.worktree_of(path)?.name_of(path)?.to_string();
            let escaped = name.chars().flat_map(|c| "\\*?[ ".contains(c).then_some('\\').into_iter().chain([c]));
            (!name.contains('\n')).then(|| format!("/{}\n", String::from_iter(escaped)))
        };
        let own = String::from_iter(scan.masked.iter().filter(|path| is_replaced(path)).filter_map(pattern));
        let edit = |(path, users): &(String, String)| FileEdit {
            path: format!("/{path}"),
            content: Content::Text(format!("{users}\n{own}")),
        };
        (!own.is_empty()).then(|| scan.outside.ignore_files.iter().map(edit).collect())
    }

    fn watch(&mut self, folder: &Path) {
        let Some(host) = self.host.as_mut().filter(|host| !host.is_full()) else { return };
        match self.recorder.folders.open(folder).and_then(|opened| host.add(&opened, folder)) {
            Ok(()) if host.is_full() => warn!("the shares have too many folders, so some are not watched"),
            // It has gone meanwhile.
            Ok(()) | Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => {}
            Err(error @ Errno::ACCESS) => debug!(%error, ?folder, "cannot watch a folder"),
            Err(error) => warn!(%error, ?folder, "cannot watch a folder"),
        }
    }

    fn in_guest(&self, path: &Path) -> Option<String> {
        let share =
            self.shares.iter().filter(|share| path.starts_with(&share.host)).max_by_key(|share| share.host.len())?;
        Path::new(&share.target).join(path.strip_prefix(&share.host).ok()?).to_str().map(Into::into)
    }

    /// Tells the guest where to mount folders of its own.
    pub fn guest_only(&self) -> Request {
        let stubs = self
            .recorder
            .event_log
            .overlay_entries
            .iter()
            .filter(|(_, overlaid)| overlaid.kind == OverlayKind::Private);
        Request::GuestOnly {
            names: self.recorder.rules.guest_only_names(),
            paths: stubs.filter_map(|(path, _)| self.in_guest(path)).collect(),
        }
    }

    /// Ends only if the record of changes cannot be read.
    pub fn run(mut self, mut send: impl FnMut(Request)) -> Result<()> {
        let mut is_stale = false;
        let mut ignore_files = self.ignore_files();
        loop {
            let WatchBatch { events, has_overflowed } = self.next_events(is_stale);
            self.recorder.catch_up()?;
            is_stale |= has_overflowed || events.iter().any(|(path, event)| self.needs_rescan(path, *event));
            let edits = self.edits(events);
            // What is left is mostly from folders that are not watched.
            if let Some(vanished) = &mut self.recorder.event_log.vanished
                && vanished.len() > MAX_EVENTS
            {
                vanished.clear();
            }
            if !edits.is_empty() {
                send(Request::Replay(edits));
            }
            if !is_stale || Instant::now() < self.next_scan {
                continue;
            }
            if let Err(error) = self.rescan(self.recorder.rules.scan.clone()) {
                warn!("cannot scan the shares again, so a new trigger may not be guarded yet: {error:#}");
                continue;
            }
            is_stale = false;
            send(self.guest_only());
            self.find_hidden()?;
            let files = self.ignore_files();
            if files != ignore_files
                && let Some(files) = files.clone()
            {
                send(Request::Edit(files));
            }
            ignore_files = files;
        }
    }

    /// Waits for a burst of edits or, if the scan is stale, at most until the next is due.
    fn next_events(&mut self, is_stale: bool) -> WatchBatch {
        let until_due = self.next_scan.saturating_duration_since(Instant::now());
        let Some(host) = &mut self.host else {
            std::thread::sleep(until_due + POLL_INTERVAL);
            return WatchBatch { has_overflowed: true, ..WatchBatch::default() };
        };
        let next_poll = self.has_remote_share.then_some(self.next_scan + POLL_INTERVAL);
        let until_poll = next_poll.map(|time| time.saturating_duration_since(Instant::now()));
        if let Err(error) = host.wait(is_stale.then_some(until_due + BURST).or(until_poll)) {
            warn!(%error, "cannot wait for edits on the host");
        }
        std::thread::sleep(BURST);
        let mut batch = host.read(MAX_EVENTS);
        batch.has_overflowed |= next_poll.is_some_and(|time| Instant::now() >= time);
        batch
    }

    fn needs_rescan(&self, path: &Path, event: WatchEvent) -> bool {
        let Recorder { rules, folders, .. } = &self.recorder;
        let is_guarded = rules.guards(folders, path, FileType::Symlink).is_some_and(|why| match why {
            // A link there would matter, and git makes none.
            Guarded::InGitFolder(_, names) => !["refs", "info", "objects"].contains(&&*names[0]) || names.len() > 1,
            _ => true,
        });
        let is_work = rules.git_folder_of(path).is_none();
        // A folder that arrives whole may bring triggers with it.
        let has_arrived = event.is_folder && event.is_new && !self.recorder.is_as_left(path);
        let is_new_secret = || {
            !rules.scan.masked.contains(path)
                && (self.recorder.visibility(path) != Visibility::Shown
                    || FileKind::of(path) == FileKind::Dotenv && path.is_symlink())
        };
        is_guarded || (is_work && (has_arrived || is_new_secret()))
    }

    /// The edits to replay in the guest. That leaves out its own changes, and what it cannot see.
    fn edits(&mut self, mut events: BTreeMap<PathBuf, WatchEvent>) -> Vec<(Edit, String)> {
        let mut edits = Vec::new();
        while let Some((path, event)) = events.pop_first() {
            let has_vanished = self.recorder.event_log.vanished.as_mut().is_some_and(|all| all.remove(&*path));
            let Recorder { rules, folders, .. } = &self.recorder;
            let now = folders.metadata(&path).unwrap_or_default().as_ref().map(Metadata::kind);
            let is_folder = now.map_or(event.is_folder, FileType::is_dir);
            let is_new = event.is_new;
            let git = rules.git_folder_of(&path).map(|git| git == path);
            if git == Some(false)
                || self.recorder.visibility(&path) == Visibility::Hidden
                || rules.is_guest_only(folders, &path, is_folder)
            {
                continue;
            }
            if is_new && is_folder {
                self.watch(&path);
                events.extend(
                    self.recorder
                        .folders
                        .list(&path)
                        .unwrap_or_default()
                        .into_iter()
                        .map(|(name, _)| (path.join(name), WatchEvent { is_new: true, is_folder: false })),
                );
            }
            let steps: &[Edit] = match (now.is_some(), is_folder, is_new) {
                _ if edits.len() >= MAX_EDITS || self.recorder.is_as_left(&path) => &[],
                (false, ..) if has_vanished => &[],
                (false, _, true) | (true, true, false) => &[],
                (false, true, _) => &[Edit::RemovedFolder],
                (false, false, _) => &[Edit::Removed],
                (true, true, true) => &[Edit::CreatedFolder],
                (true, false, true) => &[Edit::Replaced, Edit::Created, Edit::Changed],
                (true, false, false) => &[Edit::Changed],
            };
            edits.extend(self.in_guest(&path).iter().flat_map(|path| steps.iter().map(|step| (*step, path.clone()))));
        }
        edits
    }
}
