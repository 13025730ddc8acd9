//! `locked.json`: the packages that the project's lock files have named, in versions that the guest did not write.

use crate::model::changes;
use crate::model::sandbox::Sandbox;
use anyhow::Result;
use sbx_base::sync::lock;
use sbx_base::versioned_file::Format;
use sbx_packages::{PackageName, PackageRules, Unlisted, locks};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// A guest that asks for many unknown names has the project searched no more often.
const REST: Duration = Duration::from_secs(2);

#[derive(Default, Serialize, Deserialize)]
struct Names {
    names: BTreeSet<PackageName>,
}

impl Format for Names {
    const VERSION: u32 = 1;
}

pub struct Locked {
    sandbox: Sandbox,
    known: Mutex<(Names, Option<Instant>)>,
}

impl Locked {
    pub fn new(sandbox: Sandbox) -> Self {
        Self { sandbox, known: Mutex::default() }
    }

    fn path(&self) -> PathBuf {
        self.sandbox.folder.join("locked.json")
    }

    /// Names are only ever added, since the agent's first install rewrites the file that had them.
    fn search(&self) -> Result<Names> {
        let (mut all, shares) = (Names::load(&self.path())?.unwrap_or_default(), self.sandbox.spec()?.workspaces);
        let found = Vec::from_iter(shares.iter().flat_map(|share| locks::search(Path::new(&share.host))));
        // The ledger has a change before the file does, so it is read last.
        let (changes, before) = (changes::open(&self.sandbox)?, all.names.len());
        all.names.extend(found.into_iter().filter(|(path, _)| !changes.has_touched(path)).flat_map(|(_, names)| names));
        if all.names.len() > before { all.save(&self.path()).map(|()| all) } else { Ok(all) }
    }

    /// With no `name`, it only searches. It waits for the disk.
    fn look(&self, name: Option<&PackageName>) -> bool {
        let (known, searched) = &mut *lock(&self.known);
        let has = |known: &Names| name.is_some_and(|name| known.names.contains(&name.folded()));
        if !has(known) && searched.is_none_or(|when| when.elapsed() > REST) {
            (*known, *searched) = (self.search().unwrap_or(std::mem::take(known)), Some(Instant::now()));
        }
        has(known)
    }

    pub fn has(&self, name: &PackageName) -> bool {
        self.look(Some(name))
    }

    /// Reads the lock files before the guest gets to change them, if they matter under `rules`.
    pub fn follow(self: &Arc<Self>, rules: &PackageRules) {
        let locked = self.clone();
        rules
            .unlisted
            .filter(|unlisted| *unlisted != Unlisted::Allow)
            .map(|_| std::thread::spawn(move || locked.look(None)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fixture_of_locked_names_opens() {
        let fixtures = sbx_testing::Fixtures::new();
        let names = Names::load(&Locked::new(crate::stored_formats::fixture_sandbox(&fixtures, "demo")).path())
            .unwrap()
            .unwrap()
            .names;
        assert_eq!(Vec::from_iter(names.iter().map(ToString::to_string)), ["npm:tiny"]);
    }
}
