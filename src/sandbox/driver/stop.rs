//! A command's side of stopping a sandbox.
//!
//! It needs only the supervisor's lock and signals, so it works on a supervisor that hangs.

use crate::machine::boot::POWER_OFF_TIMEOUT;
use crate::model::sandbox::Sandbox;
use anyhow::Result;
use rustix::process::Signal;
use sbx_base::error::hinted;
use sbx_host::process;
use std::time::Duration;

#[derive(Clone, Copy, PartialEq)]
pub enum StopMode {
    /// The guest gets to flush its disk.
    Graceful,
    Force,
}

/// A paused sandbox has flushed its disk, so its memory snapshot is simply dropped.
pub fn stop(sandbox: &Sandbox, stop_mode: StopMode) -> Result<()> {
    end_processes(sandbox, stop_mode)?;
    if stop_mode == StopMode::Graceful { sandbox.memory_snapshot().discard() } else { Ok(()) }
}

fn end_processes(sandbox: &Sandbox, stop_mode: StopMode) -> Result<()> {
    let Some(holder) = sandbox.supervisor() else { return Ok(()) };
    let pid = holder
        .ok_or_else(|| hinted(format!("{} was started from another container", sandbox.name), "stop it there"))?;
    // A supervisor waits for its children, unless it has to be killed.
    let children = sandbox.run().map(|run| [run.pids.vm, run.pids.file_server]).unwrap_or_default();
    let all = Vec::from_iter(children.into_iter().flatten().chain([pid.as_raw_pid() as u32]));
    let steps = [
        (Signal::TERM, POWER_OFF_TIMEOUT + Duration::from_secs(8)),
        (Signal::QUIT, Duration::from_secs(3)),
        (Signal::KILL, POWER_OFF_TIMEOUT),
    ];
    for (signal, timeout) in steps.into_iter().skip(usize::from(stop_mode == StopMode::Force)) {
        // Either fails only if it has just ended, or is not ours to end. The wait tells which.
        let _ = (rustix::process::kill_process(pid, signal), rustix::process::kill_process(pid, Signal::CONT));
        if process::wait_for_all(&all, timeout) && sandbox.supervisor() != Some(holder) {
            return Ok(());
        }
    }
    Err(hinted(format!("the processes of {} do not end", sandbox.name), "check for a disk or network mount that hangs"))
}
