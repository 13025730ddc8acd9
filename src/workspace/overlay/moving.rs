//! Renames. A folder with anything guarded or hidden in it, before or after, is moved entry by entry,
//! so each passes the guard, and what is hidden or held back stays where the host has it.

use super::{Effect, New, Overlay, Seen};
use crate::workspace::changes::ShadowKind;
use crate::workspace::identity::Identity;
use rustix::fs::{Mode, RenameFlags};
use rustix::io::{Errno, Result};
use std::path::{Path, PathBuf};

/// Deeper than this, the guest is told to copy instead.
const MAX_DEPTH: usize = 100;

impl Overlay {
    /// Returns the paths of files that are now held, and may land once nobody writes to them.
    pub fn rename(&mut self, from: &Path, to: &Path, flags: RenameFlags) -> Result<Vec<PathBuf>> {
        let (moved, replaced, mut held) = (self.existing(from)?, self.see(to)?, Vec::new());
        let is_exchange = flags.contains(RenameFlags::EXCHANGE);
        match replaced {
            Some(_) if flags.contains(RenameFlags::NOREPLACE) => return Err(Errno::EXIST),
            Some(replaced) if Identity::of(&replaced.status) == Identity::of(&moved.status) => return Ok(held),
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
            if let Some((there, back)) = self.plain_paths(from, &moved, to)?.zip(self.plain_paths(to, &other, from)?) {
                return self.journal.rename(&[there, back].concat(), flags).map(|()| held);
            }
            let aside = to.with_file_name(format!(".sbx-exchange-{}", moved.status.stx_ino));
            self.see(&aside)?.map_or(Ok(()), |_| Err(Errno::EXIST))?;
            [(to, &*aside), (from, to), (&aside, from)]
                .into_iter()
                .try_for_each(|(from, to)| self.carry(from, to, 0, &mut held))?;
        } else {
            self.carry(from, to, 0, &mut held)?;
            // Before the moved file's own news, in case it has been given the number of the one that it replaced.
            let news = std::mem::take(&mut self.effects);
            replaced.inspect(|replaced| self.note_unlinked(replaced));
            self.effects.extend(news);
        }
        Ok(held)
    }

    /// Every path that would move, with its new one, if none of them needs care.
    fn plain_paths(&self, from: &Path, moved: &Seen, to: &Path) -> Result<Option<Vec<(PathBuf, PathBuf)>>> {
        let (rules, is_folder) = (&self.journal.rules, moved.kind().is_dir());
        let is_special = |path: &Path| {
            self.shadow(path).is_some()
                || (is_folder && (self.shadows_under(path).next().is_some() || rules.is_pinned(path)))
        };
        let is_occupied =
            self.journal.folders.status(to)?.is_some_and(|host| !self.shows(to, super::kind(&host).is_dir()));
        if is_special(from) || is_special(to) || is_occupied {
            return Ok(None);
        }
        let (mut paths, mut pending) = (Vec::new(), vec![(from.to_owned(), to.to_owned(), moved.kind())]);
        while let Some((old, new, kind)) = pending.pop() {
            if [&old, &new]
                .iter()
                .any(|path| if kind.is_dir() { self.hides(path, true) } else { self.diverts(path, kind).is_some() })
            {
                return Ok(None);
            }
            if kind.is_dir() {
                pending.extend(
                    self.journal
                        .folders
                        .list(&old)?
                        .into_iter()
                        .map(|(name, kind)| (old.join(&name), new.join(&name), kind)),
                );
            }
            paths.push((old, new));
        }
        Ok(Some(paths))
    }

    fn carry(&mut self, from: &Path, to: &Path, depth: usize, held: &mut Vec<PathBuf>) -> Result<()> {
        let moved = self.existing(from)?;
        let is_blocked = moved.kind().is_dir() && self.journal.folders.list(to).is_ok_and(|hidden| !hidden.is_empty());
        if let Some(paths) = self.plain_paths(from, &moved, to)?.filter(|_| !is_blocked) {
            return self.journal.rename(&paths, RenameFlags::empty());
        }
        match (moved.kind().is_dir(), moved.object) {
            (true, None) => {
                if depth > MAX_DEPTH || self.hides(to, true) {
                    return Err(Errno::XDEV);
                }
                if self.see(to)?.is_none() {
                    self.make(to, New::Folder(Mode::from_raw_mode(u32::from(moved.status.stx_mode) & 0o3777)))?;
                }
                let new = Some(self.existing(to)?).filter(|new| new.object.is_none()).ok_or(Errno::XDEV)?;
                self.names(from)?
                    .iter()
                    .try_for_each(|name| self.carry(&from.join(name), &to.join(name), depth + 1, held))?;
                self.effects.push(Effect::Became(Identity::of(&moved.status), Identity::of(&new.status), None));
            }
            // The guest's mount goes wherever its folder does.
            (true, object) => {
                self.journal.replace_shadow(to, Some((ShadowKind::Private, object)))?;
                self.journal.shadow(from, None)?;
            }
            (false, _) => {
                let shadow = self.diverts(to, moved.kind()).unwrap_or(ShadowKind::Held);
                self.copy_to_shadow(from, &moved, to, shadow, true)?;
                held.push(to.into());
            }
        }
        self.take_from_host(from)
    }
}
