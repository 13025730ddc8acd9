//! `locked.json`: the packages that the project's lock files have named, in versions that the guest did not write.

use super::search::search;
use crate::{PackageName, PackageRules, Unlisted};
use anyhow::Result;
use sbx_base::sync::lock;
use sbx_base::versioned_file::Format;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// A guest that asks for many unknown names has the project searched no more often.
const SEARCH_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Default, Serialize, Deserialize)]
struct Names {
    names: BTreeSet<PackageName>,
}

impl Format for Names {
    const VERSION: u32 = 1;
}

/// What a sandbox shares with its guest, at one moment.
pub struct Workspace {
    /// On the host.
    pub folders: Vec<PathBuf>,
    /// Whether the guest has ever changed this file.
    pub guest_touched: Box<dyn Fn(&Path) -> bool>,
}

pub struct LockedPackages {
    path: PathBuf,
    workspace: Box<dyn Fn() -> Result<Workspace> + Send + Sync>,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    names: BTreeSet<PackageName>,
    searched_at: Option<Instant>,
}

impl LockedPackages {
    /// `path` is that of `locked.json`. `workspace` must read the guest's changes afresh at each call.
    pub fn new(path: PathBuf, workspace: impl Fn() -> Result<Workspace> + Send + Sync + 'static) -> Self {
        Self { path, workspace: Box::new(workspace), known: Mutex::default() }
    }

    /// It may wait for the disk.
    pub fn has(&self, name: &PackageName) -> bool {
        let name = name.folded();
        let mut known = lock(&self.known);
        if !known.names.contains(&name) {
            self.refresh(&mut known);
        }
        known.names.contains(&name)
    }

    /// Reads the lock files before the guest gets to change them, if they matter under `rules`.
    pub fn follow(self: &Arc<Self>, rules: &PackageRules) {
        if rules.unlisted.unwrap_or_default() != Unlisted::Allow {
            let this = self.clone();
            std::thread::spawn(move || this.refresh(&mut lock(&this.known)));
        }
    }

    fn refresh(&self, known: &mut Known) {
        if known.searched_at.is_some_and(|when| when.elapsed() <= SEARCH_INTERVAL) {
            return;
        }
        match self.add_new_names() {
            Ok(names) => known.names = names,
            Err(error) => tracing::warn!("cannot record the packages in the project's lock files: {error:#}"),
        }
        known.searched_at = Some(Instant::now());
    }

    /// Names are only ever added, since the agent's first install rewrites the file that had them.
    fn add_new_names(&self) -> Result<BTreeSet<PackageName>> {
        let mut all = Names::load(&self.path)?.unwrap_or_default();
        let count_before = all.names.len();
        let found = Vec::from_iter((self.workspace)()?.folders.iter().flat_map(|folder| search(folder)));
        // A change is logged before it is made, so the log is read after the files.
        let guest_touched = (self.workspace)()?.guest_touched;
        all.names.extend(found.into_iter().filter(|(path, _)| !guest_touched(path)).flat_map(|(_, names)| names));
        if all.names.len() > count_before {
            all.save(&self.path)?;
        }
        Ok(all.names)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(folder: &Path, guest_touched: fn(&Path) -> bool) -> LockedPackages {
        let folders = vec![folder.to_owned()];
        let workspace = move || Ok(Workspace { folders: folders.clone(), guest_touched: Box::new(guest_touched) });
        LockedPackages::new(folder.join("locked.json"), workspace)
    }

    fn has(record: &LockedPackages, name: &str) -> bool {
        record.has(&name.parse().unwrap())
    }

    #[test]
    fn the_fixture_of_locked_names_opens() {
        let fixtures = sbx_testing::Fixtures::new();
        let names = Names::load(&fixtures.path("home/sandboxes/demo/locked.json")).unwrap().unwrap().names;
        assert_eq!(Vec::from_iter(names.iter().map(ToString::to_string)), ["npm:tiny"]);
    }

    #[test]
    fn a_lock_file_that_the_guest_wrote_does_not_count() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("requirements.txt"), "users\n").unwrap();
        std::fs::write(folder.path().join("requirements-dev.txt"), "guests\n").unwrap();
        let record = record(folder.path(), |path| path.ends_with("requirements-dev.txt"));
        assert!(has(&record, "pypi:users") && !has(&record, "pypi:guests"));
    }

    #[test]
    fn a_name_stays_after_the_guest_has_rewritten_its_lock_file() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("requirements.txt"), "first\n").unwrap();
        assert!(has(&record(folder.path(), |_| false), "pypi:first"));
        std::fs::write(folder.path().join("requirements.txt"), "second\n").unwrap();
        let later = record(folder.path(), |_| true);
        assert!(has(&later, "pypi:first") && !has(&later, "pypi:second"));
    }
}
