//! Remembers that a guest stopped without flushing its disk, and why, until its next start has said so.

use super::sandbox::Sandbox;
use crate::file_ops::delete;
use anyhow::Result;
use std::path::PathBuf;

const SUPERVISOR_LOST: &str = "its supervisor was killed, or the host went down";

fn unclean_mark(sandbox: &Sandbox) -> PathBuf {
    sandbox.folder.join("stopped-uncleanly")
}

/// The cause of the last unclean stop, for when no guest runs. A supervisor that ends in good order takes its `run.json` with it.
pub(crate) fn last_crash(sandbox: &Sandbox) -> Option<String> {
    if sandbox.is_paused() {
        return None;
    }
    let recorded = std::fs::read_to_string(unclean_mark(sandbox)).ok();
    recorded.or_else(|| sandbox.run_path().exists().then(|| SUPERVISOR_LOST.into()))
}

/// The cause, if the sandbox is stopped and did not get there cleanly.
pub fn unclean_stop(sandbox: &Sandbox) -> Option<String> {
    if sandbox.is_running() { None } else { last_crash(sandbox) }
}

pub(crate) fn record(sandbox: &Sandbox, cause: &str) -> Result<()> {
    sbx_base::versioned_file::write(&unclean_mark(sandbox), cause.as_bytes())
}

pub(crate) fn forget(sandbox: &Sandbox) -> Result<()> {
    delete(&unclean_mark(sandbox))
}

pub fn describe(sandbox: &Sandbox, cause: &str) -> String {
    format!(
        "{0} did not stop cleanly: {cause}. What it wrote to its own disk in its last seconds may be missing; see `sbx logs {0} --system`",
        sandbox.name
    )
}
