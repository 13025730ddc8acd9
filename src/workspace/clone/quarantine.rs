//! A folder in the user's repository where a guest's objects wait to be checked. Its lock says that it is in use.

use super::Repository;
use anyhow::{Context, Result};
use std::fs::File;
use std::path::{Path, PathBuf};

const PREFIX: &str = "tmp_sbx-";

/// It is deleted when it is dropped, or by a later command if this one is killed.
pub(super) struct Quarantine {
    folder: tempfile::TempDir,
    _lock: File,
}

impl Quarantine {
    pub(super) fn path(&self) -> &Path {
        self.folder.path()
    }
}

/// A guest may have put anything at the path, such as a pipe that would block.
fn open_folder(path: &Path) -> std::io::Result<File> {
    use rustix::fs::{Mode, OFlags};
    Ok(rustix::fs::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?.into())
}

impl Repository {
    /// The folder of objects, locked, so that no quarantine is seen between being made and being locked.
    fn lock_objects(&self) -> std::io::Result<(PathBuf, File)> {
        let path = self.git.common_dir().join("objects");
        let folder = open_folder(&path)?;
        folder.lock()?;
        Ok((path, folder))
    }

    pub(super) fn quarantine(&self) -> Result<Quarantine> {
        let make = || {
            let (objects, _objects_lock) = self.lock_objects()?;
            let folder = tempfile::Builder::new().prefix(PREFIX).tempdir_in(objects)?;
            let lock = open_folder(folder.path())?;
            lock.lock()?;
            std::io::Result::Ok(Quarantine { folder, _lock: lock })
        };
        make().with_context(|| format!("cannot write to {}", self.git.common_dir().display()))
    }

    /// The quarantines of fetches that were killed.
    pub fn abandoned_quarantines(&self) -> Vec<PathBuf> {
        let Ok((objects, _lock)) = self.lock_objects() else { return Vec::new() };
        let entries = objects.read_dir().into_iter().flatten().flatten();
        let ours = entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes()));
        let is_free = |path: &PathBuf| open_folder(path).is_ok_and(|folder| folder.try_lock().is_ok());
        ours.map(|entry| entry.path()).filter(is_free).collect()
    }

    pub fn clear_abandoned_quarantines(&self) {
        for path in self.abandoned_quarantines() {
            // It only takes room, and `sbx df` shows one that stays.
            let _ = std::fs::remove_dir_all(path);
        }
    }
}
