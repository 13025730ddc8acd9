//! Decides whether a write is held for the user's approval, stays the guest's own, or goes to the host.
//!
//! `guard` has the rules for paths. `changes::held` has what becomes of a write once it is held.

use super::Overlay;
use crate::changes::OverlayKind;
use crate::mask::Visibility;
use rustix::fs::FileType;
use sbx_host::fs::Metadata;
use std::path::Path;

impl Overlay {
    /// How a change to anything but a folder is kept from the host, or `None` if it goes through.
    /// `host` is what the host has there.
    pub(super) fn hold_for_write(&self, path: &Path, kind: FileType, host: Option<&Metadata>) -> Option<OverlayKind> {
        let recorder = &self.recorder;
        if self.is_guest_only(path, false) {
            return Some(OverlayKind::Private);
        }
        let is_concealed = match host {
            Some(host) => recorder.masks().visibility(path, host) != Visibility::Shown,
            None => recorder.rules.masks(&recorder.folders, path),
        };
        // A masked object stays private to the guest: the host already has it, or the guest's copy is invalid.
        if is_concealed && recorder.store_of(path).is_some() {
            return Some(OverlayKind::Private);
        }
        let is_gits = recorder.rules.git_folder_of(path).is_some()
            && (recorder.pointer(path).is_some()
                || recorder.is_irregular(path, kind)
                || recorder.is_live_table(path)
                || recorder.holds_aux_ref(path));
        (is_concealed || is_gits || recorder.guards(path, kind).is_some()).then_some(OverlayKind::Held)
    }

    /// The same, for a caller who does not have the host's metadata.
    pub(super) fn hold_for_write_at(&self, path: &Path, kind: FileType) -> Option<OverlayKind> {
        self.hold_for_write(path, kind, self.recorder.folders.metadata(path).ok().flatten().as_ref())
    }

    /// The same for new content, which git's object store takes only once it is checked.
    pub(super) fn hold_for_content(&self, path: &Path, kind: FileType, host: Option<&Metadata>) -> Option<OverlayKind> {
        self.recorder.store_file(path).map(|_| OverlayKind::Private).or_else(|| self.hold_for_write(path, kind, host))
    }
}
