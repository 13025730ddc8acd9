//! Keeps a destructive command from interrupting a sandbox that is in use.

use anyhow::Result;
use sbx_base::error::hinted;
use sbx_sandbox::model::activity::{self, Activity};
use sbx_sandbox::model::jobs;
use sbx_sandbox::{Sandbox, client};

/// Fails, with `hint`, if the sandbox has a detached run in progress or an attached command.
pub fn check_unused(sandbox: &Sandbox, hint: &str) -> Result<()> {
    if jobs::has_detached_run(sandbox) {
        return Err(hinted(format!("{} has a detached run that has not ended", sandbox.name), hint));
    }
    attached_command(sandbox).map_or(Ok(()), |concern| Err(hinted(concern, hint)))
}

/// Says so if a command or a terminal is attached.
pub fn attached_command(sandbox: &Sandbox) -> Option<String> {
    client::attached(sandbox).filter(|count| *count > 0).map(|_| format!("{} is in use", sandbox.name))
}

/// Says so if its agent is in the middle of its work.
pub fn unfinished_agent(sandbox: &Sandbox) -> Option<String> {
    match activity::of(sandbox)? {
        Activity::Working => Some(format!("the agent in {} is still working", sandbox.name)),
        Activity::Waiting => Some(format!("the agent in {} is waiting for you", sandbox.name)),
        Activity::Idle | Activity::Exited => None,
    }
}
