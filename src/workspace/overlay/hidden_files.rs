//! Moves hidden files with their folder, and refuses a move that would reveal one.

use super::Overlay;
use crate::changes::{Event, OverlayKind, Recorder};
use crate::git::RECORD;
use crate::guard::ignore;
use crate::mask::{Replacement, Visibility};
use rustix::io::{Errno, Result};
use sbx_host::fs::{Metadata, RenameMode};
use std::path::{Path, PathBuf};

/// A folder's old path and its new one.
#[derive(Clone, Copy)]
pub struct Move<'a> {
    pub from: &'a Path,
    pub to: &'a Path,
}

impl Move<'_> {
    /// Whether the whole repository that `path` is a git file of goes along, with its worktree.
    pub fn takes_repository_of(&self, recorder: &Recorder, path: &Path) -> bool {
        let git = recorder.rules.git_folder_of(path);
        git.is_some_and(|git| git.ends_with(".git") && git != self.from && git.starts_with(self.from))
    }

    fn source_of(&self, path: PathBuf) -> PathBuf {
        path.strip_prefix(self.to).map_or(path.clone(), |inside| self.from.join(inside))
    }
}

impl Overlay {
    fn stays_concealed(&self, moving: Move<'_>, [old, new]: [&Path; 2], host: &Metadata) -> bool {
        let Recorder { rules, folders, .. } = &self.recorder;
        if rules.git_folder_of(old).is_some() {
            return old.ends_with(RECORD) || moving.takes_repository_of(&self.recorder, old);
        }
        let outside = &rules.scan.outside;
        let is_folder = host.kind().is_dir();
        let read = |file: PathBuf| ignore::rules_in(folders, &moving.source_of(file));
        let is_ignored = ignore::is_ignored_by(folders, outside, new, is_folder, &read);
        let is_concealed = rules.masks(folders, new)
            || rules.is_guest_only_if(folders, new, is_folder, || is_ignored)
            || (!is_folder && self.recorder.masks().would_conceal(old, new, host));
        let becomes_trigger =
            !is_folder && [old, new].map(|path| rules.guards(folders, path, host.kind()).is_some()) == [false, true];
        is_concealed && !becomes_trigger && (is_ignored || !ignore::is_ignored(folders, outside, old, is_folder))
    }

    /// The host's entries beneath a folder that the guest does not see as they are, each with its new path.
    /// `ACCESS` if one would be shown there, or would no longer be ignored by git.
    pub(super) fn concealed_in(&self, moving: Move<'_>) -> Result<Vec<(PathBuf, PathBuf)>> {
        let folders = &self.recorder.folders;
        let mut concealed = Vec::new();
        let mut pending = vec![(moving.from.to_owned(), moving.to.to_owned())];
        while let Some((folder, target)) = pending.pop() {
            let opened = folders.open(&folder)?;
            for (name, _) in folders.list(&folder)? {
                let old = folder.join(&name);
                let new = target.join(&name);
                let host = opened.metadata_at(&name)?;
                let is_in_git_folder = self.recorder.rules.git_folder_of(&old).is_some();
                match self.visibility(&old, &host) {
                    Visibility::Shown if host.kind().is_dir() => pending.push((old, new)),
                    Visibility::Shown => {}
                    // A config is checked at its new place, as the guest's own.
                    Visibility::Replaced(Replacement::Logins, _)
                        if is_in_git_folder && !moving.takes_repository_of(&self.recorder, &old) => {}
                    _ if self.stays_concealed(moving, [&old, &new], &host) && folders.is_absent(&new) => {
                        concealed.push((old, new))
                    }
                    _ => return Err(Errno::ACCESS),
                }
            }
        }
        Ok(concealed)
    }

    /// Moves one entry that [`Self::concealed_in`] has found, on the host. Its new folder must exist.
    pub(super) fn carry_concealed(&mut self, old: &Path, new: &Path) -> Result<()> {
        if self.entry_at(old).is_some_and(|overlaid| overlaid.kind == OverlayKind::View) {
            self.recorder.replace_overlay(old, None)?;
        }
        let mut moves = vec![(old.to_owned(), new.to_owned())];
        let mut next = 0;
        while let Some((folder, target)) = moves.get(next).cloned() {
            if self.recorder.folders.metadata(&folder)?.is_some_and(|host| host.kind().is_dir()) {
                moves.extend(
                    self.recorder.folders.list(&folder)?.iter().map(|(name, _)| (folder.join(name), target.join(name))),
                );
            }
            next += 1;
        }
        // The rules that make git ignore it may not have arrived yet.
        let mut scan = self.recorder.rules.scan.clone();
        for known in [&mut scan.guest_only, &mut scan.masked] {
            if known.contains(old) {
                known.insert(new.into());
            }
        }
        if scan != self.recorder.rules.scan {
            self.recorder.record(&Event::Survey(scan.into()))?;
        }
        self.recorder.rename(&moves, RenameMode::Replace, true)
    }
}
