//! Records the guest's changes as steps, and keeps whatever one would destroy.
//!
//! Every change to a share goes between [`Recorder::before`] and [`Recorder::after`].

use super::entry::{Body, Entry};
use super::event_log::{MAX_EVENT_LOG, MAX_PATHS, Rename, Shortage, beneath};
use super::opened::{MAX_SMALL, Opened};
use super::state::{Account, Author, Content, Place, State, Step};
use super::{Event, Recorder, Stamp};
use crate::copy::Source;
use crate::git::MAX_FILE;
use crate::git::refs::Packed;
use crate::guard::git_file::{GitFile, classify};
use crate::path_key::PathKey;
use crate::rooted_dirs::RootedDirs;
use rustix::io::{Errno, Result};
use sbx_base::time::Timestamp;
use sbx_host::fs::{Metadata, RenameMode, file_type};
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// A file that the guest has just written whole is hashed up to this size. A larger one is known by its stamp.
const MAX_HASHED: u64 = 64 << 20;

/// What a change does to the bytes that are there.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Intent {
    /// It changes their mode, or finds none.
    Keep,
    MoveAway,
    Append,
    Destroy,
    Delete,
}

/// What this process knows of a step that is open.
pub struct Writing {
    /// After the guest's latest write. If the path has another, someone else has been there.
    stamp: Option<Stamp>,
    /// The file's content, as long as the guest has not written to it.
    unchanged: Option<Content>,
    bytes_written: u64,
    is_idle: bool,
    /// If the path is a `packed-refs`, what it had.
    packed: Option<Arc<Packed>>,
    moved_from: Option<PathKey>,
}

/// For a copy that undo can do without.
fn log_missing_copy(path: &Path, outcome: Result<()>) {
    match outcome {
        Ok(()) => {}
        // Past the undo limit, or at the disk's reserve, that is so for every file.
        Err(error @ (Errno::DQUOT | Errno::NOSPC)) => tracing::debug!(%error, ?path, "no room for a spare copy"),
        Err(error) => tracing::warn!(%error, ?path, "cannot keep a spare copy, so undo may meet a conflict"),
    }
}

impl Recorder {
    /// To be called before any change to `path`, which must not be made if this fails.
    pub fn before(&mut self, path: &Path, intent: Intent) -> Result<()> {
        let now = self.folders.metadata(path)?;
        self.before_given(path, now.as_ref(), intent)
    }

    /// The same, for a caller who has the host's metadata already.
    pub fn before_given(&mut self, path: &Path, now: Option<&Metadata>, intent: Intent) -> Result<()> {
        let stamp = now.map(Stamp::of);
        let is_undisturbed = self.writing.get(path).is_some_and(|writing| writing.stamp == stamp);
        let continues =
            self.event_log.last_step(path).is_some_and(|step| step.is_open && step.run == self.event_log.run);
        let mut outcome = Ok(());
        if !(continues && is_undisturbed) {
            self.close(path);
            outcome = self.open_step(path, now, intent);
        }
        if let Err(error) = outcome.and_then(|()| self.protect(path, intent)) {
            self.close(path);
            let shortage = match error {
                Errno::DQUOT => Some(Shortage::UndoLimit),
                Errno::NOSPC => Some(Shortage::DiskSpace),
                _ => None,
            };
            if let Some(shortage) = shortage.filter(|_| shortage != self.event_log.shortage) {
                self.record(&Event::Full(shortage))?;
            }
            return Err(error);
        }
        Ok(())
    }

    /// Whether a further change is undone together with `step`.
    fn can_continue(&self, step: &Step) -> bool {
        step.run == self.event_log.run && !step.is_accepted
    }

    fn check_limits(&self) -> Result<()> {
        if self.event_log.steps.len() > MAX_PATHS || self.event_log.length > MAX_EVENT_LOG {
            Err(Errno::DQUOT)
        } else {
            Ok(())
        }
    }

    fn open_step(&mut self, path: &Path, now: Option<&Metadata>, intent: Intent) -> Result<()> {
        self.check_limits()?;
        let present = self.present_given(path, now);
        let stamp = now.map(Stamp::of);
        let has_later_edits = self.blob_at(path).is_some_and(|(id, last_seen, author)| {
            author != Author::Fixed
                && self.has_later_edits(id)
                && !stamp.is_some_and(|now| now.has_same_content(last_seen))
        });
        let before = self.capture(path, &present)?;
        let needs_own_step = !before.is_absent() && self.needs_own_step(path, intent);
        let is_as_left = |last: &&Step| {
            self.can_continue(last)
                && !needs_own_step
                && !has_later_edits
                && self.is_same(path, &(&last.after).into(), &(&before).into())
        };
        let event = match self.event_log.last_step(path).filter(is_as_left) {
            Some(_) => Event::Reopen(path.into()),
            None => Event::Begin(path.into(), Step { stamp, ..self.new_step(path, before.clone()) }),
        };
        self.record(&event)?;
        let packed = self.packed_refs_at(path);
        let unchanged = before.body().copied();
        self.writing.insert(
            path.into(),
            Writing { stamp, unchanged, bytes_written: 0, is_idle: false, packed, moved_from: None },
        );
        Ok(())
    }

    /// Whether what the guest itself has left at `path` is worth keeping from this change.
    fn needs_own_step(&self, path: &Path, intent: Intent) -> bool {
        match classify(&self.rules, path) {
            // A commit of the user's may be built on it.
            Some((_, GitFile::Object)) => true,
            // A repository that is deleted first comes back as it was at that moment.
            Some((git, GitFile::Ref | GitFile::Index | GitFile::Reflog)) => {
                let is_new = self
                    .event_log
                    .last_step(git)
                    .is_some_and(|step| self.can_continue(step) && step.before.is_absent());
                matches!(intent, Intent::Delete | Intent::MoveAway) && !is_new
            }
            _ => false,
        }
    }

    pub(super) fn new_step(&self, path: &Path, before: State) -> Step {
        Step {
            run: self.event_log.run,
            time: Timestamp::now(),
            after: before.clone(),
            before,
            stamp: None,
            is_open: true,
            checkout: self.checkout(path).map(Box::new),
            moved_from: None,
            is_unseen: self.event_log.is_users,
            is_accepted: false,
        }
    }

    /// Names what is at `path`, with no copy. Afterwards the blob at `path`, if there is one, is that very file.
    pub(super) fn capture(&mut self, path: &Path, present: &Entry) -> Result<State> {
        let left = self.event_log.last_step(path).map(|last| Entry::from(&last.after));
        let left = left.filter(|left| self.is_same_content(path, left, present)).and_then(|left| left.kept());
        let stamp = if let Some(Body::Host(stamp)) = present.body() { Some(*stamp) } else { None };
        let mut in_place = None;
        if let Some((id, last_seen, author)) = self.blob_at(path) {
            let now = stamp.filter(|now| file_type(now.mode()) == file_type(last_seen.mode()));
            let is_untouched = now.is_some_and(|now| now.has_same_content(last_seen));
            let left = left.filter(|left| left.blob == id);
            match (now, author) {
                (Some(now), Author::Fixed) if left.is_some() => {
                    self.set_blob(id, Place::Share(path.into(), now), author)?
                }
                (Some(now), Author::User | Author::UserSince) => {
                    let author = if is_untouched { author } else { Author::UserSince };
                    self.set_blob(id, Place::Share(path.into(), now), author)?;
                }
                _ => self.set_blob(id, Place::Lost, author)?,
            }
            in_place =
                self.blob_at(path).map(|_| left.unwrap_or(Content { blob: id, size: last_seen.size(), digest: None }));
        }
        Ok(match (present, stamp) {
            (Entry::Folder { mode }, _) => State::Folder { mode: *mode },
            (Entry::Ref(value), _) => State::Ref(value.clone()),
            (_, None) => State::Absent,
            (_, Some(stamp)) => {
                let body = match in_place.or(left.filter(|left| self.open_content(left).is_ok())) {
                    Some(known) => known,
                    None => self.new_content(Place::Share(path.into(), stamp), Author::User, stamp.size())?,
                };
                State::File { mode: stamp.mode(), body }
            }
        })
    }

    /// Makes sure that no state loses its bytes to this change.
    fn protect(&mut self, path: &Path, intent: Intent) -> Result<()> {
        if matches!(intent, Intent::Keep | Intent::MoveAway) {
            return Ok(());
        }
        if let Some(writing) = self.writing.get_mut(path) {
            writing.unchanged = None;
        }
        let Some((id, stamp, author)) = self.blob_at(path) else { return Ok(()) };
        match (intent, author) {
            (Intent::Append, Author::Fixed) => return Ok(()),
            (Intent::Append, Author::User) => {
                return self.set_blob(id, Place::Share(path.into(), stamp), Author::Fixed);
            }
            _ => {}
        }
        let is_own_result =
            self.event_log.last_step(path).and_then(|step| step.after.body()).is_some_and(|after| after.blob == id);
        if self.event_log.blobs.users.get(&id).copied().unwrap_or(0) <= u32::from(is_own_result) {
            return self.set_blob(id, Place::Lost, author);
        }
        // The guest must be able to delete a clone of its own, whatever the size.
        if author == Author::Fixed
            && self.is_guests_own(path)
            && self.store_of(path).is_some_and(|git| self.is_guests_own(git))
        {
            return self
                .store_blob_at(path, Account::MergeBase, None)
                .or_else(|_| self.set_blob(id, Place::Lost, author));
        }
        self.store_blob_at(path, Account::Destroyed, None)
    }

    /// The git folder, if `path` is one of its objects.
    pub fn store_of<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        classify(&self.rules, path).filter(|(_, file)| *file == GitFile::Object).map(|(git, _)| git)
    }

    /// To be called after each write to a file that stays open, with its new metadata.
    pub fn wrote(&mut self, path: &Path, now: &Metadata, bytes: u64) {
        if let Some(writing) = self.writing.get_mut(path) {
            writing.stamp = Some(Stamp::of(now));
            writing.bytes_written = writing.bytes_written.saturating_add(bytes);
            writing.is_idle = false;
        }
    }

    /// To be called as soon as a change is over, whether or not it was made.
    pub fn after(&mut self, path: &Path) {
        match self.folders.metadata(path) {
            Ok(now) => self.close_as(path, now.as_ref().map(Stamp::of), Some(self.present_given(path, now.as_ref()))),
            Err(error) => tracing::warn!(%error, ?path, "cannot record the end of a change"),
        }
    }

    /// Closes the step of a file that was open for a while, and that someone else may have changed since its last
    /// write.
    pub fn close(&mut self, path: &Path) {
        match self.last_written(path) {
            Some(stamp) if self.folders.metadata(path).map(|now| now.as_ref().map(Stamp::of)) != Ok(stamp) => {
                self.close_as(path, stamp, None)
            }
            _ => self.after(path),
        }
    }

    /// `present` is absent if the guest's result is no longer there to be seen.
    fn close_as(&mut self, path: &Path, stamp: Option<Stamp>, present: Option<Entry>) {
        let mut writing = self.writing.remove(path);
        let Some(step) = self.event_log.last_step(path).filter(|step| step.is_open).cloned() else { return };
        let moved_from = writing.as_mut().and_then(|writing| writing.moved_from.take()).or(step.moved_from);
        let moved_from = moved_from.filter(|source| **source != *path);
        // If this fails the step stays open, and whoever closes it takes what is there for the guest's.
        let step = Step { stamp, is_open: false, moved_from, ..step };
        if let Err(error) = self.try_close(path, step, present, writing) {
            tracing::warn!(%error, ?path, "cannot record the end of a change");
        }
    }

    fn try_close(
        &mut self,
        path: &Path,
        mut step: Step,
        present: Option<Entry>,
        writing: Option<Writing>,
    ) -> Result<()> {
        let (unchanged, bytes_written, packed) =
            writing.map_or((None, 0, None), |writing| (writing.unchanged, writing.bytes_written, writing.packed));
        step.after = match (present, step.stamp) {
            (Some(Entry::Ref(value)), _) => State::Ref(value),
            (_, None) => State::Absent,
            (_, Some(stamp)) if file_type(stamp.mode()).is_dir() => State::Folder { mode: stamp.mode() },
            (Some(_), Some(stamp)) => {
                State::File { mode: stamp.mode(), body: self.result(path, stamp, unchanged, bytes_written)? }
            }
            (None, Some(stamp)) => {
                let body = unchanged.map_or_else(|| self.new_content(Place::Lost, Author::Fixed, stamp.size()), Ok)?;
                State::File { mode: stamp.mode(), body }
            }
        };
        if let Some(checkout) = &mut step.checkout {
            checkout.commit_after = self.checkout(path).and_then(|now| now.commit_before);
        }
        let closed = Some(step).filter(|step| !self.came_to_nothing(path, step));
        self.record(&Event::Close(path.into(), closed))?;
        packed.map_or(Ok(()), |old| self.record_packed_refs(path, &old))
    }

    /// A `HEAD` that came back keeps its step, which tells that a later switch was the user's.
    fn came_to_nothing(&self, path: &Path, step: &Step) -> bool {
        match (&step.before, &step.after) {
            (State::Absent, State::Absent) => true,
            (State::Ref(before), State::Ref(after)) => before == after && !path.ends_with("HEAD"),
            (before, after) => self.is_index(path) && self.is_same(path, &before.into(), &after.into()),
        }
    }

    /// Names the file that the guest has left at `path`. Small text gets a copy, as the base of a later merge.
    fn result(&mut self, path: &Path, stamp: Stamp, unchanged: Option<Content>, bytes_written: u64) -> Result<Content> {
        let mut content = match (self.blob_at(path), unchanged) {
            (Some((id, _, author)), _) => {
                self.set_blob(id, Place::Share(path.into(), stamp), author)?;
                let content = Content { blob: id, size: stamp.size(), digest: None };
                let content = unchanged.filter(|unchanged| unchanged.blob == id).unwrap_or(content);
                if author != Author::Fixed {
                    return Ok(content);
                }
                content
            }
            (None, Some(stored)) => return Ok(stored),
            (None, None) => self.new_content(Place::Share(path.into(), stamp), Author::Fixed, stamp.size())?,
        };
        let limit = match classify(&self.rules, path) {
            Some((_, GitFile::Object | GitFile::Cache)) => return Ok(content),
            Some((_, GitFile::Index)) => MAX_FILE,
            _ if content.digest.is_some() => return Ok(content),
            _ => MAX_SMALL,
        };
        // Without its digest or its copy, a later edit of the user's is a conflict, and nothing is lost.
        let Ok(opened) = self.folders.open(path).and_then(Opened::whole) else { return Ok(content) };
        if let Ok(bytes) = opened.read(limit) {
            content.digest = Some(self.digest_of_bytes(path, &bytes));
            if limit > MAX_SMALL || !bytes.contains(&0) {
                let copy = Source::like(&opened.file, Some(&bytes))
                    .and_then(|source| self.copy_to_blob_store(source, Account::MergeBase));
                log_missing_copy(path, copy.and_then(|place| self.set_blob(content.blob, place, Author::Fixed)));
            }
        } else if stamp.size() <= MAX_HASHED.min(bytes_written.saturating_mul(2)) {
            content.digest = opened.digest().ok();
        }
        Ok(content)
    }

    /// Records each ref whose value a new `packed-refs` has changed.
    fn record_packed_refs(&mut self, path: &Path, old: &Packed) -> Result<()> {
        let new = self.packed_refs_at(path).unwrap_or_default();
        let added = new.keys().filter(|name| !old.contains_key(*name));
        for name in old.keys().filter(|name| old.get(*name) != new.get(*name)).chain(added) {
            self.check_limits()?;
            let path = path.with_file_name(name);
            let [before, after] = [old, &new].map(|refs| refs.get(name).cloned().map_or(State::Absent, State::Ref));
            let last = self.event_log.last_step(&path).filter(|last| self.can_continue(last)).cloned();
            if !self.folders.is_absent(&path) || last.as_ref().is_some_and(|last| last.is_open || last.after == after) {
                continue;
            }
            let event = match last.filter(|last| last.after == before && last.stamp.is_none()) {
                Some(last) => {
                    Event::Close(PathKey(path), Some(Step { after, ..last }).filter(|step| step.before != step.after))
                }
                None => {
                    Event::Begin(PathKey::from(&path), Step { after, is_open: false, ..self.new_step(&path, before) })
                }
            };
            self.record(&event)?;
        }
        Ok(())
    }

    /// Makes one change, of which each of `paths` is part.
    pub fn around<T>(&mut self, paths: &[(&Path, Intent)], change: impl FnOnce(&RootedDirs) -> Result<T>) -> Result<T> {
        self.around_unseen(paths, false, change)
    }

    /// The same, for a change that may leave bytes which the guest has not seen.
    pub fn around_unseen<T>(
        &mut self,
        paths: &[(&Path, Intent)],
        is_unseen: bool,
        change: impl FnOnce(&RootedDirs) -> Result<T>,
    ) -> Result<T> {
        self.around_with(paths, |recorder| {
            // What is deleted, or only gets a second name, is as seen as it was.
            let replaced = paths.iter().filter(|(_, intent)| *intent == Intent::Destroy && paths.len() == 1);
            replaced.into_iter().try_for_each(|(path, _)| recorder.mark_unseen(path, is_unseen))?;
            change(&recorder.folders)
        })
    }

    /// To be called once the step is open, and before the change.
    pub fn mark_unseen(&mut self, path: &Path, is_unseen: bool) -> Result<()> {
        if self.event_log.last_step(path).is_none_or(|step| step.is_unseen == is_unseen) {
            return Ok(());
        }
        self.record(&Event::Unseen(path.into(), is_unseen))
    }

    /// The stamp after the guest's latest write, if this process has the path's step open.
    pub(super) fn last_written(&self, path: &Path) -> Option<Option<Stamp>> {
        self.writing.get(path).map(|writing| writing.stamp)
    }

    fn around_with<T>(&mut self, paths: &[(&Path, Intent)], change: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let mut begun = 0;
        let outcome = paths
            .iter()
            .try_for_each(|(path, intent)| self.before(path, *intent).map(|()| begun += 1))
            .and_then(|()| change(self));
        for (path, _) in &paths[..begun] {
            self.after(path);
        }
        outcome
    }

    /// Renames on the host. `moves` has every path that this moves, with its new one, and `from` itself is the first.
    /// `is_unseen` is for what is hidden from the guest.
    pub fn rename(&mut self, moves: &[(PathBuf, PathBuf)], mode: RenameMode, is_unseen: bool) -> Result<()> {
        let (from, to) = moves.first().ok_or(Errno::INVAL)?;
        let is_exchange = mode == RenameMode::Exchange;
        let at_target = if is_exchange { Intent::Keep } else { Intent::Destroy };
        // What is open for writing gets its content named, so that the name can go with it.
        for (old, _) in moves {
            self.close(old);
        }
        let paths =
            Vec::from_iter(moves.iter().flat_map(|(old, new)| [(&**old, Intent::MoveAway), (&**new, at_target)]));
        self.around_with(&paths, |recorder| {
            let (old_folder, old) = recorder.folders.parent(from)?;
            let (new_folder, new) = recorder.folders.parent(to)?;
            moves.iter().try_for_each(|(_, new)| recorder.mark_unseen(new, is_unseen))?;
            // The move destroys nothing, so it goes ahead even without a backup.
            log_missing_copy(from, recorder.back_up(moves.iter().map(|(old, _)| &**old)));
            let moves_blobs =
                [from, to].iter().any(|top| beneath(&recorder.event_log.blobs.in_share, top).next().is_some());
            if moves_blobs {
                let inode = Metadata::at(&old_folder, old)?.inode;
                recorder.record(&Event::Renaming(Rename { from: from.into(), to: to.into(), inode, is_exchange }))?;
            }
            let renamed = sbx_host::fs::rename((old_folder, old), (new_folder, new), mode);
            if moves_blobs {
                recorder.record(&Event::Renamed(renamed.is_ok()))?;
            }
            renamed.map(|()| recorder.carry_contents(moves))
        })
    }

    fn carry_contents(&mut self, moves: &[(PathBuf, PathBuf)]) {
        let mut carried = Vec::new();
        for (old, new) in moves {
            let content = self.writing.get_mut(&**old).and_then(|writing| writing.unchanged.take());
            // The digest of an index is of another kind.
            let content = content.filter(|_| !self.is_index(old) && !self.is_index(new));
            let found_at =
                |step: &Step| step.moved_from.clone().or((!step.before.is_absent()).then(|| PathKey::from(old)));
            carried.push((new, content, self.event_log.last_step(old).and_then(found_at)));
        }
        for (path, content, moved_from) in carried {
            if let Some(writing) = self.writing.get_mut(&**path) {
                writing.unchanged = content;
                writing.moved_from = moved_from;
            }
        }
    }

    /// Sets a path's times. That is no change to keep, but must not look like the user's edit.
    pub fn retime(&mut self, path: &Path, set_times: impl FnOnce() -> Result<()>) -> Result<()> {
        if !self.is_as_left(path) {
            return set_times();
        }
        let old = self.folders.metadata(path)?.as_ref().map(Stamp::of);
        set_times()?;
        let Some(now) = self.folders.metadata(path)? else { return Ok(()) };
        let stamp = Stamp::of(&now);
        if let Some((id, _, author)) = self.blob_at(path).filter(|(_, last_seen, _)| Some(*last_seen) == old) {
            self.set_blob(id, Place::Share(path.into(), stamp), author)?;
        }
        if self.writing.get(path).is_some_and(|writing| writing.stamp == old) {
            self.wrote(path, &now, 0);
        }
        match self.event_log.last_step(path).filter(|step| !step.is_open && step.stamp != Some(stamp)).cloned() {
            Some(step) => self.record(&Event::Close(path.into(), Some(Step { stamp: Some(stamp), ..step }))),
            None => Ok(()),
        }
    }

    pub fn has_open_steps(&self) -> bool {
        !self.writing.is_empty()
    }

    /// Closes the steps of open files that have had no write since the last call. Then the event log has the guest's
    /// result, before a user who edits such a file can be taken for the guest.
    pub fn close_idle_steps(&mut self) {
        let mut idle = Vec::new();
        for (path, writing) in &mut self.writing {
            if std::mem::replace(&mut writing.is_idle, true) {
                idle.push(path.clone());
            }
        }
        for path in &idle {
            self.close(path);
        }
    }

    /// Finishes what is under way, or was when a file server was killed. Only with the event log locked.
    pub fn close_all_steps(&mut self) -> Result<()> {
        if let Some(Rename { to, inode, .. }) = &self.event_log.renaming {
            let has_happened = matches!(self.folders.metadata(to), Ok(Some(found)) if found.inode == *inode);
            self.record(&Event::Renamed(has_happened))?;
        }
        let open =
            self.event_log.steps.keys().filter(|path| self.is_busy(path) && self.folders.root_of(path).is_some());
        for path in Vec::from_iter(open.cloned()) {
            self.close(&path);
        }
        Ok(())
    }
}
