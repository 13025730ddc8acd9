//! Renames. A folder with anything guarded or hidden in it, before or after, is moved entry by entry,
//! so each passes the guard, and what is held back stays where the host has it.

use super::hidden_files::Move;
use super::{GuestFile, New, Overlay};
use crate::changes::{Effect, OverlayKind, Pointer};
use crate::git::integrity::StoreFile;
use crate::guard::Guarded;
use crate::identity::Identity;
use crate::mask::Visibility;
use rustix::fs::FileType;
use rustix::io::{Errno, Result};
use sbx_host::fs::RenameMode;
use std::path::{Path, PathBuf};

/// Deeper than this, the guest is told to copy instead.
const MAX_DEPTH: usize = 100;

/// One rename of the guest's, while it is carried out.
struct Carrying<'a> {
    moving: Move<'a>,
    /// What the host has beneath it that the guest does not see, by its old path and its new one.
    concealed: Vec<(PathBuf, PathBuf)>,
    /// The files that are now held.
    held: Vec<PathBuf>,
}

impl Overlay {
    /// Returns the paths of files that are now held, and may land once nobody writes to them.
    pub fn rename(&mut self, from: &Path, to: &Path, mode: RenameMode) -> Result<Vec<PathBuf>> {
        let moved = self.existing(from)?;
        let replaced = self.see(to)?;
        let is_exchange = mode == RenameMode::Exchange;
        match replaced {
            Some(_) if mode == RenameMode::NoReplace => return Err(Errno::EXIST),
            Some(replaced) if Identity::of(&replaced.metadata) == Identity::of(&moved.metadata) => {
                return Ok(Vec::new());
            }
            _ if to.starts_with(from) || (is_exchange && from.starts_with(to)) => return Err(Errno::INVAL),
            None if is_exchange => return Err(Errno::NOENT),
            Some(replaced) if !is_exchange => match (moved.kind().is_dir(), replaced.kind().is_dir()) {
                (true, false) => return Err(Errno::NOTDIR),
                (false, true) => return Err(Errno::ISDIR),
                (true, true) if replaced.object.is_some() || !self.names(to)?.is_empty() => {
                    return Err(Errno::NOTEMPTY);
                }
                _ => {}
            },
            _ => {}
        }
        if let Some(other) = replaced.filter(|_| is_exchange) {
            return self.exchange([(from, &moved), (to, &other)]);
        }
        let held = self.move_one(from, to)?;
        // Before the moved file's own effects, in case it has been given the number of the one that it replaced.
        let effects = std::mem::take(&mut self.recorder.effects);
        if let Some(replaced) = &replaced {
            self.note_unlinked(replaced);
        }
        self.recorder.effects.extend(effects);
        self.has_new_objects |= self.recorder.store_of(to).is_some();
        Ok(held)
    }

    fn exchange(&mut self, [(from, moved), (to, other)]: [(&Path, &GuestFile); 2]) -> Result<Vec<PathBuf>> {
        let [forth, back] = [Move { from, to }, Move { from: to, to: from }];
        if let Some((there, back)) =
            self.plain_paths(forth, from, moved, to)?.zip(self.plain_paths(back, to, other, from)?)
        {
            return self.recorder.rename(&[there, back].concat(), RenameMode::Exchange, false).map(|()| Vec::new());
        }
        let aside = to.with_file_name(format!(".sbx-exchange-{}", moved.metadata.inode));
        if self.see(&aside)?.is_some() {
            return Err(Errno::EXIST);
        }
        let steps = [(to, &*aside), (from, to), (&aside, from)];
        // None of the three may fail for what is hidden, once the first is made.
        for (folder, seen) in [(from, moved), (to, other)] {
            if seen.kind().is_dir()
                && seen.object.is_none()
                && !self.concealed_in(Move { from: folder, to: &aside })?.is_empty()
            {
                return Err(Errno::ACCESS);
            }
        }
        Ok(steps.into_iter().map(|(from, to)| self.move_one(from, to)).collect::<Result<Vec<_>>>()?.concat())
    }

    fn move_one(&mut self, from: &Path, to: &Path) -> Result<Vec<PathBuf>> {
        let moved = self.existing(from)?;
        let moving = Move { from, to };
        let is_plain_file = moved.kind().is_file() && moved.object.is_none() && moved.metadata.links == 1;
        if let Some((git, pointer)) = self.recorder.pointer(to) {
            let is_plain = is_plain_file && self.hold_for_write(from, moved.kind(), Some(&moved.metadata)).is_none();
            if is_plain && self.recorder.admits_rename(from, to)? {
                self.recorder.rename(&[(from.into(), to.into())], RenameMode::Replace, false)?;
                match pointer {
                    Pointer::Head | Pointer::Branch => self.recorder.release_reflogs(git)?,
                    // A reftable's `HEAD` has moved, for which its index may have waited.
                    Pointer::RefStore if self.recorder.has_held_pointers(git) => self.recorder.release_git(git)?,
                    _ => {}
                }
                return Ok(Vec::new());
            }
        }
        if is_plain_file && self.recorder.admits_reflog(from, to) {
            return self.recorder.rename(&[(from.into(), to.into())], RenameMode::Replace, false).map(|()| Vec::new());
        }
        if self.enters_store(from, &moved, to)? {
            self.recorder.rename(&[(from.into(), to.into())], RenameMode::Replace, false)?;
            self.closed(to);
            return Ok(Vec::new());
        }
        if let Some(paths) = self.plain_paths(moving, from, &moved, to)? {
            return self.recorder.rename(&paths, RenameMode::Replace, false).map(|()| Vec::new());
        }
        let is_hosts_folder = moved.kind().is_dir() && moved.object.is_none();
        let concealed = if is_hosts_folder { self.concealed_in(moving)? } else { Vec::new() };
        if is_hosts_folder {
            self.recorder.note_leaving(from);
        }
        let mut carrying = Carrying { moving, concealed, held: Vec::new() };
        self.carry(&mut carrying, from, to, 0).map(|()| carrying.held)
    }

    /// Whether a file can move with its folder in one rename on the host, without passing the guard by itself.
    fn moves_plainly(&self, moving: Move<'_>, [old, new]: [&Path; 2], kind: FileType) -> bool {
        let recorder = &self.recorder;
        if self.is_apart(new, false) {
            return false;
        }
        // It was checked in that same place of its repository.
        let takes_repository = moving.takes_repository_of(recorder, old);
        let stored = recorder.store_file(new);
        if takes_repository && (recorder.pointer(old).is_some() || recorder.holds_aux_ref(old) || stored.is_some()) {
            return true;
        }
        // What it says of other files need not be true in another folder.
        let says_more = |file| matches!(file, StoreFile::MultiPackIndex | StoreFile::Resolution);
        if stored.is_some_and(|file| old == moving.from || recorder.store_file(old) != stored || says_more(file)) {
            return false;
        }
        // These were checked for what is in them, wherever they were made.
        let is_for_content =
            |path| matches!(recorder.guards(path, kind), Some(Guarded::Manifest | Guarded::IgnoreRules));
        [old, new].into_iter().all(|path| {
            self.hold_for_write(path, kind, None).is_none()
                || (old != moving.from && is_for_content(path) && !self.is_apart(path, false))
        })
    }

    /// Every path that would move, with its new one. `None` if any of them has to pass the guard by itself.
    fn plain_paths(
        &self,
        moving: Move<'_>,
        from: &Path,
        moved: &GuestFile,
        to: &Path,
    ) -> Result<Option<Vec<(PathBuf, PathBuf)>>> {
        let rules = &self.recorder.rules;
        let folders = &self.recorder.folders;
        let is_folder = moved.kind().is_dir();
        let is_special = |path: &Path| {
            self.entry_at(path).is_some()
                || (is_folder && (self.entries_under(path).next().is_some() || rules.is_pinned(path)))
        };
        let is_occupied = folders.metadata(to)?.is_some_and(|host| self.visibility(to, &host) != Visibility::Shown)
            || (is_folder
                && folders.list(to).is_ok_and(|all| self.names(to).is_ok_and(|names| names.len() != all.len())));
        if is_special(from) || is_special(to) || is_occupied {
            return Ok(None);
        }
        let mut paths = Vec::new();
        let mut pending = vec![(from.to_owned(), to.to_owned(), moved.metadata)];
        while let Some((old, new, host)) = pending.pop() {
            let kind = host.kind();
            let is_plain =
                if kind.is_dir() { !self.is_apart(&new, true) } else { self.moves_plainly(moving, [&old, &new], kind) };
            if !is_plain || self.visibility(&old, &host) != Visibility::Shown {
                return Ok(None);
            }
            if kind.is_dir() {
                let opened = folders.open(&old)?;
                for (name, _) in folders.list(&old)? {
                    pending.push((old.join(&name), new.join(&name), opened.metadata_at(&name)?));
                }
            }
            paths.push((old, new));
        }
        Ok(Some(paths))
    }

    fn carry(&mut self, carrying: &mut Carrying<'_>, from: &Path, to: &Path, depth: usize) -> Result<()> {
        let moved = self.existing(from)?;
        if depth > 0
            && let Some(paths) = self.plain_paths(carrying.moving, from, &moved, to)?
        {
            return self.recorder.rename(&paths, RenameMode::Replace, false);
        }
        match (moved.kind().is_dir(), moved.object) {
            (true, None) => {
                if depth > MAX_DEPTH || self.is_apart(to, true) {
                    return Err(Errno::XDEV);
                }
                if self.see(to)?.is_none() {
                    self.make(to, New::Folder(sbx_host::fs::permissions(moved.metadata.mode & 0o3777)))?;
                }
                let new = Some(self.existing(to)?).filter(|new| new.object.is_none()).ok_or(Errno::XDEV)?;
                for (old, new) in
                    Vec::from_iter(carrying.concealed.extract_if(.., |(old, _)| old.parent() == Some(from)))
                {
                    self.carry_concealed(&old, &new)?;
                }
                // The rules that ignore what is hidden further down go last.
                let mut names = self.names(from)?;
                names.sort_by_key(|name| name == ".gitignore");
                names.iter().try_for_each(|name| self.carry(carrying, &from.join(name), &to.join(name), depth + 1))?;
                self.recorder.effects.push(Effect::Became(Identity::of(&moved.metadata), Identity::of(&new.metadata)));
            }
            // The guest's mount goes wherever its folder does.
            (true, object) => {
                self.recorder.replace_overlay(to, Some((OverlayKind::Private, object)))?;
                self.recorder.set_overlay(from, None)?;
            }
            (false, _) => {
                let is_placeholder =
                    depth > 0 && self.entry_at(from).is_some_and(|overlaid| overlaid.kind == OverlayKind::Private);
                let host = self.recorder.folders.metadata(to)?;
                let diverted = if is_placeholder {
                    Some(OverlayKind::Private)
                } else {
                    self.hold_for_content(to, moved.kind(), host.as_ref())
                };
                self.copy_up(from, &moved, to, diverted.unwrap_or(OverlayKind::Held), true)?;
                carrying.held.push(to.into());
            }
        }
        self.take_from_host(from)
    }
}
