//! `folders.json`: which folder each of a sandbox's host paths stands for. So one that was moved or replaced is noticed.

use super::name::Name;
use super::sandbox::Sandbox;
use super::spec::Spec;
use anyhow::{Context as _, Result};
use sbx_base::error::causes;
use sbx_base::error::hinted;
use sbx_base::text::shell_word;
use sbx_base::versioned_file::Format;
use sbx_workspace::RootedDirs;
use sbx_workspace::location::{self, FolderId, HeldFolder};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

pub(crate) const FILE: &str = "folders.json";

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Records {
    /// By the path under which the ledger has their history. A share that the sandbox no longer has stays here.
    pub shares: BTreeMap<PathBuf, Record>,
    /// The repository that it was cloned from.
    pub source: Option<Record>,
}

impl Format for Records {
    const VERSION: u32 = 1;
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub known: Known,
    /// Where a supervisor saw it go.
    pub last_seen: Option<PathBuf>,
    /// Another folder has taken its place in the sandbox, or `sbx cp` has written to it. What the guest did in it can
    /// still be shown and undone.
    pub is_former: bool,
}

/// What is known of a folder.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Known {
    Id(FolderId),
    /// The sandbox last ran then, before it had these records.
    ExistedAt(SystemTime),
    /// It was replaced, on a file system that cannot tell the two apart.
    Lost,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Writable,
    ReadOnly,
    CloneSource,
}

/// A folder of a sandbox's that is not at its path.
#[derive(Debug)]
pub struct Displaced {
    sandbox: Name,
    pub path: PathBuf,
    pub role: Role,
    /// Something else is at its path.
    pub is_replaced: bool,
    pub moved_to: Option<PathBuf>,
}

impl Record {
    pub fn new(known: Known) -> Self {
        Self { known, last_seen: None, is_former: false }
    }

    pub fn may_be(&self, id: FolderId) -> bool {
        match self.known {
            Known::Id(known) => known.may_be(id),
            Known::ExistedAt(time) => !id.is_born_after(time),
            Known::Lost => false,
        }
    }

    fn open_at(&self, path: &Path) -> Option<OwnedFd> {
        let folder = location::open(path).ok()??;
        self.may_be(FolderId::of(&folder).ok()?).then_some(folder)
    }

    /// The folder, wherever it is now. It was at `path`.
    pub fn find(&self, path: &Path) -> Option<(PathBuf, OwnedFd)> {
        let mut known_places = [path].into_iter().chain(self.last_seen.as_deref());
        known_places.find_map(|place| Some((place.to_owned(), self.open_at(place)?))).or_else(|| match self.known {
            Known::Id(id) => id.search(path, Path::new(".").canonicalize().ok().as_deref()),
            _ => None,
        })
    }

    /// `old`, with the identity of the folder at `path` if it lacks one and that may be the folder.
    fn completed(old: Option<Self>, path: &Path) -> Option<Self> {
        let folder = match &old {
            None => location::open(path).ok().flatten(),
            Some(record @ Self { known: Known::ExistedAt(_), .. }) => record.open_at(path),
            Some(_) => None,
        };
        let id = folder.and_then(|folder| FolderId::lasting(&folder).ok());
        id.map(|id| Self::new(Known::Id(id))).or(old)
    }
}

impl Records {
    fn get(&self, path: &Path, role: Role) -> Option<&Record> {
        if role == Role::CloneSource { self.source.as_ref() } else { self.shares.get(path) }
    }

    fn set(&mut self, path: &Path, role: Role, record: Record) {
        if role == Role::CloneSource {
            self.source = Some(record);
        } else {
            self.shares.insert(path.into(), record);
        }
    }

    fn complete(&mut self, spec: &Spec) {
        for (path, role) in host_folders(spec) {
            if let Some(record) = Record::completed(self.get(&path, role).cloned(), &path) {
                self.set(&path, role, record);
            }
        }
    }
}

/// The working folder or the clone's repository comes first.
pub(crate) fn host_folders(spec: &Spec) -> Vec<(PathBuf, Role)> {
    let source = spec.clone.iter().filter_map(|cloning| cloning.parts().first());
    let role = |read_only| if read_only { Role::ReadOnly } else { Role::Writable };
    let shares = spec.direct_shares().into_iter().map(|share| (share.host.into(), role(share.read_only)));
    source.map(|part| (part.host.clone(), Role::CloneSource)).chain(shares).collect()
}

impl Displaced {
    /// A read-only share has no history, and an editor replaces a file whenever it saves. A clone has its own copy.
    pub fn keeps_from_starting(&self) -> bool {
        self.role == Role::Writable || (self.role == Role::ReadOnly && !self.is_replaced)
    }

    pub fn next_step(&self) -> String {
        let relink = |folder: &Path| format!("`sbx relink {} {}`", self.sandbox, shell_word(folder.display()));
        match (self.is_replaced, &self.moved_to) {
            (true, Some(new)) => {
                format!("{} to use the new folder, or {} to follow the old one", relink(&self.path), relink(new))
            }
            (true, None) => format!("{} to use the new folder", relink(&self.path)),
            (false, Some(new)) => format!("{}, or move it back", relink(new)),
            (false, None) => format!("put it back, or say where it is with `sbx relink {} FOLDER`", self.sandbox),
        }
    }

    pub fn error(&self) -> anyhow::Error {
        hinted(self, self.next_step())
    }
}

impl std::fmt::Display for Displaced {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let what = if self.role == Role::CloneSource { "repository" } else { "folder" };
        write!(f, "the {what} of {}, {}, ", self.sandbox, self.path.display())?;
        match (self.is_replaced, &self.moved_to) {
            (true, Some(new)) => write!(f, "was moved to {}, and another has taken its place", new.display()),
            (true, None) => write!(f, "was replaced by another"),
            (false, Some(new)) => write!(f, "was moved to {}", new.display()),
            (false, None) => write!(f, "is gone"),
        }
    }
}

/// The records, and the file that is locked while they change.
pub(crate) fn records_paths(sandbox: &Sandbox) -> [PathBuf; 2] {
    [FILE, "folders.lock"].map(|name| sandbox.folder.join(name))
}

pub(crate) fn lock_records(sandbox: &Sandbox) -> Result<File> {
    let [_, path] = records_paths(sandbox);
    let locked = File::create(&path).and_then(|file| file.lock().map(|()| file));
    locked.with_context(|| format!("cannot lock {}", path.display()))
}

fn load_records(sandbox: &Sandbox) -> Result<Records> {
    if let Some(records) = Records::load(&sandbox.folder.join(FILE))? {
        return Ok(records);
    }
    let mut records = Records::default();
    let last_written = if sandbox.run().is_some() { sandbox.run_path() } else { sandbox.disk() };
    if sandbox.changes_folder().exists()
        && let Ok(last_ran) = last_written.metadata().and_then(|found| found.modified())
    {
        for (path, role) in host_folders(&sandbox.spec()?) {
            records.set(&path, role, Record::new(Known::ExistedAt(last_ran)));
        }
    }
    Ok(records)
}

fn change_records(sandbox: &Sandbox, change: impl FnOnce(&mut Records)) -> Result<()> {
    let _lock = lock_records(sandbox)?;
    let mut records = load_records(sandbox)?;
    change(&mut records);
    records.save(&sandbox.folder.join(FILE))
}

/// A path that has no record yet stands for the folder that is there now.
pub(crate) fn records(sandbox: &Sandbox, spec: &Spec) -> Result<Records> {
    // A relink that is under way holds the lock.
    if sandbox.relink_staging_dir().exists()
        && lock_records(sandbox).map(|_lock| sandbox.relink_staging_dir().exists())?
    {
        let message = format!("a relink of {} was interrupted", sandbox.name);
        return Err(hinted(message, format!("`sbx relink {} .` finishes it", sandbox.name)));
    }
    let stored = load_records(sandbox)?;
    let mut records = stored.clone();
    records.complete(spec);
    if records != stored {
        // A full disk must not keep anyone from looking or removing. The next command tries again.
        if let Err(error) = change_records(sandbox, |records| records.complete(spec)) {
            tracing::warn!("cannot save the folder records of {}: {}", sandbox.name, causes(&error));
        }
    }
    Ok(records)
}

pub fn displaced(sandbox: &Sandbox, spec: &Spec) -> Result<Vec<Displaced>> {
    let records = records(sandbox, spec)?;
    let mut all = Vec::new();
    for (path, role) in host_folders(spec) {
        let record = records.get(&path, role);
        // Whoever opens it next reports why that cannot be done.
        let Ok(there) = location::open(&path) else { continue };
        if there.is_some() && record.is_none_or(|record| record.open_at(&path).is_some()) {
            continue;
        }
        let moved_to = record.and_then(|record| record.find(&path)).map(|(place, _)| place);
        all.push(Displaced { sandbox: sandbox.name.clone(), path, role, is_replaced: there.is_some(), moved_to });
    }
    Ok(all)
}

/// Fails if the guest would work in another folder than the one that it had.
pub fn check_shares(sandbox: &Sandbox, spec: &Spec) -> Result<()> {
    displaced(sandbox, spec)?.iter().find(|it| it.keeps_from_starting()).map_or(Ok(()), |it| Err(it.error()))
}

/// Fails unless the repository that it was cloned from is still at its path.
pub(crate) fn check_source(sandbox: &Sandbox, spec: &Spec) -> Result<()> {
    displaced(sandbox, spec)?.iter().find(|it| it.role == Role::CloneSource).map_or(Ok(()), |it| Err(it.error()))
}

/// The folders that the guest could write, each under the name that the ledger has for it, and wherever it is now.
/// One that cannot be found is left out, whatever has taken its path.
pub(crate) fn written_folders(sandbox: &Sandbox, spec: &Spec) -> Result<RootedDirs> {
    let current = host_folders(spec);
    let is_written = |path: &PathBuf, record: &Record| {
        let share = current.iter().find(|(known, role)| known == path && *role != Role::CloneSource);
        share.map_or(record.is_former, |(_, role)| *role == Role::Writable)
    };
    let written = records(sandbox, spec)?.shares.into_iter().filter(|(path, record)| is_written(path, record));
    Ok(RootedDirs(written.filter_map(|(path, record)| record.find(&path).map(|(_, folder)| (path, folder))).collect()))
}

/// Lets the sandbox's history reach a folder that is no share of its, since something was copied there.
pub(crate) fn add_written_folder(sandbox: &Sandbox, path: &Path) -> Result<()> {
    let folder = location::open(path)?.ok_or(rustix::io::Errno::NOENT)?;
    let record = Record { is_former: true, ..Record::new(Known::Id(FolderId::lasting(&folder)?)) };
    change_records(sandbox, |records| _ = records.shares.insert(path.into(), record))
}

/// For a supervisor, which has seen the folder leave its path.
pub(crate) fn note_move(sandbox: &Sandbox, folder: &HeldFolder, role: Role) -> Result<()> {
    change_records(sandbox, |records| {
        let Some(mut record) = records.get(&folder.path, role).cloned() else { return };
        let is_vague = !matches!(record.known, Known::Id(id) if id.is_surely(id));
        if role == Role::Writable && is_vague && record.open_at(&folder.path).is_some() && folder.has_left() {
            record.known = Known::Lost;
        }
        record.last_seen = folder.current_path();
        records.set(&folder.path, role, record);
    })
}

#[cfg(test)]
mod tests;
