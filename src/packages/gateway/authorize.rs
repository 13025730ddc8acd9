//! Decides whether a guest may have a package at all, and holds its request while the user is asked.

use super::request::{NotServed, RegistryRequest};
use crate::{Package, PackageName, Unlisted, Withheld};
use sbx_base::sync::lock;
use std::time::Duration;

/// pip gives up on a silent server after 15 s. The question stays when the request has been refused.
const APPROVAL_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// Each asks for its own listing, to see whether there is a newer version.
const CLIENTS: [&str; 3] = ["npm:npm", "npm:pnpm", "pypi:pip"];

impl RegistryRequest<'_> {
    /// With no `version`, it is for the listing.
    pub async fn authorize(&self, name: &PackageName, version: Option<&Package>) -> Result<(), NotServed> {
        let folded = name.folded();
        let approval = self.egress.approval(&folded);
        let mut has_asked = false;
        loop {
            // An answer is in place before its question leaves the queue, so the queue is read first.
            let is_waiting = approval.is_waiting();
            let current = self.egress.refreshed();
            let rules = current.settings().rules;
            if let Some(denial) = rules.denial(name) {
                return Err(NotServed::Withheld(denial));
            }
            let unlisted = rules.unless_locked(name, version);
            if unlisted == Unlisted::Allow || (version.is_none() && CLIENTS.contains(&&*folded.to_string())) {
                return Ok(());
            }
            if approval.take() {
                lock(&self.gateway.approved).insert(folded.clone());
            }
            if lock(&self.gateway.approved).contains(&folded) || self.is_locked(&folded).await {
                if is_waiting {
                    approval.withdraw();
                }
                return Ok(());
            }
            if unlisted == Unlisted::Deny || (has_asked && !is_waiting) {
                return Err(NotServed::Withheld(Withheld::Unlisted));
            }
            if approval.is_overdue(APPROVAL_TIMEOUT) {
                return Err(NotServed::AwaitingApproval);
            }
            has_asked = true;
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    async fn is_locked(&self, name: &PackageName) -> bool {
        let Some(is_locked) = self.gateway.is_locked.clone() else { return false };
        let name = name.clone();
        tokio::task::spawn_blocking(move || is_locked(&name)).await.unwrap_or(false)
    }
}
