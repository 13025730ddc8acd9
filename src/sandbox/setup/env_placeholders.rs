//! Gives a guest its copy of each imported `.env` file, with placeholders for the keys.

use crate::{Environment, Sandbox, Spec};
use anyhow::{Context, Result};
use sbx_secrets::HEADING;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

impl Spec {
    /// Where the guest has the host's `file`, if it is in one of its folders, and whether that is a clone.
    pub(crate) fn place_of(&self, file: &Path) -> Option<(PathBuf, bool)> {
        let cloned = self
            .clone
            .iter()
            .flat_map(|cloning| cloning.parts())
            .map(|part| (part.host.clone(), part.guest.clone(), true));
        let shared = self.direct_shares().into_iter().map(|share| (share.host.into(), share.target, false));
        shared
            .chain(cloned)
            .find_map(|(host, guest, is_clone)| Some((Path::new(&guest).join(file.strip_prefix(host).ok()?), is_clone)))
    }
}

impl Environment<'_> {
    /// After a start.
    pub fn place_stand_ins(&self, sandbox: &Sandbox, spec: &Spec) -> Result<()> {
        let mut all = BTreeMap::new();
        for folder in
            [&self.home.state, &sandbox.folder].into_iter().filter(|_| !spec.untrusted && !spec.is_for_a_program())
        {
            // The supervisor has reported a store that is broken.
            let Ok(store) = sbx_secrets::Store::open(folder) else { return Ok(()) };
            all.extend(store.stand_ins);
        }
        let mut shared = BTreeMap::new();
        for (file, content) in all {
            match spec.place_of(&file).zip(spec.clone.as_ref()) {
                Some(((place, true), cloning)) => {
                    let written =
                        sandbox.git_text("stand_in", &cloning.top, &[&place.to_string_lossy(), HEADING, &content]);
                    written.with_context(|| format!("cannot write {}", place.display()))?;
                }
                _ => shared.extend(spec.place_of(&file).map(|_| (file, content))),
            }
        }
        // Reading the record of changes takes time, which most sandboxes are spared.
        let mark = sandbox.folder.join("stand-ins");
        if !shared.is_empty() || mark.exists() {
            std::fs::write(&mark, "")?;
            let mut changes = sandbox.changes()?;
            if !changes.is_read_only {
                changes.journal.stand_in(HEADING, &shared).context("cannot give the guest its .env file")?;
            }
        }
        Ok(())
    }
}
