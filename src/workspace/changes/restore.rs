//! `apply` and `undo`. Whatever either replaces is first copied to `replaced/`, and each step is one rename,
//! so a crash loses no version, and running the command again finishes the job.

use super::ledger::Left;
use super::report::{Side, is_chosen};
use super::{Change, Changes, Content, Event, Runs, State, land};
use crate::workspace::folders::{self, Folders, magic_path};
use crate::workspace::guard::judge::MAX_JUDGED;
use crate::workspace::guard::{TEMPORARY, logins};
use crate::workspace::key::normalise;
use anyhow::{Context, Result};
use rustix::fs::{self, AtFlags, FileType, Mode};
use rustix::io::Errno;
use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// The copies of this many commands are kept.
const KEPT_COPIES: usize = 20;

type Step = (PathBuf, State);

pub struct Undone {
    pub restored: usize,
    pub discarded: usize,
    /// Left alone, because they were changed after the guest changed them.
    pub edited: Vec<PathBuf>,
}

fn is_folder(side: Side) -> bool {
    side.is(FileType::Directory)
}

fn set_mode(folders: &Folders, path: &Path, mode: u16) -> rustix::io::Result<()> {
    fs::chmodat(fs::CWD, magic_path(&folders.open(path)?), Mode::from_raw_mode(mode.into()), AtFlags::empty())
}

fn make_folders(folders: &Folders, path: &Path) -> rustix::io::Result<()> {
    let missing: Vec<&Path> =
        path.ancestors().take_while(|folder| matches!(folders.status(folder), Ok(None))).collect();
    missing.into_iter().rev().try_for_each(|path| {
        folders.parent(path).and_then(|(folder, name)| fs::mkdirat(folder, name, Mode::from_raw_mode(0o777)))
    })
}

impl Changes {
    /// Removes the half-made copies that a killed command left beside `paths`. Their sources are still in the vault.
    pub fn sweep<'a>(&self, paths: impl IntoIterator<Item = &'a Path>) {
        let folders = &self.journal.folders;
        for folder in HashSet::<&Path>::from_iter(paths.into_iter().filter_map(Path::parent)) {
            let entries = folders.list(folder).unwrap_or_default();
            for (name, _) in entries.iter().filter(|(name, _)| name.as_bytes().starts_with(TEMPORARY.as_bytes())) {
                _ = folders.unlink(&folder.join(name), AtFlags::empty());
            }
        }
    }

    /// A new folder for what one command replaces.
    pub fn copies(&self) -> Result<PathBuf> {
        let all = self.folder.join("replaced");
        crate::home::create_private(&all)?;
        let mut earlier: Vec<PathBuf> = all.read_dir()?.flatten().map(|entry| entry.path()).collect();
        earlier.sort();
        earlier.iter().rev().skip(KEPT_COPIES - 1).try_for_each(std::fs::remove_dir_all)?;
        Ok(all.join(humantime::format_rfc3339_micros(std::time::SystemTime::now()).to_string()))
    }

    fn keep_copy(&self, copies: &Path, path: &Path, side: Side) -> Result<()> {
        let Some(mode) = side.mode().filter(|_| !is_folder(side)) else { return Ok(()) };
        let copies = copies.join(if matches!(side, Side::Host(_)) { "host" } else { "held" });
        crate::home::create_private(&copies)?;
        let (folders, copy) = (Folders::at(&copies)?, copies.join(normalise(path).strip_prefix("/")?));
        make_folders(&folders, copy.parent().unwrap_or(&copies))?;
        Ok(land(&folders, &copy, self.open_side(path, side)?, mode | 0o600, None, false)?)
    }

    fn keep_copies(&self, copies: &Path, versions: &[(PathBuf, Side)]) -> Result<()> {
        for (path, side) in versions {
            self.keep_copy(copies, path, *side).with_context(|| format!("cannot keep a copy of {}", path.display()))?;
        }
        Ok(fs::syncfs(&self.journal.vault.0)?)
    }

    /// What lands is what was `shown`, even if the guest has written more since.
    pub fn apply(&mut self, change: &Change, shown: Option<&Content>, copies: &Path) -> Result<()> {
        let (path, ours) = (&*change.path, change.sides[1]);
        self.keep_copies(copies, &[(path.into(), self.host(path)?)])?;
        let shown = shown.and_then(|content| content.bytes.as_deref());
        let with_logins = shown.filter(|_| self.journal.rules.has_logins(&self.journal.folders, path));
        let with_logins = with_logins
            .map(|bytes| logins::restore(&self.journal.folders.read(path, MAX_JUDGED).unwrap_or_default(), bytes));
        match ours {
            Side::Vault(object, mode) => {
                let source = self.journal.vault.open(object)?;
                make_folders(&self.journal.folders, path.parent().unwrap_or(path))?;
                self.journal.around(&[path], |folders| {
                    land(folders, path, &source, mode & 0o777, with_logins.as_deref().or(shown), true)
                })?;
                if shown.is_some() && folders::content(&source, MAX_JUDGED).ok().as_deref() != shown {
                    return Ok(());
                }
            }
            _ => self.journal.around(&[path], |folders| folders.unlink(path, AtFlags::empty()))?,
        }
        if self
            .journal
            .ledger
            .shadows
            .get(path)
            .is_some_and(|shadow| shadow.object == if let Side::Vault(object, _) = ours { Some(object) } else { None })
        {
            self.journal.replace_shadow(path, None)?;
        }
        // Folders that stayed only for this file can go now.
        for folder in path.ancestors().skip(1) {
            let is_deleted = self.journal.ledger.shadows.get(folder).is_some_and(|shadow| shadow.object.is_none());
            if !is_deleted
                || self.journal.around(&[folder], |folders| folders.unlink(folder, AtFlags::REMOVEDIR)).is_err()
            {
                break;
            }
            self.journal.replace_shadow(folder, None)?;
        }
        Ok(())
    }

    /// Each path to restore with what it is to become, in order; and those that someone else has edited.
    fn plan(&self, run: u64, paths: &[PathBuf], force: bool) -> Result<(Vec<Step>, Vec<PathBuf>)> {
        let (rules, mut steps, mut edited) = (&self.journal.rules, Vec::new(), Vec::new());
        for (path, versions) in self.since(run).filter(|(path, _)| is_chosen(path, paths)) {
            let (wanted, now, git) = (versions[0].state, self.host(path)?, rules.git_folder_of(path));
            let is_ours = self.journal.is_as_left(path) && !versions.iter().any(|version| version.is_mixed);
            let is_settled = force
                || is_ours
                || git.is_some_and(|git| path == git.join("index") && self.is_only_refreshed(git, wanted).is_some())
                || self.are_same(path, [wanted.into(), now]);
            // A later commit of the user's may be built on the guest's objects.
            let is_object =
                git.is_some_and(|git| path.starts_with(git.join("objects")) && !self.journal.is_guests_own(git));
            match is_settled {
                _ if is_object && wanted == State::Absent => {}
                true => steps.push((path.to_owned(), wanted)),
                false => edited.push(path.to_owned()),
            }
        }
        // Half a repository's past would be worse than none.
        steps.retain(|(path, _)| {
            rules.git_folder_of(path).is_none_or(|git| !edited.iter().any(|other| other.starts_with(git)))
        });
        Ok((steps, edited))
    }

    /// `git status` rewrites the index, so a newer one is an edit only if it has staged what is in no file.
    fn is_only_refreshed(&self, git: &Path, wanted: State) -> Option<()> {
        let (path, folders) = (git.join("index"), &self.journal.folders);
        let entries = |side| {
            let file = self.open_side(&path, side).ok()?;
            let index =
                gix::index::File::at(magic_path(&file), gix::hash::Kind::Sha1, false, Default::default()).ok()?;
            let files = index.entries().iter().filter(|entry| !entry.mode.is_submodule());
            Some(HashSet::<_>::from_iter(
                files.map(|entry| (git.with_file_name(OsStr::from_bytes(entry.path(&index))), entry.id)),
            ))
        };
        let (old, new) = (
            Some(wanted).filter(|old| *old != State::Absent).and_then(|old| entries(old.into())).unwrap_or_default(),
            entries(self.host(&path).ok()?)?,
        );
        let is_safe = |(file, id): &(PathBuf, gix::ObjectId)| {
            let hash =
                || gix::objs::compute_hash(id.kind(), gix::objs::Kind::Blob, &folders.read(file, 64 << 20).ok()?).ok();
            let name = id.to_string();
            let is_guests = self.journal.is_guests_own(&git.join("objects").join(&name[..2]).join(&name[2..]));
            is_guests || self.journal.is_as_left(file) || hash() == Some(*id)
        };
        new.difference(&old).all(is_safe).then_some(())
    }

    pub fn undo(&mut self, runs: Runs, paths: &[PathBuf], force: bool, copies: &Path) -> Result<Undone> {
        let run = self.first_run(runs, paths);
        let (steps, edited) = self.plan(run, paths, force)?;
        self.sweep(steps.iter().map(|(path, _)| &**path));
        let mut work = Vec::new();
        for (path, wanted) in &steps {
            // The guest may have locked a folder against its owner.
            let now = self.host(path)?;
            if let Some(mode) = now.mode().filter(|mode| is_folder(now) && mode & 0o700 != 0o700) {
                set_mode(&self.journal.folders, path, mode | 0o700)?;
            }
            work.extend((!self.are_same(path, [(*wanted).into(), now])).then(|| (path.clone(), now, *wanted)));
        }
        let held = self.held().filter(|(path, shadow)| shadow.run >= run && is_chosen(path, paths));
        let held: Vec<_> = held
            .map(|(path, shadow)| {
                (path.to_owned(), shadow.object.map_or(Side::Absent, |object| Side::Vault(object, 0o100600)))
            })
            .collect();
        self.keep_copies(
            copies,
            &Vec::from_iter(work.iter().map(|(path, now, _)| (path.clone(), *now)).chain(held.clone())),
        )?;

        let failed = |path: &Path| format!("cannot restore {}", path.display());
        for (path, now, wanted) in work.iter().rev() {
            self.journal.record(&Event::Left(path.into(), Left::Busy))?;
            self.clear(path, *now, *wanted).with_context(|| failed(path))?;
        }
        for (path, _, wanted) in &work {
            self.put_back(path, *wanted).with_context(|| failed(path))?;
        }
        // Only now may the vault let go of its copies.
        self.journal
            .folders
            .0
            .iter()
            .try_for_each(|(_, root)| folders::reopen(root, fs::OFlags::RDONLY).and_then(fs::syncfs))?;
        for (path, wanted) in steps.iter().rev() {
            if let State::Folder { mode } = wanted {
                set_mode(&self.journal.folders, path, *mode).with_context(|| failed(path))?;
            }
            self.journal.forget(path, |version| version.run >= run)?;
            self.journal.after(path);
        }
        // What was added and stays, like git's objects, is no longer this run's to undo.
        let kept = self
            .since(run)
            .filter(|(_, versions)| paths.is_empty() && edited.is_empty() && versions[0].state == State::Absent);
        for path in Vec::from_iter(kept.map(|(path, _)| path.to_owned())) {
            self.journal.forget(&path, |version| version.run >= run)?;
        }
        for (path, _) in &held {
            self.journal.replace_shadow(path, None)?;
        }
        let restored = work
            .iter()
            .filter(|(_, now, wanted)| !is_folder(*now) && !is_folder((*wanted).into()))
            .count()
            .max(work.len().min(1));
        Ok(Undone {
            discarded: held.iter().filter(|(path, _)| !self.host(path).is_ok_and(is_folder)).count(),
            edited,
            restored,
        })
    }

    /// Removes what is there, unless a rename can replace it. A folder stays while anything is in it.
    fn clear(&self, path: &Path, now: Side, wanted: State) -> rustix::io::Result<()> {
        let cleared = match (now, is_folder(now), wanted) {
            (Side::Absent, ..) | (_, true, State::Folder { .. }) | (_, false, State::Kept { .. }) => Ok(()),
            (_, true, _) => self.journal.folders.unlink(path, AtFlags::REMOVEDIR),
            (_, false, _) => self.journal.folders.unlink(path, AtFlags::empty()),
        };
        cleared.or_else(|error| if error == Errno::NOTEMPTY && wanted == State::Absent { Ok(()) } else { Err(error) })
    }

    fn put_back(&self, path: &Path, wanted: State) -> rustix::io::Result<()> {
        let folders = &self.journal.folders;
        match wanted {
            State::Absent => Ok(()),
            State::Folder { .. } => make_folders(folders, path),
            State::Kept { object, mode, .. } => {
                make_folders(folders, path.parent().unwrap_or(path))?;
                land(folders, path, self.journal.vault.open(object)?, mode, None, false)
            }
        }
    }
}
