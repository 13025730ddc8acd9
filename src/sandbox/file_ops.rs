//! The file operations on a sandbox's folder that `std::fs` lacks.

use anyhow::{Context as _, Result};
use sbx_base::error::{Hinted, causes};
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// Opens a file that a sandbox cannot do without, such as a disk or its kernel.
pub fn open_required(path: &Path, writable: bool) -> Result<File> {
    let file = File::options().read(true).write(writable).open(path);
    file.with_context(|| format!("cannot open {}", path.display()))
        .hint("restore it, or remove the sandbox with `sbx rm`")
}

/// Makes the creation, renaming or deletion of `path` durable.
pub fn sync_parent(path: &Path) -> Result<()> {
    Ok(File::open(path.parent().context("it has no folder")?)?.sync_all()?)
}

/// Whether `path` still names the open `file`.
pub fn is_at(file: &File, path: &Path) -> bool {
    match (file.metadata(), path.metadata()) {
        (Ok(opened), Ok(named)) => (opened.dev(), opened.ino()) == (named.dev(), named.ino()),
        _ => false,
    }
}

/// Deletes a file or a folder. It is no error if it is not there.
pub fn delete(path: &Path) -> Result<()> {
    let deleted = match path.symlink_metadata() {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        _ => fs::remove_file(path),
    };
    match deleted {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other.with_context(|| format!("cannot delete {}", path.display())),
    }
}

/// For a clean-up whose failure must not stop its caller.
pub fn delete_or_warn(path: &Path) {
    if let Err(error) = delete(path) {
        tracing::warn!("{}", causes(&error));
    }
}
