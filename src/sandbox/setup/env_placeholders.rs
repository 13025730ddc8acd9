//! Gives a guest its copy of each imported `.env` file, with placeholders for the keys.

use crate::client;
use crate::context::Context;
use crate::model::changes;
use crate::model::sandbox::Sandbox;
use crate::model::spec::Spec;
use anyhow::Context as _;
use anyhow::Result;
use sbx_secrets::HEADING;
use std::collections::BTreeMap;

/// The sandbox must be running.
pub fn place_env_placeholders(ctx: &Context<'_>, sandbox: &Sandbox, spec: &Spec) -> Result<()> {
    let mut all = BTreeMap::new();
    for folder in
        [&ctx.home.state, &sandbox.folder].into_iter().filter(|_| !spec.untrusted && !spec.is_for_api_caller())
    {
        // The supervisor has reported a store that is broken.
        let Ok(store) = sbx_secrets::Store::open(folder) else { return Ok(()) };
        all.extend(store.stand_ins);
    }
    let mut shared = BTreeMap::new();
    for (file, content) in all {
        match spec.place_of(&file).zip(spec.clone.as_ref()) {
            Some(((place, true), cloning)) => {
                let written = client::run_git_text(
                    sandbox,
                    "stand_in",
                    &cloning.top,
                    &[&place.to_string_lossy(), HEADING, &content],
                );
                written.with_context(|| format!("cannot write {}", place.display()))?;
            }
            _ => shared.extend(spec.place_of(&file).map(|_| (file, content))),
        }
    }
    // Reading the record of changes takes time, which most sandboxes are spared.
    let mark = sandbox.folder.join("stand-ins");
    if !shared.is_empty() || mark.exists() {
        std::fs::write(&mark, "")?;
        let mut changes = changes::open(sandbox)?;
        if !changes.is_read_only {
            changes.recorder.set_placeholders(HEADING, &shared).context("cannot give the guest its .env file")?;
        }
    }
    Ok(())
}
