//! What the guest changed, as a list for the user.

use super::ledger::Version;
use super::{Journal, Object, Shadow, ShadowKind, State};
use crate::stored;
use crate::workspace::folders::{self, Folders, kind, reopen};
use crate::workspace::guard::logins;
use crate::workspace::key::normalise;
use anyhow::Result;
use rustix::fs::{FileType, OFlags};
use serde::Serialize;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::{BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// A larger file is not shown.
const MAX_SHOWN: u64 = 1 << 20;

/// One sandbox's changes, locked against other commands.
pub struct Changes {
    pub journal: Journal,
    pub(super) folder: PathBuf,
    _lock: std::fs::File,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Runs {
    Current,
    /// The last that changed anything.
    Latest,
    All,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ChangeKind {
    Added,
    Modified,
    Deleted,
}

#[derive(Clone, Copy)]
pub(super) enum Side {
    Absent,
    /// With its mode.
    Host(u16),
    Vault(Object, u16),
}

pub struct Change {
    pub path: PathBuf,
    pub kind: ChangeKind,
    pub held: bool,
    pub flagged: bool,
    /// Git's own bookkeeping, which undo covers but nobody wants to read.
    pub is_in_git_folder: bool,
    pub(super) sides: [Side; 2],
}

/// One side of a change.
pub struct Content {
    pub mode: u16,
    /// Absent if it is too large, or is no file or link.
    pub bytes: Option<Vec<u8>>,
}

impl Side {
    pub(super) fn mode(self) -> Option<u16> {
        if let Self::Host(mode) | Self::Vault(_, mode) = self { Some(mode) } else { None }
    }

    pub(super) fn is(self, kind: FileType) -> bool {
        self.mode().is_some_and(|mode| FileType::from_raw_mode(mode.into()) == kind)
    }
}

impl From<State> for Side {
    fn from(state: State) -> Self {
        match state {
            State::Absent => Self::Absent,
            State::Folder { mode } => Self::Host(mode),
            State::Kept { object, mode, .. } => Self::Vault(object, mode),
        }
    }
}

impl Changes {
    /// It reaches only `folders`, which are those that the guest can write, whatever the ledger says.
    pub fn open(folder: &Path, folders: Folders) -> Result<Self> {
        let lock = stored::lock_folder(folder, || ())?;
        let mut journal = Journal::new(folders, Journal::files(folder)?)?;
        journal.ledger.is_users = true;
        Ok(Self { journal, folder: folder.into(), _lock: lock })
    }

    pub(super) fn host(&self, path: &Path) -> Result<Side> {
        Ok(self.journal.folders.status(path)?.map_or(Side::Absent, |now| Side::Host(now.stx_mode)))
    }

    pub(super) fn open_side(&self, path: &Path, side: Side) -> rustix::io::Result<OwnedFd> {
        if let Side::Vault(object, _) = side {
            self.journal.vault.open(object)
        } else {
            self.journal.folders.open(path)
        }
    }

    pub(super) fn are_same(&self, path: &Path, sides: [Side; 2]) -> bool {
        let open = |side| self.open_side(path, side);
        match sides[0] {
            first if first.mode() != sides[1].mode() => false,
            first if first.is(FileType::Symlink) => sides
                .map(|side| open(side).and_then(|link| folders::content(link, 0)).ok())
                .windows(2)
                .all(|pair| pair[0] == pair[1]),
            first if first.is(FileType::RegularFile) => {
                match sides.map(|side| open(side).and_then(|file| reopen(file, OFlags::RDONLY)).map(BufReader::new)) {
                    [Ok(a), Ok(b)] => have_same_bytes(a, b).unwrap_or(false),
                    _ => false,
                }
            }
            _ => true,
        }
    }

    pub(super) fn held(&self) -> impl Iterator<Item = (&Path, &Shadow)> {
        self.journal
            .ledger
            .shadows
            .iter()
            .filter(|(_, shadow)| shadow.kind == ShadowKind::Held)
            .map(|(path, shadow)| (&**path, shadow))
    }

    /// Whether nothing would be lost with it: it has no old copy, no held change, and nothing that a command replaced.
    pub fn is_empty(&self) -> bool {
        let has_replaced = self.folder.join("replaced").read_dir().is_ok_and(|mut copies| copies.next().is_some());
        self.journal.ledger.histories.is_empty() && self.held().next().is_none() && !has_replaced
    }

    /// Whether the guest may have made what is at `path`, or moved a folder with that in it.
    pub fn has_touched(&self, path: &Path) -> bool {
        path.ancestors().any(|part| self.journal.ledger.histories.contains_key(part))
    }

    pub fn has_any_at(&self, folder: &Path) -> bool {
        self.since(0)
            .map(|(path, _)| path)
            .chain(self.held().map(|(path, _)| path))
            .any(|path| path.starts_with(folder))
    }

    /// The first run that `runs` takes in, among the changes at or beneath `paths`, or anywhere if there are none.
    pub(super) fn first_run(&self, runs: Runs, paths: &[PathBuf]) -> u64 {
        let ledger = &self.journal.ledger;
        let landed =
            ledger.histories.iter().flat_map(|(path, history)| history.versions.last().map(|last| (&**path, last.run)));
        // A later run that only looked, with `git status` say, does not hide the one that did the work.
        let counts = |path: &Path| {
            is_chosen(path, paths)
                && !(paths.is_empty() && self.journal.rules.git_folder_of(path).is_some() && path.ends_with("index"))
        };
        let latest = landed
            .chain(self.held().map(|(path, shadow)| (path, shadow.run)))
            .filter(|(path, _)| counts(path))
            .map(|(_, run)| run)
            .max();
        match runs {
            Runs::Current => ledger.run,
            Runs::Latest => latest.unwrap_or(ledger.run),
            Runs::All => 0,
        }
    }

    /// Each path that was changed since `run` began, with its versions from then on.
    pub(super) fn since(&self, run: u64) -> impl Iterator<Item = (&Path, &[Version])> {
        let histories =
            self.journal.ledger.histories.iter().filter(|(path, _)| self.journal.folders.root_of(path).is_some());
        histories.filter_map(move |(path, history)| {
            Some((&**path, &history.versions[history.versions.iter().position(|version| version.run >= run)?..]))
        })
    }

    /// In order of path. What is held is listed from whichever run it is.
    pub fn list(&self, runs: Runs) -> Result<Vec<Change>> {
        let mut changes = BTreeMap::new();
        for (path, versions) in self.since(self.first_run(runs, &[])) {
            changes.extend(
                self.change(path, [versions[0].state.into(), self.host(path)?], false).map(|change| (path, change)),
            );
        }
        for (path, shadow) in self.held().filter(|(path, _)| self.journal.folders.root_of(path).is_some()) {
            let ours = shadow.object.map(|object| {
                anyhow::Ok(Side::Vault(object, folders::status(self.journal.vault.open(object)?, "")?.stx_mode))
            });
            let sides = [self.host(path)?, ours.transpose()?.unwrap_or(Side::Absent)];
            // A folder stays for what is in it, and that is listed by itself, if it is not hidden.
            if !sides[0].is(FileType::Directory) || shadow.object.is_some() {
                changes.extend(self.change(path, sides, true).map(|change| (path, change)));
            }
        }
        let mut changes: Vec<Change> = changes.into_values().collect();
        let mut next = None::<PathBuf>;
        changes.reverse();
        changes.retain(|change| {
            let holds_others = next.replace(change.path.clone()).is_some_and(|next| next.starts_with(&change.path));
            !(holds_others
                && change.kind != ChangeKind::Modified
                && change.sides.iter().any(|side| side.is(FileType::Directory)))
        });
        changes.reverse();
        Ok(changes)
    }

    fn change(&self, path: &Path, sides: [Side; 2], held: bool) -> Option<Change> {
        let Journal { rules, folders, .. } = &self.journal;
        let kind = match sides {
            _ if self.are_same(path, sides) => return None,
            [Side::Absent, _] => ChangeKind::Added,
            [_, Side::Absent] => ChangeKind::Deleted,
            _ => ChangeKind::Modified,
        };
        let is_in_git_folder = !held
            && rules
                .git_folder_of(path)
                .is_some_and(|folder| folder != path || sides.iter().any(|side| side.is(FileType::Directory)));
        let leaves = || {
            let target = self.open_side(path, sides[1]).and_then(|link| folders::content(link, 0)).unwrap_or_default();
            let target = path.with_file_name("").join(OsStr::from_bytes(&target));
            folders.root_of(&target.canonicalize().unwrap_or_else(|_| normalise(&target))).is_none()
        };
        let is_unguarded =
            || !rules.survey.settings.guard && rules.guards(folders, path, FileType::RegularFile).is_some();
        let flagged = kind != ChangeKind::Deleted
            && ((!is_in_git_folder
                && (rules.flags(folders, path) || is_unguarded())
                && !(kind == ChangeKind::Added && self.is_worktree_copy(path)))
                || (sides[1].is(FileType::Symlink) && leaves()));
        Some(Change { path: path.into(), kind, held, flagged, is_in_git_folder: is_in_git_folder && !flagged, sides })
    }

    /// Whether this is a new worktree's copy of a file in the share, which is either the user's or flagged itself.
    fn is_worktree_copy(&self, path: &Path) -> bool {
        let folders = &self.journal.folders;
        let is_worktree = |top: &&Path| {
            folders.read(&top.join(".git"), 4096).is_ok() && self.journal.is_guests_own(&top.join(".git"))
        };
        let original = || {
            Some(folders.root_of(path)?.0.join(path.strip_prefix(path.ancestors().skip(1).find(is_worktree)?).ok()?))
        };
        original().is_some_and(|original| {
            original != path
                && folders.read(&original, MAX_SHOWN).is_ok_and(|bytes| folders.read(path, MAX_SHOWN) == Ok(bytes))
        })
    }

    /// Before and after, without what was hidden from the guest.
    pub fn contents(&self, change: &Change) -> [Option<Content>; 2] {
        let Journal { rules, folders, .. } = &self.journal;
        change.sides.map(|side| {
            let is_hidden = matches!(side, Side::Host(_)) && rules.masks(folders, &change.path, false);
            let opened = self
                .open_side(&change.path, side)
                .ok()
                .filter(|found| !is_hidden && folders::status(found, "").is_ok_and(|found| !kind(&found).is_dir()));
            let bytes = opened.and_then(|found| folders::content(found, MAX_SHOWN).ok());
            let has_logins =
                !(change.held && matches!(side, Side::Vault(..))) && rules.has_logins(folders, &change.path);
            Some(Content {
                mode: side.mode()?,
                bytes: bytes.map(|bytes| if has_logins { logins::scrub(&bytes) } else { bytes }),
            })
        })
    }
}

pub fn is_chosen(path: &Path, paths: &[PathBuf]) -> bool {
    paths.is_empty() || paths.iter().any(|chosen| path.starts_with(chosen))
}

fn have_same_bytes(mut a: impl BufRead, mut b: impl BufRead) -> std::io::Result<bool> {
    loop {
        let (first, second) = (a.fill_buf()?, b.fill_buf()?);
        let count = first.len().min(second.len());
        if count == 0 || first[..count] != second[..count] {
            return Ok(first.is_empty() && second.is_empty());
        }
        a.consume(count);
        b.consume(count);
    }
}
