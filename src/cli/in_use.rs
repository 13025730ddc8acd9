//! Keeps a destructive command from interrupting a sandbox that is in use.

use anyhow::Result;
use sbx_base::error::hinted;
use sbx_sandbox::model::jobs;
use sbx_sandbox::{Sandbox, client};

/// Fails, with `hint`, if the sandbox has a detached run in progress or an attached command.
pub fn check_unused(sandbox: &Sandbox, hint: &str) -> Result<()> {
    if jobs::has_detached_run(sandbox) {
        return Err(hinted(format!("{} has a detached run that has not ended", sandbox.name), hint));
    }
    if client::attached(sandbox).is_some_and(|count| count > 0) {
        return Err(hinted(format!("{} is in use", sandbox.name), hint));
    }
    Ok(())
}
