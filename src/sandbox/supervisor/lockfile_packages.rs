//! Tells the package gateway where a sandbox's lock files are, and which of them its guest has written.

use crate::model::changes;
use crate::model::sandbox::Sandbox;
use sbx_packages::lockfiles::{LockedPackages, Workspace};

pub fn of(sandbox: &Sandbox) -> LockedPackages {
    let sandbox = sandbox.clone();
    LockedPackages::new(sandbox.folder.join("locked.json"), move || {
        let folders = sandbox.spec()?.workspaces.into_iter().map(|share| share.host.into()).collect();
        let changes = changes::open(&sandbox)?;
        Ok(Workspace { folders, guest_touched: Box::new(move |path| changes.has_touched(path)) })
    })
}
