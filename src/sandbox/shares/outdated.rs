//! Deals with a running sandbox whose record of changes an older sbx is still writing.

use crate::driver::stop::StopMode;
use crate::model::sandbox::Sandbox;
use crate::model::{changes, jobs};
use crate::{client, driver};
use anyhow::Result;
use sbx_base::error::hinted;
use sbx_base::progress::Progress;
use sbx_workspace::changes::Changes;

/// Opens the record of changes for a command that changes the user's folder.
pub fn changes_to_edit(sandbox: &Sandbox, progress: &dyn Progress) -> Result<Changes> {
    stop_if_outdated(sandbox, progress)?;
    let changes = changes::open(sandbox)?;
    if changes.is_read_only {
        let message = format!("{} was started by an older sbx, and is still at work", sandbox.name);
        return Err(hinted(message, format!("sbx stop {}, and then this again", sandbox.name)));
    }
    Ok(changes)
}

/// The record of changes can be brought to today's format only once an older sbx has stopped writing it.
pub(crate) fn stop_if_outdated(sandbox: &Sandbox, progress: &dyn Progress) -> Result<()> {
    let is_outdated = sandbox.run().is_some() && Changes::is_outdated(&sandbox.changes_folder());
    if is_outdated
        && client::attached(sandbox) == Some(0)
        && jobs::list(sandbox)?.iter().all(|job| job.status.is_some())
    {
        progress.notice(&format!("stopping {}, which an older sbx started", sandbox.name));
        driver::stop(sandbox, StopMode::Graceful)?;
    }
    Ok(())
}
