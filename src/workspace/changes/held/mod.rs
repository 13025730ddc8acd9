//! What becomes of a held change: when it may land by itself, and how it keeps up with the host.
//!
//! A write is first held in `overlay::hold_write`. To land is to be written to the host.
//!
//! A work file is held by itself. A commit or an index is held if the host's git could put an unapproved file in place
//! from it. A worktree's `HEAD`, index and branch are then held together, and land together.

mod approval;
mod auto_apply;
mod aux_refs;
mod commits;
mod discarded_work;
mod follow_host;
mod object_names;
mod objects;
mod pointers;
mod pruned;
mod reflogs;
mod reftables;
mod release;

use crate::copy::Source;
use crate::git::MAX_FILE;
pub use approval::Candidate;
use aux_refs::AuxRef;
pub use commits::HeldCommits;
pub use pointers::Pointer;
use sbx_host::fs::Metadata;

use super::event_log::Origin;
use super::state::ReplacedBy;
use super::{Event, Object, OverlayEntry, OverlayKind, Recorder, Stamp};
use crate::guard::git_hazards::MAX_CHECKED;
use crate::identity::Identity;
use crate::mask::{GuestWork, Masks, Replacement, Visibility};
use rustix::io::Result;
use std::path::{Path, PathBuf};

/// What the file server must do to its nodes, because of the last change.
pub enum Effect {
    /// To the guest it is the same file, but it is now this one.
    Became(Identity, Identity),
    /// It has no name left.
    Deleted(Identity),
}

impl GuestWork for Recorder {
    fn has_written(&self, path: &Path, metadata: &Metadata) -> bool {
        let stamp = Some(Stamp::of(metadata));
        self.event_log.last_step(path).is_some_and(|step| {
            let left = if step.is_open { self.last_written(path).unwrap_or(stamp) } else { step.stamp };
            !step.is_unseen && left == stamp
        })
    }

    fn held_content(&self, path: &Path) -> Option<Vec<u8>> {
        self.object_content(self.held_at(path)?.object?)
    }

    fn placeholder_files(&self) -> Vec<PathBuf> {
        let private =
            self.event_log.overlay_entries.iter().filter(|(_, overlaid)| overlaid.kind == OverlayKind::Private);
        private.filter(|(path, _)| self.rules.git_folder_of(path).is_none()).map(|(path, _)| path.0.clone()).collect()
    }
}

impl Recorder {
    pub fn masks(&self) -> Masks<'_> {
        let Self { folders, rules, repositories, mask_cache, .. } = self;
        Masks { folders, rules, repositories, cache: mask_cache, guest: self }
    }

    /// The visibility of what the host has at `path`. Where it has nothing, only the user's own masks count.
    pub fn visibility(&self, path: &Path) -> Visibility {
        match self.folders.metadata(path) {
            Ok(Some(host)) => self.masks().visibility(path, &host),
            _ if self.rules.masks(&self.folders, path) => Visibility::Hidden,
            _ => Visibility::Shown,
        }
    }

    /// The held change that the guest sees at `path`.
    pub fn held_at(&self, path: &Path) -> Option<OverlayEntry> {
        self.event_log.overlay_entries.get(path).filter(|overlaid| overlaid.kind == OverlayKind::Held).copied()
    }

    /// The held change at `path`, even a superseded one that the guest no longer sees.
    pub(super) fn hold_at(&self, path: &Path) -> Option<OverlayEntry> {
        self.held_at(path).or(self.event_log.superseded.get(path).copied())
    }

    pub(super) fn held(&self) -> impl Iterator<Item = (&Path, &OverlayEntry)> {
        let held = self.event_log.overlay_entries.iter().filter(|(_, overlaid)| overlaid.kind == OverlayKind::Held);
        held.chain(&self.event_log.superseded).map(|(path, overlaid)| (&**path, overlaid))
    }

    pub(super) fn object_content(&self, object: Object) -> Option<Vec<u8>> {
        self.blob_store.is_regular(object).then(|| self.blob_store.open(object).ok()?.read(MAX_FILE).ok())?
    }

    /// Notes that the change held at `path` is up to date with what the host has there now.
    fn note_host(&mut self, path: &Path) -> Result<()> {
        let base = self.folders.metadata(path)?.as_ref().map(Stamp::of);
        let Some(held) = self.held_at(path) else { return Ok(()) };
        self.record(&Event::Shadow(path.into(), Some(OverlayEntry { base, ..held })))
    }

    /// What the guest sees at `path` when a change to it is first held, as the base of a later merge.
    pub(super) fn origin(&self, path: &Path, host: Option<&Metadata>) -> Result<Origin> {
        let copy_of = |bytes: &[u8]| self.blob_store.put(&Source::Bytes(bytes), 0o600).map(|(object, _)| Some(object));
        let pointer = self.pointer(path).map(|(_, pointer)| pointer);
        if let Some(OverlayEntry { kind: OverlayKind::Private, object: Some(placeholder), .. }) =
            self.event_log.overlay_entries.get(path)
        {
            let copy = self.object_content(*placeholder).map_or(Ok(None), |bytes| copy_of(&bytes))?;
            return Ok(Origin { copy, ..Origin::default() });
        }
        // A ref goes by its value, since git may pack it.
        if matches!(pointer, Some(Pointer::Head | Pointer::Branch))
            || matches!(self.aux_ref(path), Some((_, AuxRef::Ref)))
        {
            let copy = self.ref_value(path).map_or(Ok(None), |value| copy_of(format!("{value}\n").as_bytes()))?;
            return Ok(Origin { copy, ..Origin::default() });
        }
        let Some(host) = host else { return Ok(Origin::default()) };
        let stamp = Some(Stamp::of(host));
        let replacement = match self.masks().visibility(path, host) {
            Visibility::Hidden => return Ok(Origin::default()),
            Visibility::Replaced(how @ Replacement::Staged, shown) => {
                return Ok(Origin { stamp: None, copy: copy_of(&shown)?, replacement: Some(how) });
            }
            Visibility::Replaced(how @ Replacement::Index, shown) => {
                return Ok(Origin { stamp, copy: copy_of(&shown)?, replacement: Some(how) });
            }
            Visibility::Replaced(how, _) => Some(how),
            Visibility::Shown => None,
        };
        let limit = if pointer.is_some() || self.aux_ref(path).is_some() { MAX_FILE } else { MAX_CHECKED };
        let is_copied = !host.kind().is_dir() && host.size <= limit;
        let copy = if is_copied { Some(self.blob_store.add(&self.folders.open(path)?, 0o600, None)?) } else { None };
        Ok(Origin { stamp, copy, replacement })
    }

    /// Holds `bytes` at `path`, as a change to what the host has there now.
    fn hold_anew(&mut self, path: &Path, bytes: Option<&[u8]>, mode: u16) -> Result<()> {
        let made = bytes.map(|bytes| self.blob_store.put(&Source::of(bytes, mode), mode)).transpose()?;
        let object = made.map(|(object, _)| object);
        let old = self.event_log.overlay_entries.get(path).copied();
        let host = self.folders.metadata(path)?;
        let identity =
            |object: Option<Object>| Some(Identity::of(&self.blob_store.open(object?).ok()?.metadata().ok()?));
        let seen = identity(old.and_then(|old| old.object)).or(host.as_ref().map(Identity::of));
        let effect = seen.zip(identity(object)).map(|(old, new)| Effect::Became(old, new));
        let run = self.held_at(path).map_or(self.event_log.run, |old| old.run);
        self.drop_superseded(path)?;
        let origin = self.origin(path, host.as_ref())?;
        let base = host.as_ref().map(Stamp::of);
        self.record(&Event::Shadow(
            path.into(),
            Some(OverlayEntry { kind: OverlayKind::Held, object, base, run, origin }),
        ))?;
        for object in old.iter().flat_map(OverlayEntry::objects) {
            self.blob_store.remove(object);
        }
        self.effects.extend(effect);
        Ok(())
    }

    /// The guest sees the host's newer version from now on. Its own still waits for `apply`.
    fn supersede(&mut self, path: &Path) -> Result<()> {
        let Some(held) = self.held_at(path) else { return Ok(()) };
        self.drop_superseded(path)?;
        // Its commits keep their ref, whatever is held there next.
        self.kept_commits.remove(path);
        self.record(&Event::Superseded(path.into(), Some(held)))
    }

    /// Moves the superseded change at `path` to the kept versions, since another change is held there now.
    pub(super) fn drop_superseded(&mut self, path: &Path) -> Result<()> {
        let Some(old) = self.event_log.superseded.get(path).copied() else { return Ok(()) };
        let version = self.keep_copy(path, &self.held_entry(&old)?)?;
        self.keep_version(path, version, ReplacedBy::Dropped, None)?;
        self.end_superseded(path)
    }

    fn end_superseded(&mut self, path: &Path) -> Result<()> {
        let Some(old) = self.event_log.superseded.get(path).copied() else { return Ok(()) };
        self.record(&Event::Superseded(path.into(), None))?;
        for object in old.objects() {
            self.blob_store.remove(object);
        }
        Ok(())
    }

    /// Ends the hold at `path`, whether it is current or superseded.
    pub(super) fn end_hold(&mut self, path: &Path) -> Result<()> {
        if self.held_at(path).is_some() { self.end_overlay(path) } else { self.end_superseded(path) }
    }

    /// From now on the guest sees the host's file, as the same that it had.
    fn end_overlay(&mut self, path: &Path) -> Result<()> {
        let object = self.event_log.overlay_entries.get(path).and_then(|overlaid| overlaid.object);
        let ours = object.and_then(|object| self.blob_store.open(object).ok()?.metadata().ok());
        self.replace_overlay(path, None)?;
        let landed =
            self.folders.metadata(path)?.filter(|host| self.masks().visibility(path, host) == Visibility::Shown);
        self.effects
            .extend(ours.zip(landed).map(|(ours, host)| Effect::Became(Identity::of(&ours), Identity::of(&host))));
        Ok(())
    }
}
