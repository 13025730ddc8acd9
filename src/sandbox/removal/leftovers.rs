//! Finds what killed commands left in a sandbox.

use crate::model::sandbox::Sandbox;
use anyhow::{Context as _, Result};
use sbx_workspace::clone::Repository;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

/// A file or a folder. It is no error if it is not there.
pub(crate) fn delete(path: &Path) -> Result<()> {
    let deleted = match path.symlink_metadata() {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        _ => fs::remove_file(path),
    };
    match deleted {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other.with_context(|| format!("cannot delete {}", path.display())),
    }
}

/// Memory that was being saved or deleted, and objects that were being fetched into the user's repositories.
pub(crate) fn leftovers_of(sandbox: &Sandbox) -> Vec<PathBuf> {
    let mut found = Vec::new();
    if !sandbox.is_running() {
        let memory = ["unfinished", "spent"].map(|stage| sandbox.memory().0.with_extension(stage));
        found.extend(memory.into_iter().filter(|path| path.exists()));
    }
    let cloning = sandbox.spec().ok().and_then(|spec| spec.clone);
    for part in cloning.iter().flat_map(|cloning| cloning.parts()) {
        if let Ok(repository) = Repository::open(&part.host) {
            found.extend(repository.abandoned_quarantines());
        }
    }
    found
}
