//! Carries out the plans of an undo. What a plan replaces is first kept, and each path changes in one rename,
//! so a crash loses nothing, and running the command again finishes the job.

use super::entry::{Body, Entry};
use super::event_log::beneath;
use super::outcome::Conflict;
use super::plan::{Plan, Plans};
use super::state::{Account, Author, BlobId, Place, ReplacedBy, State, Step, Version};
use super::{Event, Recorder, Stamp};
use crate::copy::{Durability, Source, TEMPORARY, land_from, make_folders};
use crate::guard::git_file::{GitFile, classify};
use crate::path_key::PathKey;
use crate::rooted_dirs::RootedDirs;
use rustix::fs::{self, AtFlags, FlockOperation, Mode, OFlags};
use rustix::io::{Errno, Result};
use sbx_base::progress::{self, Progress};
use sbx_base::time::Timestamp;
use sbx_host::fs::{FileRef, errno, sync_file_system};
use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// In a lock of git's that is ours, so that one which a killed command left can be told from git's own.
const LOCK_MARK: &[u8] = b"sbx is changing this\n";
/// Work of this many bytes shows its progress. A file counts for some more than it has.
const LONG_WORK: u64 = 128 << 20;
const BYTES_PER_FILE: u64 = 32 << 10;

/// How a path gets its new state.
#[derive(Clone, Debug, PartialEq)]
enum Method {
    Write,
    SetMode,
    /// What it is to have is the start of what it has.
    Truncate(u64),
    /// The file that the guest moved goes back. It has a further name here meanwhile.
    MoveBack(BlobId, PathBuf),
}

pub(super) fn set_mode(folders: &RootedDirs, path: &Path, mode: u16) -> Result<()> {
    folders.open(path)?.set_mode(sbx_host::fs::permissions(mode))
}

fn lock_path(path: &Path) -> PathBuf {
    path.with_added_extension("lock")
}

/// Keeps git from changing a file, by git's own convention, until it is dropped.
pub(super) struct GitLock<'a> {
    folders: &'a RootedDirs,
    path: PathBuf,
    _file: File,
}

impl<'a> GitLock<'a> {
    pub(super) fn take(folders: &'a RootedDirs, locked: &Path) -> std::result::Result<Self, Conflict> {
        let path = lock_path(locked);
        let (folder, name) = folders.parent(&path)?;
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let mut file = match fs::openat(folder, name, flags, Mode::RUSR | Mode::WUSR) {
            Err(Errno::EXIST) => {
                return Err(Conflict::Failed(format!("git is changing it, or has left {name:?} behind")));
            }
            other => File::from(other?),
        };
        let marked =
            fs::flock(&file, FlockOperation::LockExclusive).and_then(|()| file.write_all(LOCK_MARK).map_err(errno));
        let lock = Self { folders, path, _file: file };
        Ok(marked.map(|()| lock)?)
    }
}

impl Drop for GitLock<'_> {
    fn drop(&mut self) {
        // If it stays, the next command takes it away.
        if let Err(error) = self.folders.unlink(&self.path, AtFlags::empty()) {
            tracing::warn!(%error, path = ?self.path, "cannot delete sbx's lock on a file of git's");
        }
    }
}

impl Recorder {
    /// Removes the locks and half-made copies that a killed command left beside `paths`.
    pub(super) fn sweep<'a>(&self, paths: impl IntoIterator<Item = &'a Path>) {
        let mut places = HashSet::<&Path>::from_iter(self.folders.0.iter().map(|(root, _)| &**root));
        for path in paths {
            places.extend(path.parent());
            places.extend(classify(&self.rules, path).map(|(git, _)| git));
        }
        for folder in places {
            for (name, _) in self.folders.list(folder).unwrap_or_default() {
                let path = folder.join(&name);
                let is_copy = name.as_bytes().starts_with(TEMPORARY.as_bytes()) && self.blob_at(&path).is_none();
                let is_leftover = is_copy || (name.as_bytes().ends_with(b".lock") && self.is_stale_lock(&path));
                if is_leftover && let Err(error) = self.folders.unlink(&path, AtFlags::empty()) {
                    tracing::warn!(%error, ?path, "cannot delete what a killed command has left");
                }
            }
        }
    }

    fn is_stale_lock(&self, path: &Path) -> bool {
        let file = self.folders.open(path).and_then(|found| found.reopen(OFlags::RDONLY));
        self.folders.read(path, LOCK_MARK.len() as u64).is_ok_and(|text| text == LOCK_MARK)
            && file.is_ok_and(|file| fs::flock(file, FlockOperation::NonBlockingLockExclusive).is_ok())
    }

    pub(super) fn keep_version(
        &mut self,
        path: &Path,
        state: State,
        replaced_by: ReplacedBy,
        offset: Option<u64>,
    ) -> Result<()> {
        if state.is_absent() || state.is_folder() {
            return Ok(());
        }
        let run = self.event_log.run;
        let time = Timestamp::now();
        self.record(&Event::Kept(Version { path: path.into(), state, run, time, replaced_by, offset, backup_of: None }))
    }

    /// Gives bytes that are in memory, held or at `path` a copy in the blob store that a state can name.
    pub(super) fn keep_copy(&mut self, path: &Path, entry: &Entry) -> Result<State> {
        let (mode, body) = match entry {
            Entry::File { mode, body } => (*mode, body),
            Entry::Folder { mode } => return Ok(State::Folder { mode: *mode }),
            Entry::Ref(value) => return Ok(State::Ref(value.clone())),
            Entry::Absent => return Ok(State::Absent),
        };
        let (place, size) = match body {
            Body::Kept(content) => return Ok(State::File { mode, body: *content }),
            Body::Bytes(bytes) => {
                (self.copy_to_blob_store(Source::Bytes(bytes), Account::Replaced)?, bytes.len() as u64)
            }
            Body::Host(_) | Body::Stored(_) => {
                let opened = self.open_body(path, body)?;
                (self.copy_to_blob_store(opened.source(None), Account::Replaced)?, opened.size)
            }
        };
        Ok(State::File { mode, body: self.new_content(place, Author::Fixed, size)? })
    }

    /// A plan that fails gets the cause as its conflict, and keeps its steps. The others go on.
    pub(super) fn carry_out(&mut self, plans: &mut Plans, progress: &dyn Progress) -> Result<()> {
        let changing = Vec::from_iter(plans.iter().filter(|(_, plan)| plan.changes()).map(|(path, _)| path.clone()));
        let mut methods = self.choose_methods(plans, &changing);
        let moving = HashSet::<BlobId>::from_iter(methods.values().filter_map(|method| match method {
            Method::MoveBack(blob, _) => Some(*blob),
            _ => None,
        }));
        let written = changing.iter().filter(|path| methods[*path] == Method::Write);
        let sizes =
            written.flat_map(|path| [&plans[path].now, &plans[path].wanted].map(|entry| self.size(path, entry)));
        let total = sizes.flatten().fold(changing.len() as u64 * BYTES_PER_FILE, u64::saturating_add);
        let step = (total >= LONG_WORK).then(|| progress.step("Restoring files", Some(total)));
        let step = step.as_deref();

        let mut attempt =
            |recorder: &mut Self,
             path: &PathKey,
             work: &dyn Fn(&mut Self, &Plan, &Method) -> std::result::Result<(), Conflict>| {
                if let Some((plan, method)) = plans.get_mut(path).zip(methods.get(path))
                    && let Err(conflict) = work(recorder, plan, method)
                {
                    plan.leave(Some(conflict));
                    methods.remove(path);
                }
            };
        for path in &changing {
            attempt(self, path, &|recorder, plan, method| Ok(recorder.prepare(path, plan, method, &moving, step)?));
        }
        if changing.is_empty() {
            return self.retire_steps(plans);
        }
        sync_file_system(&self.blob_store.0).map_err(errno)?;
        for path in &changing {
            attempt(self, path, &|recorder, _, method| Ok(recorder.set_aside(method)?));
        }
        // Or the packed value of a ref that goes would show meanwhile.
        let is_first =
            |recorder: &Self, path: &Path| recorder.packed_refs_at(path).is_some_and(|refs| !refs.is_empty());
        let (first, rest): (Vec<&PathKey>, Vec<&PathKey>) = changing.iter().partition(|path| is_first(self, path));
        for path in first {
            attempt(self, path, &|recorder, plan, method| recorder.put(path, plan, method, step));
        }
        for path in rest.iter().rev() {
            attempt(self, path, &|recorder, plan, _| recorder.clear(path, plan));
        }
        // A `packed-refs` that comes back does so after the refs that override it.
        let (last, rest): (Vec<&PathKey>, Vec<&PathKey>) =
            rest.into_iter().partition(|path| path.ends_with("packed-refs"));
        for path in rest.into_iter().chain(last) {
            attempt(self, path, &|recorder, plan, method| recorder.put(path, plan, method, step));
            if let Some(step) = step {
                step.advance(BYTES_PER_FILE);
            }
        }
        // Only then may the blob store let go of its copies.
        for (_, root) in &self.folders.0 {
            sync_file_system(FileRef::of_open(root)?.reopen(OFlags::RDONLY)?).map_err(errno)?;
        }
        self.retire_steps(plans)
    }

    fn choose_methods(&self, plans: &Plans, changing: &[PathKey]) -> BTreeMap<PathKey, Method> {
        let mut methods = BTreeMap::new();
        let mut taken = HashSet::new();
        for path in changing {
            let plan = &plans[path];
            let in_share =
                plan.wanted.kept().and_then(|content| match self.blob(content.blob).map(|blob| &blob.place) {
                    Some(Place::Share(place, _)) => Some((content, place)),
                    _ => None,
                });
            let method = match in_share {
                _ if plan.now.body().is_some() && self.is_same_content(path, &plan.now, &plan.wanted) => {
                    Method::SetMode
                }
                Some((content, place)) if place == path && plan.now.body().is_some() => Method::Truncate(content.size),
                Some((content, place)) => {
                    let is_vacated = plans.get(place).is_some_and(|there| {
                        there.changes()
                            && there.wanted.kept().is_none_or(|kept| kept.blob != content.blob)
                            && !matches!(there.wanted.body(), Some(Body::Host(_)))
                    });
                    let root = self.folders.root_of(path).filter(|_| is_vacated && taken.insert(content.blob));
                    let aside = root.map(|(root, _)| root.join(format!("{TEMPORARY}moving-{}", content.blob.0)));
                    // With no hard links, or across file systems, it is copied.
                    let linked = aside.filter(|aside| self.link(place, aside, path).is_ok());
                    linked.map_or(Method::Write, |aside| Method::MoveBack(content.blob, aside))
                }
                None => Method::Write,
            };
            methods.insert(path.clone(), method);
        }
        methods
    }

    /// Gives `file` the further name `aside`, if it could go from there to `destination`.
    fn link(&self, file: &Path, aside: &Path, destination: &Path) -> Result<()> {
        let source = self.folders.open(file)?;
        let nearest = destination.ancestors().skip(1).find_map(|folder| self.folders.metadata(folder).ok()?);
        if nearest.map(|folder| folder.device) != Some(source.metadata()?.device) {
            return Err(Errno::XDEV);
        }
        let (folder, name) = self.folders.parent(aside)?;
        source.hard_link(folder, name)
    }

    /// Keeps what is at `path`, and notes the plan itself as a step where the old ones could not tell that it was done.
    fn prepare(
        &mut self,
        path: &Path,
        plan: &Plan,
        method: &Method,
        moving: &HashSet<BlobId>,
        progress: Option<&dyn progress::Step>,
    ) -> Result<()> {
        if *method == Method::SetMode {
            return Ok(());
        }
        let now = self.capture(path, &plan.now)?;
        let is_moving = now.body().is_some_and(|content| moving.contains(&content.blob));
        match method {
            Method::Truncate(length) => self.keep_end(path, path, *length, progress)?,
            _ if is_moving => {}
            _ => {
                self.store_blob_at(path, Account::Replaced, progress)?;
                self.keep_version(path, now.clone(), ReplacedBy::Command, None)?;
            }
        }
        let undone = plan.undone_segments();
        let is_plain = matches!(undone, [only] if only.before == plan.wanted);
        let is_by_meaning =
            classify(&self.rules, path).is_some_and(|(_, file)| !matches!(file, GitFile::Other | GitFile::Ref));
        if undone.is_empty() || is_plain || is_by_meaning {
            return Ok(());
        }
        let before = self.keep_copy(path, &plan.wanted)?;
        let mut steps = self.event_log.steps.get(path).cloned().unwrap_or_default();
        let range = plan.undone_steps();
        self.keep_befores(path, plan, &steps[range.clone()])?;
        // The steps keep their places, and all but the last become none.
        for step in &mut steps[range.clone()] {
            step.before = before.clone();
            step.after = before.clone();
        }
        steps[range.end - 1].after = now;
        self.record(&Event::Steps(path.into(), steps))
    }

    /// Keeps what `file` has after `length`, as the end of `path`.
    fn keep_end(&mut self, path: &Path, file: &Path, length: u64, progress: Option<&dyn progress::Step>) -> Result<()> {
        let opened = self.folders.open(file)?;
        let found = opened.metadata()?;
        if found.size <= length {
            return Ok(());
        }
        let source = Source::Part { file: &opened, range: length..found.size, progress };
        let place = self.copy_to_blob_store(source, Account::Replaced)?;
        let body = self.new_content(place, Author::Fixed, found.size - length)?;
        self.keep_version(path, State::File { mode: found.mode, body }, ReplacedBy::Command, Some(length))
    }

    /// The user's versions that these steps lead back to, unless that is what the path gets.
    fn keep_befores(&mut self, path: &Path, plan: &Plan, steps: &[Step]) -> Result<()> {
        let is_object = matches!(classify(&self.rules, path), Some((_, GitFile::Object | GitFile::Cache)));
        for step in steps.iter().filter(|_| !is_object) {
            let before = Entry::from(&step.before);
            let is_in_share = |content: super::state::Content| {
                matches!(self.blob(content.blob).map(|blob| &blob.place), Some(Place::Share(..)))
            };
            if !before.kept().is_some_and(is_in_share)
                && self.is_available(&before)
                && !self.is_same(path, &before, &plan.wanted)
            {
                self.keep_version(path, step.before.clone(), ReplacedBy::Agent, None)?;
            }
        }
        Ok(())
    }

    /// From now on the event log finds a file that is moving back under its further name.
    fn set_aside(&mut self, method: &Method) -> Result<()> {
        match method {
            Method::MoveBack(blob, aside) => self.relocate(*blob, aside),
            _ => Ok(()),
        }
    }

    fn relocate(&mut self, id: BlobId, path: &Path) -> Result<()> {
        let has_later_edits = self.has_later_edits(id);
        let author =
            self.blob(id).map_or(Author::Fixed, |blob| if has_later_edits { Author::UserSince } else { blob.author });
        let now = self.folders.metadata(path)?.ok_or(Errno::NOENT)?;
        self.set_blob(id, Place::Share(path.into(), Stamp::of(&now)), author)
    }

    /// Fails if the user has changed `path` since the plan was made. The result keeps git away from it.
    fn claim(&self, path: &Path, expected: &Entry) -> std::result::Result<Option<GitLock<'_>>, Conflict> {
        let needs_lock =
            matches!(classify(&self.rules, path), Some((_, GitFile::Ref | GitFile::PackedRefs | GitFile::Index)));
        let has_folder = || path.parent().is_some_and(|folder| matches!(self.folders.metadata(folder), Ok(Some(_))));
        let lock = if needs_lock && has_folder() { Some(GitLock::take(&self.folders, path)?) } else { None };
        match self.present(path)? {
            now if now == *expected || (now.is_folder() && expected.is_folder()) => Ok(lock),
            Entry::Absent => Ok(lock),
            _ => Err(Conflict::Failed("it changed while sbx was at work".into())),
        }
    }

    /// Removes what is there, unless a rename can replace it. A folder stays while anything is in it.
    fn clear(&self, path: &Path, plan: &Plan) -> std::result::Result<(), Conflict> {
        let is_replaced = !plan.wanted.is_absent() && plan.wanted.is_folder() == plan.now.is_folder();
        if plan.now.is_absent() || is_replaced {
            return Ok(());
        }
        let _lock = self.claim(path, &plan.now)?;
        match self.folders.unlink(path, if plan.now.is_folder() { AtFlags::REMOVEDIR } else { AtFlags::empty() }) {
            Ok(()) | Err(Errno::NOENT) => Ok(()),
            Err(Errno::NOTEMPTY) if plan.wanted.is_absent() => Ok(()),
            Err(Errno::NOTEMPTY) => Err(Conflict::Failed("it is now a folder with files of yours in it".into())),
            Err(error) => Err(error.into()),
        }
    }

    fn put(
        &mut self,
        path: &Path,
        plan: &Plan,
        method: &Method,
        progress: Option<&dyn progress::Step>,
    ) -> std::result::Result<(), Conflict> {
        let Some(mode) = plan.wanted.mode().filter(|_| !plan.comes_packed) else { return Ok(()) };
        if plan.wanted.is_folder() {
            // It gets its mode once nothing more has to be written in it.
            return Ok(make_folders(&self.folders, path)?);
        }
        make_folders(&self.folders, path.parent().unwrap_or(path))?;
        let mut length = None;
        if let Method::MoveBack(_, aside) = method {
            length =
                plan.wanted.kept().map(|content| self.open_content(&content)).transpose()?.map(|opened| opened.size);
            if let Some(length) = length {
                self.keep_end(path, aside, length, progress)?;
            }
        }
        let lock = self.claim(path, &plan.now)?;
        match (method, plan.wanted.body()) {
            (Method::SetMode, _) => set_mode(&self.folders, path, mode)?,
            (Method::Truncate(length), _) => self.cut(path, *length, mode)?,
            (Method::MoveBack(_, aside), _) => {
                self.cut(aside, length.unwrap_or(u64::MAX), mode)?;
                let (old_folder, old) = self.folders.parent(aside)?;
                let (folder, name) = self.folders.parent(path)?;
                fs::renameat(old_folder, old, folder, name)?;
            }
            (Method::Write, None | Some(Body::Bytes(_))) => land_from(
                &self.folders,
                path,
                &Source::Bytes(&self.read(path, &plan.wanted, u64::MAX)?),
                mode,
                Durability::Buffered,
            )?,
            (Method::Write, Some(body)) => land_from(
                &self.folders,
                path,
                &self.open_body(path, body)?.source(progress),
                mode,
                Durability::Buffered,
            )?,
        }
        drop(lock);
        match (method, plan.wanted.kept()) {
            (Method::Truncate(_) | Method::MoveBack(..), Some(content)) => Ok(self.relocate(content.blob, path)?),
            _ => Ok(()),
        }
    }

    /// Leaves a file with at most `length` bytes, and with `mode`.
    fn cut(&self, path: &Path, length: u64, mode: u16) -> Result<()> {
        let file = self.folders.open(path)?;
        let found = file.metadata()?;
        if found.kind().is_symlink() {
            return Ok(());
        }
        if found.size > length {
            set_mode(&self.folders, path, found.mode | 0o200)?;
            fs::ftruncate(file.reopen(OFlags::WRONLY)?, length)?;
        }
        set_mode(&self.folders, path, mode)
    }

    /// Forgets the steps that were taken back. That of a folder stays while one beneath it does.
    fn retire_steps(&mut self, plans: &Plans) -> Result<()> {
        for (path, plan) in plans.iter().rev().filter(|(_, plan)| plan.undone > 0) {
            let mut steps = self.event_log.steps.get(path).cloned().unwrap_or_default();
            let undone = Vec::from_iter(steps.drain(plan.undone_steps()));
            let has_stayed = plan.now.is_folder() && plan.wanted.is_absent() && !self.folders.is_absent(path);
            let is_unfinished = |(inside, plan): (&PathKey, &Plan)| inside != path && plan.undone < plan.segments.len();
            if has_stayed && beneath(plans, path).any(is_unfinished) {
                continue;
            }
            self.keep_befores(path, plan, &undone)?;
            self.record(&Event::Steps(path.clone(), steps))?;
        }
        Ok(())
    }
}
