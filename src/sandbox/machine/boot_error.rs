//! Why a guest did not boot.

use serde::{Deserialize, Serialize};
use std::fmt;

/// After one of these, another backend is worth a try.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BootError {
    pub cause: String,
    /// The end of the guest's console, to follow the cause.
    pub console: String,
    /// The same backend is worth another try too. On a busy host a vCPU now and then loses its timer, and QEMU's
    /// emulation aborts while the guest maps its devices.
    pub is_transient: bool,
}

impl BootError {
    pub fn with_hint(self) -> anyhow::Error {
        sbx_base::error::with_next_step(self, "sbx doctor")
    }
}

impl fmt::Display for BootError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the guest did not boot: {}{}", self.cause, self.console)
    }
}

impl std::error::Error for BootError {}
