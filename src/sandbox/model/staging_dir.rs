//! A sandbox, a snapshot or a template in the making. It gets its name by one rename, so of two racing commands one wins.

use super::name::Name;
use super::sandbox::Sandbox;
use super::store::Store;
use crate::file_ops::delete_or_warn;
use crate::file_ops::sync_parent;
use anyhow::Result;
use sbx_base::versioned_file;
use std::fs::File;
use std::path::{Path, PathBuf};

/// It is deleted when it is dropped, or by a later command if this one is killed.
pub struct StagingDir {
    pub sandbox: Sandbox,
    _lock: File,
}

pub(crate) fn create(store: &Store, name: &Name) -> Result<StagingDir> {
    let _against_sweeping = versioned_file::lock_folder(&store.staging_folder, || ())?;
    let folder = store.staging_folder.join(sbx_base::random::hex::<8>()?);
    Ok(StagingDir {
        _lock: versioned_file::lock_folder(&folder, || ())?,
        sandbox: Sandbox { name: name.clone(), folder },
    })
}

impl StagingDir {
    /// `None` if its name is taken in `folder`.
    pub fn publish(self, folder: &Path) -> Result<Option<Sandbox>> {
        sbx_base::home::create_private(folder)?;
        let made = Sandbox { name: self.sandbox.name.clone(), folder: folder.join(self.sandbox.name.as_str()) };
        sbx_host::fs::sync_file_system(File::open(&self.sandbox.folder)?)?;
        match rustix::fs::rename(&self.sandbox.folder, &made.folder) {
            Err(rustix::io::Errno::NOTEMPTY | rustix::io::Errno::EXIST) => Ok(None),
            renamed => {
                renamed?;
                sync_parent(&made.folder)?;
                Ok(Some(made))
            }
        }
    }
}

impl Drop for StagingDir {
    fn drop(&mut self) {
        delete_or_warn(&self.sandbox.folder);
    }
}

/// The staging folders of commands that were killed.
pub(crate) fn abandoned(staging_folder: &Path) -> Vec<PathBuf> {
    let Some(_against_new_ones) = versioned_file::try_lock_folder(staging_folder) else { return Vec::new() };
    let is_free =
        |path: &PathBuf| File::open(path).is_ok_and(|staging| staging.try_lock().is_ok() && staging.unlock().is_ok());
    staging_folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).filter(is_free).collect()
}
