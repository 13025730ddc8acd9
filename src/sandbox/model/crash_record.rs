//! Remembers that a guest stopped without flushing its disk, and why, until its next start has said so.

use crate::Sandbox;
use anyhow::Result;
use std::path::PathBuf;

const SUPERVISOR_LOST: &str = "its supervisor was killed, or the host went down";

impl Sandbox {
    fn unclean_mark(&self) -> PathBuf {
        self.folder.join("stopped-uncleanly")
    }

    /// For when no guest runs. A supervisor that ends in good order takes its `run.json` with it.
    pub(crate) fn last_crash(&self) -> Option<String> {
        if self.is_paused() {
            return None;
        }
        let recorded = std::fs::read_to_string(self.unclean_mark()).ok();
        recorded.or_else(|| self.run_path().exists().then(|| SUPERVISOR_LOST.into()))
    }

    /// The cause, if it is stopped and did not get there cleanly.
    pub fn unclean_stop(&self) -> Option<String> {
        if self.is_running() { None } else { self.last_crash() }
    }

    pub(crate) fn record_crash(&self, cause: &str) -> Result<()> {
        sbx_base::versioned_file::write(&self.unclean_mark(), cause.as_bytes())
    }

    pub(crate) fn forget_crash(&self) -> Result<()> {
        match std::fs::remove_file(self.unclean_mark()) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
            other => Ok(other?),
        }
    }

    pub fn describe_crash(&self, cause: &str) -> String {
        format!(
            "{} did not stop cleanly: {cause}. What it wrote to its own disk in its last seconds may be missing; see {}",
            self.name,
            self.system_log_path().display()
        )
    }
}
