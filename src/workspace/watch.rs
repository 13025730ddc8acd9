//! Follows the host's side of the shares: keeps the survey true, and reports edits for the guest's file watchers.

use crate::changes::{Event, Journal, ShadowKind};
use crate::folders::{Folders, kind, magic_path};
use crate::guard::{Candidates, Guarded, Outside, Settings, Survey};
use crate::mask::Visibility;
use crate::{Key, Share};
use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::FileType;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use sbx_base::versioned_file;
use sbx_protocol::{Content, Edit, FileEdit, Request};
use sbx_secret_scan::{FileKind, MAX_SCANNED};
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// The user's editor needs watches too, from the same allowance.
const MAX_WATCHES: usize = 30_000;
/// Of one burst of edits, such as a checkout, this many are passed on.
const MAX_EDITS: usize = 2000;
const MAX_EVENTS: usize = 100_000;
/// For the notice at the start, files whose names say nothing are read until this many bytes have been. Each counts
/// for at least a thousandth of that.
const MAX_SCANNED_BYTES: u64 = 32 << 20;
const BURST: Duration = Duration::from_millis(60);

pub struct Watcher {
    journal: Journal,
    shares: Vec<Share>,
    /// Absent if the user has too many already.
    inotify: Option<OwnedFd>,
    watched: HashMap<i32, PathBuf>,
    room: usize,
    next_survey: Instant,
    candidates: Candidates,
}

impl Watcher {
    /// Tidies the record of changes and takes the first survey. To be done before the file server starts.
    pub fn new(changes: &Path, shares: &[Share], settings: Settings, outside: Outside) -> Result<Self> {
        let _lock = versioned_file::lock_folder(changes, || ())?;
        let open = || Journal::open(changes, Folders::of(shares)?);
        open()?.compact(changes)?;
        let allowance = std::fs::read_to_string("/proc/sys/fs/inotify/max_user_watches")
            .ok()
            .and_then(|text| text.trim().parse::<usize>().ok());
        let (inotify, room) = (
            inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok(),
            MAX_WATCHES.min(allowance.unwrap_or(0) / 4),
        );
        let mut watcher = Self {
            journal: open()?,
            shares: shares.into(),
            inotify,
            watched: HashMap::new(),
            room,
            next_survey: Instant::now(),
            candidates: Candidates::default(),
        };
        watcher.journal.ledger.vanished = Some(Default::default());
        let read_only = shares.iter().filter(|share| share.read_only).map(|share| Key::from(&share.host)).collect();
        let roots = shares.iter().map(|share| Key::from(&share.host)).collect();
        watcher
            .survey(Survey { settings, outside, read_only, roots, ..watcher.journal.rules.survey.clone() })
            .context("cannot survey the workspace")?;
        Ok(watcher)
    }

    fn survey(&mut self, earlier: Survey) -> Result<()> {
        let (start, journal) = (Instant::now(), &mut self.journal);
        let (survey, mut candidates) = Survey::take(&journal.folders, earlier, &|path| journal.is_guests_own(path));
        let mut folders = std::mem::take(&mut candidates.folders);
        if survey != journal.rules.survey {
            journal.record(&Event::Survey(survey.into()))?;
        }
        for path in journal.rules.survey.guest_only.clone() {
            let is_there =
                journal.folders.status(&path).is_ok_and(|found| found.is_some_and(|found| kind(&found).is_dir()));
            match (
                journal.rules.is_guest_only(&journal.folders, &path, true),
                journal.ledger.shadows.get(&path).map(|shadow| shadow.kind),
            ) {
                (true, None) if is_there => journal.add_stub(&path)?,
                // The user has since asked to share it.
                (false, Some(ShadowKind::Private)) => journal.replace_shadow(&path, None)?,
                _ => {}
            }
        }
        // If there is not room for all, git's folders and the shallow ones matter most.
        folders
            .sort_by_cached_key(|folder| (journal.rules.git_folder_of(folder).is_none(), folder.components().count()));
        folders.iter().for_each(|folder| self.watch(folder));
        self.next_survey = Instant::now() + 10 * start.elapsed();
        self.candidates = candidates;
        Ok(())
    }

    /// Notes which of the files that the last survey saw are hidden. No mask waits for this, so a guest may boot meanwhile.
    pub fn find_hidden(&mut self) -> Result<()> {
        self.journal.catch_up()?;
        let (Candidates { named, others, .. }, journal) = (std::mem::take(&mut self.candidates), &self.journal);
        let mut budget = MAX_SCANNED_BYTES;
        let is_affordable = |path: &PathBuf| {
            let size = journal.folders.status(path).ok().flatten().map_or(0, |found| found.stx_size);
            budget = budget.saturating_sub(if size > MAX_SCANNED { 0 } else { size.max(MAX_SCANNED_BYTES / 1000) });
            budget > 0
        };
        let untracked =
            others.into_iter().filter(|path| !journal.masks().is_tracked(path, false)).take_while(is_affordable);
        let known = journal.masks().concealed_beneath(Path::new("/"));
        let all = BTreeSet::from_iter(named.into_iter().chain(untracked).chain(known));
        let hidden = Vec::from_iter(
            all.into_iter()
                .filter(|path| !journal.folders.is_absent(path) && journal.visibility(path) != Visibility::Shown),
        );
        let packed = journal.masks().packed_secrets(&hidden).into_iter().map(Key).collect();
        let (masked, old) = (hidden.into_iter().map(Key).collect(), &journal.rules.survey);
        if (&masked, &packed) != (&old.masked, &old.packed) {
            self.journal.record(&Event::Survey(Survey { masked, packed, ..old.clone() }.into()))?;
        }
        Ok(())
    }

    /// Has the guest's git ignore what may be shown in place of an untracked file, so that no `git add -A` takes that.
    /// `None` if there is no such file.
    pub fn ignore_files(&self) -> Option<Vec<FileEdit>> {
        let (masks, survey) = (self.journal.masks(), &self.journal.rules.survey);
        let is_replaced = |path: &Path| {
            FileKind::of(path) == FileKind::Dotenv || matches!(self.journal.visibility(path), Visibility::Replaced(..))
        };
        let pattern = |path: &Key| {
            let name = masks.worktree_of(path)?.name_of(path)?.to_string();
            let escaped = name.chars().flat_map(|c| "\\*?[ ".contains(c).then_some('\\').into_iter().chain([c]));
            (!name.contains('\n')).then(|| format!("/{}\n", String::from_iter(escaped)))
        };
        let own = String::from_iter(survey.masked.iter().filter(|path| is_replaced(path)).filter_map(pattern));
        let edit = |(path, users): &(String, String)| FileEdit {
            path: format!("/{path}"),
            content: Content::Text(format!("{users}\n{own}")),
        };
        (!own.is_empty()).then(|| survey.outside.ignore_files.iter().map(edit).collect())
    }

    fn watch(&mut self, folder: &Path) {
        let events = WatchFlags::CREATE
            | WatchFlags::DELETE
            | WatchFlags::MOVE
            | WatchFlags::MODIFY
            | WatchFlags::ATTRIB
            | WatchFlags::ONLYDIR;
        if let Some((inotify, opened)) =
            self.inotify.as_ref().filter(|_| self.watched.len() < self.room).zip(self.journal.folders.open(folder).ok())
        {
            self.watched.extend(
                inotify::add_watch(inotify, magic_path(&opened), events).ok().map(|number| (number, folder.into())),
            );
        }
    }

    fn in_guest(&self, path: &Path) -> Option<String> {
        let share =
            self.shares.iter().filter(|share| path.starts_with(&share.host)).max_by_key(|share| share.host.len())?;
        Path::new(&share.target).join(path.strip_prefix(&share.host).ok()?).to_str().map(Into::into)
    }

    /// Tells the guest where to mount folders of its own.
    pub fn guest_only(&self) -> Request {
        let stubs = self.journal.ledger.shadows.iter().filter(|(_, shadow)| shadow.kind == ShadowKind::Private);
        Request::GuestOnly {
            names: self.journal.rules.guest_only_names(),
            paths: stubs.filter_map(|(path, _)| self.in_guest(path)).collect(),
        }
    }

    /// Ends only if the record of changes cannot be read.
    pub fn run(mut self, mut send: impl FnMut(Request)) -> Result<()> {
        let (mut is_stale, mut ignore_files) = (false, self.ignore_files());
        loop {
            // With no watches, only time tells that the survey may be stale.
            let pause = self.next_survey.saturating_duration_since(Instant::now())
                + if self.inotify.is_some() { BURST } else { Duration::from_secs(5) };
            let patience = Some(Timespec::try_from(pause)?).filter(|_| is_stale || self.inotify.is_none());
            let _ = poll(
                &mut Vec::from_iter(self.inotify.iter().map(|inotify| PollFd::new(inotify, PollFlags::IN))),
                patience.as_ref(),
            );
            std::thread::sleep(BURST);
            let (events, has_lost_some) = self.read_events();
            self.journal.catch_up()?;
            is_stale |= has_lost_some || events.iter().any(|(path, flags)| self.bears_on_survey(path, *flags));
            let edits = self.edits(events);
            // What is left is mostly from folders that are not watched.
            self.journal.ledger.vanished.iter_mut().filter(|left| left.len() > MAX_EVENTS).for_each(HashSet::clear);
            if !edits.is_empty() {
                send(Request::Replay(edits));
            }
            if is_stale && Instant::now() >= self.next_survey && self.survey(self.journal.rules.survey.clone()).is_ok()
            {
                is_stale = false;
                send(self.guest_only());
                self.find_hidden()?;
                let files = self.ignore_files();
                if std::mem::replace(&mut ignore_files, files.clone()) != files {
                    files.into_iter().for_each(|files| send(Request::Edit(files)));
                }
            }
        }
    }

    fn bears_on_survey(&self, path: &Path, flags: ReadFlags) -> bool {
        let Journal { rules, folders, .. } = &self.journal;
        let is_guarded = rules.guards(folders, path, FileType::Symlink).is_some_and(|why| match why {
            // A link there would matter, and git makes none.
            Guarded::InGitFolder(_, names) => !["refs", "info", "objects"].contains(&&*names[0]) || names.len() > 1,
            _ => true,
        });
        let is_work = rules.git_folder_of(path).is_none();
        // A folder that arrives whole may bring triggers with it.
        let has_arrived = flags.contains(ReadFlags::ISDIR)
            && flags.intersects(ReadFlags::MOVED_TO | ReadFlags::CREATE)
            && !self.journal.is_as_left(path);
        let is_new_secret = || {
            !rules.survey.masked.contains(path)
                && (self.journal.visibility(path) != Visibility::Shown
                    || FileKind::of(path) == FileKind::Dotenv && path.is_symlink())
        };
        is_guarded || (is_work && (has_arrived || is_new_secret()))
    }

    fn read_events(&mut self) -> (BTreeMap<PathBuf, ReadFlags>, bool) {
        let (mut events, mut buffer) = (BTreeMap::<PathBuf, ReadFlags>::new(), [MaybeUninit::uninit(); 16 << 10]);
        let Some(inotify) = &self.inotify else { return (events, true) };
        let (mut reader, mut has_lost_some) = (inotify::Reader::new(inotify, &mut buffer), false);
        while let (Ok(event), ..MAX_EVENTS) = (reader.next(), events.len()) {
            has_lost_some |= event.events().contains(ReadFlags::QUEUE_OVERFLOW);
            if event.events().contains(ReadFlags::IGNORED) {
                self.watched.remove(&event.wd());
            }
            if let Some((folder, name)) = self.watched.get(&event.wd()).zip(event.file_name()) {
                *events.entry(folder.join(OsStr::from_bytes(name.to_bytes()))).or_insert(ReadFlags::empty()) |=
                    event.events();
            }
        }
        (events, has_lost_some)
    }

    /// Leaves out the guest's own doings, and what it cannot see.
    fn edits(&mut self, mut events: BTreeMap<PathBuf, ReadFlags>) -> Vec<(Edit, String)> {
        let mut edits = Vec::new();
        while let Some((path, flags)) = events.pop_first() {
            let has_vanished = self.journal.ledger.vanished.as_mut().is_some_and(|all| all.remove(&*path));
            let Journal { rules, folders, .. } = &self.journal;
            let now = folders.status(&path).unwrap_or_default().as_ref().map(kind);
            let (is_folder, is_new) = (
                now.map_or(flags.contains(ReadFlags::ISDIR), FileType::is_dir),
                flags.intersects(ReadFlags::CREATE | ReadFlags::MOVED_TO),
            );
            let git = rules.git_folder_of(&path).map(|git| git == path);
            if git == Some(false)
                || self.journal.visibility(&path) == Visibility::Hidden
                || rules.is_guest_only(folders, &path, is_folder)
            {
                continue;
            }
            if is_new && is_folder {
                self.watch(&path);
                events.extend(
                    self.journal
                        .folders
                        .list(&path)
                        .unwrap_or_default()
                        .into_iter()
                        .map(|(name, _)| (path.join(name), ReadFlags::CREATE)),
                );
            }
            let steps: &[Edit] = match (now.is_some(), is_folder, is_new) {
                _ if edits.len() >= MAX_EDITS || self.journal.is_as_left(&path) => &[],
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
