//! Finds what killed commands left in a sandbox.

use crate::model::sandbox::Sandbox;

use sbx_workspace::clone::Repository;
use std::path::PathBuf;

/// Memory snapshots that were being saved or deleted, and objects that were being fetched into the user's repositories.
pub(crate) fn leftovers_of(sandbox: &Sandbox) -> Vec<PathBuf> {
    let mut found = Vec::new();
    if !sandbox.is_running() {
        let memory = ["unfinished", "spent"].map(|stage| sandbox.memory_snapshot().0.with_extension(stage));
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
