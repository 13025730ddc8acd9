//! Pauses a running sandbox.

use crate::client;
use crate::machine::boot::POWER_OFF_TIMEOUT;
use crate::model::sandbox::Sandbox;
use crate::model::unreachable::Unreachable;
use crate::rpc::Call;
use anyhow::Result;
use sbx_base::error::hinted;
use sbx_base::runtime::block_on;
use sbx_host::process::{self, POLL, wait_until};

/// Cuts off the commands that are attached.
pub fn pause(sandbox: &Sandbox) -> Result<()> {
    pause_by(sandbox, || Call::Pause)
}

/// Fails if a command is attached.
pub fn pause_if_unused(sandbox: &Sandbox) -> Result<()> {
    pause_by(sandbox, || Call::PauseIfUnused)
}

fn pause_by(sandbox: &Sandbox, call: fn() -> Call) -> Result<()> {
    loop {
        let Some(holder) = sandbox.supervisor() else {
            if sandbox.is_paused() {
                return Ok(());
            }
            return Err(hinted(format!("{} is not running", sandbox.name), format!("sbx start {}", sandbox.name)));
        };
        match block_on(client::call(sandbox, call())) {
            Ok((status, _)) => status?,
            Err(error) if error.is::<Unreachable>() => {
                std::thread::sleep(POLL);
                continue;
            }
            Err(error) => return Err(error),
        };
        // It is saved. Another command may resume it at once, so its state no longer tells.
        wait_until(POWER_OFF_TIMEOUT, || match holder {
            Some(pid) => process::has_ended(pid.as_raw_pid() as u32),
            None => !sandbox.is_running(),
        });
        return Ok(());
    }
}
