//! Decides whether a guest may have a package at all, and holds its request while the user is asked.

use std::time::{Duration, Instant};

use super::{MAX_REMEMBERED, RegistryRequest, Stop};
use crate::ApprovalRequest;
use sbx_base::sync::lock;
use sbx_net::Destination;
use sbx_packages::{Package, PackageName, Unlisted, Withheld};

/// pip gives up on a silent server after 15 s. The question stays when the request has been refused.
const PATIENCE: Duration = Duration::from_secs(10);
/// Each asks for its own listing unbidden, to see whether there is a newer one.
const CLIENTS: [&str; 3] = ["npm:npm", "npm:pnpm", "pypi:pip"];

impl RegistryRequest<'_> {
    /// With no `version`, it is for the listing.
    pub(super) async fn admit(&self, name: &PackageName, version: Option<&Package>) -> Result<(), Stop> {
        let (proxy, folded, mut asked) = (&self.session.proxy, name.folded(), None::<Instant>);
        let registry = self.access.registries.of(name.ecosystem.group()).first().and_then(Destination::of_host_url);
        let wanted = ApprovalRequest {
            package: Some(folded.clone()),
            ..ApprovalRequest::host(&registry.unwrap_or(self.session.destination.clone()))
        };
        loop {
            // An answer is in place before its question leaves the queue.
            let (is_waiting, access) = (proxy.log.is_waiting(&wanted), self.session.access());
            access.policy.packages.denial(name).map_or(Ok(()), |denial| Err(Stop::Withheld(denial)))?;
            let unlisted = access.policy.packages.unless_locked(name, version);
            if unlisted == Unlisted::Allow || (version.is_none() && CLIENTS.contains(&&*folded.to_string())) {
                return Ok(());
            } else if proxy.take_pass(&wanted) {
                lock(&self.depot().approved).insert(folded.clone());
            }
            if lock(&self.depot().approved).contains(&folded) || self.is_locked(&folded).await {
                is_waiting.then(|| proxy.log.dismiss(&wanted));
                return Ok(());
            }
            match asked {
                _ if unlisted == Unlisted::Deny => return Err(Stop::Withheld(Withheld::Unlisted)),
                Some(_) if !is_waiting => return Err(Stop::Withheld(Withheld::Unlisted)),
                Some(at) if at.elapsed() > PATIENCE => return Err(Stop::Waiting),
                Some(_) => tokio::time::sleep(Duration::from_millis(200)).await,
                None => {
                    proxy.ask(wanted.clone());
                    asked = Some(Instant::now());
                }
            }
        }
    }

    async fn is_locked(&self, name: &PackageName) -> bool {
        let (Some(is_locked), name) = (self.depot().is_locked.clone(), name.clone()) else { return false };
        tokio::task::spawn_blocking(move || is_locked(&name)).await.unwrap_or(false)
    }
}

impl super::PackageGateway {
    /// A yes to a package is one to what it `needs`. A lock file's word is not: a hijacked release may need anything.
    pub(super) fn approve_needs(&self, rules: &sbx_packages::PackageRules, name: &PackageName, needs: &[PackageName]) {
        let mut approved = lock(&self.approved);
        if (rules.allows(name) || approved.contains(&name.folded())) && approved.len() < MAX_REMEMBERED {
            approved.extend(needs.iter().take(MAX_REMEMBERED).map(PackageName::folded));
        }
    }
}
