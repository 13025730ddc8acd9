//! `apply`: merges a held change forwards into what the host has now.

use super::entry::{Body, Entry};
use super::event_log::Origin;
use super::outcome::Applied;
use super::plan::merge_mode;
use super::state::ReplacedBy;
use super::{Change, Changes, Intent, OverlayEntry, Recorder, Shown};
use crate::changes::outcome::Conflict;
use crate::copy::{Durability, Source, land_from, make_folders};
use crate::git::text_merge;
use crate::guard::git_hazards::MAX_CHECKED;
use crate::mask::{Replacement, Visibility};
use anyhow::Result;
use gix::bstr::ByteSlice;
use rustix::fs::{AtFlags, FileType};
use sbx_host::fs::{errno, sync_file_system};
use sbx_secret_scan::FileKind;
use std::path::Path;

const MOVED_SECRET: &str = "it would put a secret of yours where the agent could read it";

impl Changes {
    /// Commits come last, since they mostly land with the files that they were held for.
    pub fn held_in_order(&self) -> Vec<Change> {
        let mut held = Vec::from_iter(self.list(super::Runs::Current).into_iter().filter(|change| change.held));
        held.sort_by_key(|change| (self.is_of_commits(change), self.recorder.pointer(&change.path).is_some()));
        held
    }

    /// `listed` as it is now. Applying an earlier file may have landed a commit, or merged it with the user's.
    pub fn as_held_now(&self, listed: Change) -> Option<Change> {
        if self.recorder.pointer(&listed.path).is_some() { self.held_at(&listed.path) } else { Some(listed) }
    }

    /// What lands is what was `shown`, even if the guest has written more since. With `overwrite`, it replaces
    /// what the user has changed meanwhile and does not merge with it.
    pub fn apply(&mut self, change: &Change, shown: Option<&Shown>, overwrite: bool) -> Result<Applied> {
        self.edit(|recorder| {
            let path = &*change.path;
            let Some((overlaid, ours)) = change.overlaid.zip(change.edits.last().map(|[_, ours]| ours)) else {
                return Ok(Applied::Refused(Conflict::Failed("it is not held".into())));
            };
            let shown = shown.and_then(|shown| shown.bytes.as_deref());
            recorder.sweep([path]);
            let applied = recorder.apply(change, overlaid, ours, shown, overwrite).unwrap_or_else(Applied::Refused);
            // A commit may have waited only for this file.
            if let Err(error) = recorder.release_all() {
                tracing::warn!(%error, "cannot check the held commits again, so they stay held");
            }
            Ok(applied)
        })
    }
}

impl Recorder {
    fn apply(
        &mut self,
        change: &Change,
        overlaid: OverlayEntry,
        ours: &Entry,
        shown: Option<&[u8]>,
        overwrite: bool,
    ) -> Result<Applied, Conflict> {
        let path = &*change.path;
        // The guest may have replaced or freed either copy since it was listed.
        let is_as_listed =
            self.hold_at(path).is_some_and(|now| (now.object, now.origin) == (overlaid.object, overlaid.origin));
        let is_as_shown =
            || shown.is_none_or(|shown| self.read(path, ours, MAX_CHECKED).ok().as_deref() == Some(shown));
        let is_of_commits = self.is_of_commits(path, &overlaid);
        if !is_as_listed || (is_of_commits && !is_as_shown()) {
            return Err(Conflict::Failed("the agent has changed it again; look at it once more".into()));
        }
        if is_of_commits {
            return self.apply_commits(path);
        }
        let now = self.present(path)?;
        let (wanted, applied) = self.merge_held(path, overlaid.origin, &now, ours, shown, overwrite)?;
        if matches!(&applied, Applied::ByKey(kept) if !kept.is_empty()) {
            let version = self.keep_copy(path, ours)?;
            self.keep_version(path, version, ReplacedBy::Dropped, None)?;
        }
        if !self.is_same(path, &wanted, &now) {
            let is_guests = self.is_same_content(path, &wanted, ours);
            self.land_held(path, &now, &wanted, !is_guests)?;
            self.guard_what_it_runs(path)?;
        }
        if shown.is_some_and(|shown| self.read(path, ours, MAX_CHECKED).ok().as_deref() != Some(shown)) {
            return Ok(applied);
        }
        self.stop_keeping(path, self.held_commit(path, &overlaid));
        self.end_hold(path)?;
        self.remove_emptied_folders(path)?;
        Ok(applied)
    }

    fn merge_held(
        &self,
        path: &Path,
        origin: Origin,
        now: &Entry,
        ours: &Entry,
        shown: Option<&[u8]>,
        overwrite: bool,
    ) -> Result<(Entry, Applied), Conflict> {
        let read = |entry: &Entry| self.read(path, entry, MAX_CHECKED).ok();
        let seen = origin.copy.and_then(|copy| read(&Entry::File { mode: 0, body: Body::Stored(copy) }));
        let is_text = |entry: &Entry| entry.kind() == Some(FileType::RegularFile);
        let visibility = self.visibility(path);
        let how = match (origin.replacement, &visibility) {
            (Some(how), _) | (None, &Visibility::Replaced(how, _)) => Some(how),
            _ => None,
        };
        let restorable = how.filter(|how| is_text(ours) && *how != Replacement::Staged);
        let with_secrets_of = |source: Option<&[u8]>| match (ours, shown) {
            (Entry::File { mode, .. }, Some(shown)) => {
                let restore = |how| self.masks().restore(how, path, source.unwrap_or_default(), shown);
                let bytes = restorable.map_or(Some(shown.into()), restore)?;
                Some(Entry::File { mode: mode & 0o170777, body: Body::Bytes(bytes) })
            }
            (Entry::File { .. }, None) if restorable.is_some() => None,
            (Entry::File { mode, body }, None) => Some(Entry::File { mode: mode & 0o170777, body: body.clone() }),
            _ => Some(ours.clone()),
        };
        // Placeholders are numbered as the file was when the guest saw it.
        let source = if how == Some(Replacement::Settings) { seen.clone() } else { read(now) };
        let whole = with_secrets_of(source.as_deref()).ok_or(Conflict::Failed(MOVED_SECRET.into()))?;
        let was_of_placeholder = origin.stamp.is_none() && seen.is_some() && origin.replacement.is_none();
        let is_staged = matches!(visibility, Visibility::Replaced(Replacement::Staged, _));
        let is_hidden = visibility == Visibility::Hidden || was_of_placeholder || is_staged;
        if now.is_folder() {
            return Err(Conflict::Failed("you have a folder there".into()));
        }
        if self.is_same_content(path, now, &whole) && (is_hidden || now.mode() == whole.mode()) {
            return Ok((now.clone(), Applied::Whole));
        }
        if is_hidden && !now.is_absent() {
            let is_dotenv = FileKind::of(path) == FileKind::Dotenv && is_text(now) && is_text(ours);
            let (users, guests) = read(now).zip(shown).ok_or(Conflict::Hidden)?;
            if !is_dotenv {
                let base = seen.filter(|_| is_staged && is_text(ours));
                let merged = base.and_then(|base| text_merge::text(&base, &users, guests)).filter(|merged| {
                    // Each secret must still be taken for one.
                    let [before, after] = [&users, merged].map(|text| FileKind::of(path).secrets(text));
                    before.iter().all(|secret| after.contains(secret) || !merged.contains_str(secret))
                });
                return Ok((now.with_bytes(merged.ok_or(Conflict::Hidden)?), Applied::Merged));
            }
            let merged = super::dotenv_merge::keys(&seen.unwrap_or_default(), &users, guests).map_err(|error| {
                Conflict::Failed(format!("it cannot be merged by key: {}", sbx_base::error::causes(&error)))
            })?;
            return Ok((now.with_bytes(merged.text), Applied::ByKey(merged.kept)));
        }
        if self.is_as_seen(path, origin)? {
            return Ok((whole, Applied::Whole));
        }
        let merged = || {
            let (base, mode) = seen
                .as_ref()
                .zip(origin.stamp.map(|stamp| stamp.mode()).or(now.mode()))
                .filter(|_| is_text(now) && is_text(ours))?;
            let theirs = read(&with_secrets_of(Some(base))?).filter(|_| shown.is_some())?;
            let bytes = text_merge::lines(base, &read(now)?, &theirs, self.syntax(path)?)?;
            Some(Entry::File { mode: merge_mode(mode, now.mode()?, whole.mode()?), body: Body::Bytes(bytes) })
        };
        match merged() {
            Some(merged) => Ok((merged, Applied::Merged)),
            None if overwrite => Ok((whole, Applied::Whole)),
            None if now.is_absent() => Err(Conflict::Deleted),
            None => Err(Conflict::Edited),
        }
    }

    /// Writes an approved change to the host. It is recorded as the agent's change, so `undo` takes it back.
    fn land_held(&mut self, path: &Path, now: &Entry, wanted: &Entry, is_unseen: bool) -> Result<(), Conflict> {
        make_folders(&self.folders, path.parent().unwrap_or(path))?;
        self.before(path, Intent::Destroy)?;
        self.mark_unseen(path, is_unseen)?;
        let land = || {
            sync_file_system(&self.blob_store.0).map_err(errno)?;
            if self.present(path)? != *now {
                return Err(Conflict::Failed("it changed while sbx was at work".into()));
            }
            let Entry::File { mode, body } = wanted else { return Ok(self.folders.unlink(path, AtFlags::empty())?) };
            Ok(match body {
                Body::Bytes(bytes) => {
                    land_from(&self.folders, path, &Source::of(bytes, *mode), *mode, Durability::Synced)
                }
                _ => {
                    land_from(&self.folders, path, &self.open_body(path, body)?.source(None), *mode, Durability::Synced)
                }
            }?)
        };
        let landed = land();
        if landed.is_ok() {
            self.after(path)
        } else {
            self.close(path)
        }
        landed
    }
}
