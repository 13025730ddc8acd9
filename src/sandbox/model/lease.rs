//! `lease.json`: whose a served sandbox is, and when it goes. A fork or a snapshot does not inherit it.

use super::name::Name;
use super::sandbox::Sandbox;
use anyhow::Result;
use sbx_base::time::{HumanDuration, Timestamp};
use sbx_base::versioned_file::Format;
use serde::{Deserialize, Serialize};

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

pub fn load(sandbox: &Sandbox) -> Result<Option<Lease>> {
    Lease::load(&sandbox.lease_path())
}

pub fn save(sandbox: &Sandbox, lease: &Lease) -> Result<()> {
    lease.save(&sandbox.lease_path())
}

pub(crate) fn has_expired(sandbox: &Sandbox) -> bool {
    load(sandbox).is_ok_and(|lease| lease.is_some_and(|lease| lease.expires.has_passed()))
}
