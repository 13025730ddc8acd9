//! `lease.json`: whose a served sandbox is, and when it goes. A fork or a snapshot does not inherit it.

use crate::{Name, Sandbox};
use anyhow::Result;
use sbx_base::time::{HumanDuration, Timestamp};
use sbx_base::versioned_file::Format;
use serde::{Deserialize, Serialize};
use std::path::PathBuf;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lease {
    /// The `--name` of the server that made it.
    pub server: Name,
    pub expires: Timestamp,
}

impl Format for Lease {
    const VERSION: u32 = 1;
}

impl Lease {
    pub fn from_now(server: &Name, ttl: HumanDuration) -> Self {
        Self { server: server.clone(), expires: Timestamp::after(ttl) }
    }
}

impl Sandbox {
    pub(crate) fn lease_path(&self) -> PathBuf {
        self.folder.join("lease.json")
    }

    pub fn lease(&self) -> Result<Option<Lease>> {
        Lease::load(&self.lease_path())
    }

    pub fn set_lease(&self, lease: &Lease) -> Result<()> {
        lease.save(&self.lease_path())
    }

    pub(crate) fn has_expired(&self) -> bool {
        self.lease().is_ok_and(|lease| lease.is_some_and(|lease| lease.expires.has_passed()))
    }
}
