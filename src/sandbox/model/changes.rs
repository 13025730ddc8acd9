//! Opens the record of what a guest has changed in the user's folders.

use super::clone_spec::SOURCE;
use super::folder_ids;
use super::sandbox::Sandbox;
use super::spec::Spec;
use anyhow::Result;
use sbx_workspace::Share;
use sbx_workspace::changes::Changes;

pub fn open(sandbox: &Sandbox) -> Result<Changes> {
    Changes::open(&sandbox.changes_folder(), folder_ids::written_folders(sandbox, &sandbox.spec()?)?, || {
        sandbox.run().is_some()
    })
}

/// The files that were hidden from the guest, in whole or in part, at the last scan.
pub fn hidden_files(sandbox: &Sandbox) -> Result<Vec<String>> {
    let spec = sandbox.spec()?;
    let changes = open(sandbox)?;
    Ok(changes.recorder.rules.scan.masked.iter().map(|path| spec.shorten(path).display().to_string()).collect())
}

pub(crate) fn served_shares(sandbox: &Sandbox, spec: &Spec) -> Result<Vec<Share>> {
    let mut shares = spec.direct_shares();
    if spec.clone.as_ref().is_some_and(|cloning| cloning.address().is_none()) {
        shares.push(Share {
            host: sandbox.source().canonicalize()?.to_string_lossy().into(),
            target: SOURCE.into(),
            read_only: true,
        });
    }
    Ok(shares)
}
