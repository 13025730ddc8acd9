//! The shares as the guest sees them: the host's files, less what is hidden, with the guest's own
//! versions of guarded files laid over them. Every change to a share is made here, by path.

mod edit;
mod hidden_files;
mod hold_write;
mod rename;

pub use edit::New;

use crate::changes::{Effect, Object, OverlayEntry, OverlayKind, Recorder, Stamp, beneath};
use crate::git::MAX_FILE;
use crate::identity::Identity;
use crate::mask::Visibility;
use rustix::fs::FileType;
use rustix::io::{Errno, Result};
use sbx_host::fs::Metadata;
use std::collections::HashSet;
use std::ffi::OsString;
use std::path::Path;

pub struct Overlay {
    pub recorder: Recorder,
    linked: LinkedFiles,
    /// A ref may have been held only because its objects had not been written yet.
    has_new_objects: bool,
    /// The user has asked for these files on the host, so nothing is guest-only.
    is_copying: bool,
}

/// Files to which the guest gave a second name in one run, so that the recorder knows all their names.
#[derive(Default)]
struct LinkedFiles {
    run: u64,
    files: HashSet<Identity>,
}

/// What the guest finds at a path.
#[derive(Clone, Copy)]
pub struct GuestFile {
    pub metadata: Metadata,
    /// Set if it is in the blob store.
    pub object: Option<Object>,
}

impl GuestFile {
    pub fn kind(&self) -> FileType {
        self.metadata.kind()
    }
}

impl Overlay {
    pub fn new(recorder: Recorder) -> Self {
        Self { recorder, linked: Default::default(), has_new_objects: false, is_copying: false }
    }

    /// For `sbx cp`.
    pub fn for_copying(recorder: Recorder) -> Self {
        Self { is_copying: true, ..Self::new(recorder) }
    }

    pub fn entry_at(&self, path: &Path) -> Option<OverlayEntry> {
        self.recorder.event_log.overlay_entries.get(path).copied()
    }

    /// The overlay entries at any depth beneath `folder`.
    fn entries_under<'a>(&'a self, folder: &'a Path) -> impl Iterator<Item = (&'a Path, &'a OverlayEntry)> {
        let overlay_entries =
            beneath(&self.recorder.event_log.overlay_entries, folder).map(|(path, overlaid)| (&**path, overlaid));
        overlay_entries.filter(move |(path, _)| *path != folder)
    }

    /// The names in `folder` that the guest has, whatever the host has.
    pub fn own_names(&self, folder: &Path) -> Vec<OsString> {
        let own = self.entries_under(folder).filter(|(path, overlaid)| {
            path.parent() == Some(folder) && overlaid.object.is_some() && overlaid.kind != OverlayKind::View
        });
        own.filter_map(|(path, _)| path.file_name().map(Into::into)).collect()
    }

    fn is_guest_only(&self, path: &Path, is_folder: bool) -> bool {
        let Recorder { rules, folders, .. } = &self.recorder;
        if self.is_copying && rules.git_folder_of(path).is_none() {
            return false;
        }
        // A folder that the guest has filled does not vanish when it is added to `.gitignore`.
        rules.is_guest_only(folders, path, is_folder) && !(is_folder && self.recorder.is_guests_own(path))
    }

    /// Whether a mask or a guest-only rule keeps the host's entry from the guest, whatever is in it.
    fn is_apart(&self, path: &Path, is_folder: bool) -> bool {
        self.recorder.rules.masks(&self.recorder.folders, path) || self.is_guest_only(path, is_folder)
    }

    /// Of the host's entry at `path`, which has this metadata.
    fn visibility(&self, path: &Path, host: &Metadata) -> Visibility {
        if self.is_guest_only(path, host.kind().is_dir()) {
            Visibility::Hidden
        } else {
            self.recorder.masks().visibility(path, host)
        }
    }

    /// Whether the guest has deleted the host's entry, or has one of its own there.
    fn is_covered(&self, path: &Path, host: &Metadata) -> bool {
        match self.entry_at(path) {
            None | Some(OverlayEntry { kind: OverlayKind::View, .. }) => false,
            Some(OverlayEntry { object: Some(_), .. }) => true,
            // A deletion ends if the host has since put something there that the guest should see.
            Some(_) if host.kind().is_dir() => self.names(path).is_ok_and(|names| names.is_empty()),
            Some(OverlayEntry { base, .. }) => Some(Stamp::of(host)) == base,
        }
    }

    /// Whether the guest sees the host's entry at `path`, be it with its secrets taken out.
    pub fn shows(&self, path: &Path, host: &Metadata) -> bool {
        !self.is_covered(path, host) && self.visibility(path, host) != Visibility::Hidden
    }

    /// All that the guest sees in a host folder.
    fn names(&self, folder: &Path) -> Result<Vec<OsString>> {
        let opened = self.recorder.folders.open(folder)?;
        let listed = self.recorder.folders.list(folder)?.into_iter().map(|(name, _)| name);
        let shown =
            listed.filter(|name| opened.metadata_at(name).is_ok_and(|host| self.shows(&folder.join(name), &host)));
        Ok(shown.chain(self.own_names(folder)).collect())
    }

    fn in_blob_store(&self, object: Object) -> Result<GuestFile> {
        Ok(GuestFile { metadata: self.recorder.blob_store.open(object)?.metadata()?, object: Some(object) })
    }

    pub fn see(&mut self, path: &Path) -> Result<Option<GuestFile>> {
        let host = self.recorder.folders.metadata(path)?;
        self.see_given(path, host)
    }

    /// The same, for a caller who has the host's metadata already.
    pub fn see_given(&mut self, path: &Path, host: Option<Metadata>) -> Result<Option<GuestFile>> {
        let mut overlaid = self.entry_at(path);
        if overlaid.is_some_and(|overlaid| overlaid.kind == OverlayKind::Held) {
            self.recorder.follow_host(path)?;
            overlaid = self.entry_at(path);
        }
        let (view, own) = match overlaid {
            Some(OverlayEntry { kind: OverlayKind::View, object, .. }) => (object, None),
            _ => (None, overlaid.and_then(|overlaid| overlaid.object)),
        };
        if let Some(object) = own {
            return self.in_blob_store(object).map(Some);
        }
        let host = host.filter(|host| overlaid.is_none() || !self.is_covered(path, host));
        match host.map(|host| (host, self.visibility(path, &host))) {
            Some((host, Visibility::Replaced(_, shown))) => self.show_in_place(path, &host, view, &shown).map(Some),
            Some((host, Visibility::Shown)) => {
                if overlaid.is_some() {
                    self.recorder.replace_overlay(path, None)?;
                }
                Ok(Some(GuestFile { metadata: host, object: None }))
            }
            _ => {
                if view.is_some() {
                    self.recorder.replace_overlay(path, None)?;
                }
                Ok(None)
            }
        }
    }

    /// `view` is what the guest was last shown there.
    fn show_in_place(&mut self, path: &Path, host: &Metadata, view: Option<Object>, shown: &[u8]) -> Result<GuestFile> {
        let Recorder { folders, blob_store, .. } = &self.recorder;
        let old = view.and_then(|view| self.in_blob_store(view).ok());
        let is_current = |old: &GuestFile| {
            let bytes = old.object.and_then(|object| blob_store.open(object).ok()?.read(MAX_FILE).ok());
            old.metadata.mode == host.mode && bytes.as_deref() == Some(shown)
        };
        if let Some(old) = old.filter(is_current) {
            return Ok(old);
        }
        let object = blob_store.add(&folders.open(path)?, host.mode, Some(shown))?;
        self.recorder.replace_overlay(path, Some((OverlayKind::View, Some(object))))?;
        let new = self.in_blob_store(object)?;
        // It may have been an ordinary file when the guest opened it.
        let former = Identity::of(old.as_ref().map_or(host, |old| &old.metadata));
        self.recorder.effects.push(Effect::Became(former, Identity::of(&new.metadata)));
        Ok(new)
    }

    fn existing(&mut self, path: &Path) -> Result<GuestFile> {
        self.see(path)?.ok_or(Errno::NOENT)
    }

    /// Whether the file that the guest sees at `from` can itself get the name `to` in git's object store.
    fn enters_store(&mut self, from: &Path, seen: &GuestFile, to: &Path) -> Result<bool> {
        let Some(file) = self.recorder.store_file(to) else { return Ok(false) };
        let is_plain = seen.kind().is_file()
            && [from, to]
                .iter()
                .all(|path| self.entry_at(path).is_none() && self.hold_for_write_at(path, seen.kind()).is_none());
        let enters = is_plain && self.recorder.admits_to_store(from, to, file)?;
        if enters {
            // From now on, a write through any other name goes to a copy.
            self.linked.files.remove(&Identity::of(&seen.metadata));
        }
        Ok(enters)
    }

    /// The guest has no more to write to `path`, for now.
    pub fn closed(&mut self, path: &Path) {
        match self.entry_at(path) {
            Some(OverlayEntry { kind: OverlayKind::Held, object: Some(_), .. }) => {
                if let Err(error) = self.recorder.auto_apply(path) {
                    tracing::warn!(%error, ?path, "cannot check a held change, so it stays held");
                }
            }
            _ => self.recorder.close(path),
        }
        if let Some(file) = self.recorder.store_file(path)
            && let Err(error) = self.recorder.auto_apply_store_file(path, file)
        {
            tracing::warn!(%error, ?path, "cannot give the host a git object, so only the guest has it");
        }
        self.has_new_objects |= self.recorder.store_of(path).is_some();
    }

    /// Whether [`Self::flush_idle`] has anything to do.
    pub fn has_idle_work(&self) -> bool {
        self.has_new_objects || self.recorder.has_open_steps()
    }

    /// To be called every second or so.
    pub fn flush_idle(&mut self) -> Result<()> {
        self.recorder.close_idle_steps();
        if std::mem::take(&mut self.has_new_objects) { self.recorder.release_all() } else { Ok(()) }
    }
}
