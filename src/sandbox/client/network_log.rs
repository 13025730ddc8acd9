//! Reads what a sandbox was allowed and refused on the network.

use super::connection::attached;
use crate::access;
use crate::context::Context;
use crate::model::name::Name;
use crate::model::sandbox::Sandbox;
use crate::model::store::Store;
use anyhow::Result;
use sbx_base::versioned_file::Format;
use sbx_net::Destination;
use sbx_packages::LinkGrants;
use sbx_policy::{Policy, Verdict};
use sbx_proxy::{Cause, Summary, Tally};
use std::collections::BTreeSet;

/// What the sandbox of this name asked for, or else the last one that had the name.
pub fn read_network_log(store: &Store, name: &Name) -> Result<Summary> {
    if store.find(name).is_none()
        && let Some(kept) = Summary::load(&store.logs.join(format!("{name}.json")))?
    {
        return Ok(kept);
    }
    let sandbox = store.get(name)?;
    // Asking makes a running one write out its latest.
    attached(&sandbox);
    Ok(Summary::load(&sandbox.log_path())?.unwrap_or_default())
}

/// The services that responded to their key with 401 in the last run, and have not taken it since.
pub fn rejected_keys(sandbox: &Sandbox) -> Vec<String> {
    // A log that does not load is reported by the commands that show it.
    let log = Summary::load(&sandbox.log_path()).ok().flatten().unwrap_or_default();
    Vec::from_iter(log.rejected_keys)
}

/// The hosts, packages and MCP servers that were refused since then, in RFC 3339, without those that are noise, and those
/// that the user has since allowed or answered.
pub fn still_blocked(ctx: &Context<'_>, sandbox: &Sandbox, since: &str) -> Result<Vec<String>> {
    let log = read_network_log(&ctx.store, &sandbox.name)?;
    // The sandbox may have been removed, or its settings broken. Then no rule counts as new.
    let policy = access::policy_of(ctx, sandbox).map(|(policy, _)| policy).ok();
    Ok(blocked_since(&log, policy.as_ref(), since))
}

fn blocked_since(log: &Summary, policy: Option<&Policy>, since: &str) -> Vec<String> {
    let is_recent = |time: &str| time >= since;
    let waiting = log.waiting.iter().filter(|row| is_recent(&row.last_seen.to_string()));
    let (open, settled): (Vec<_>, Vec<_>) = waiting.partition(|row| policy.is_none_or(|policy| row.is_open(policy)));
    let answered = log.answered.iter().filter(|it| is_recent(&it.at.to_string())).map(|it| it.subject.clone());
    let answered = BTreeSet::from_iter(answered.chain(settled.iter().map(|row| row.wanted.subject())));
    let is_allowed = |row: &Tally| {
        let Some((policy, host)) = policy.filter(|_| row.port != 0).zip(row.host.parse().ok()) else { return false };
        matches!(policy.decide(&Destination { host, port: row.port }, &LinkGrants::default()), Verdict::Allowed(_))
    };
    let stands = |row: &&Tally| match row.cause {
        Cause::Noise => false,
        Cause::Rules => !answered.contains(&row.host) && !is_allowed(row),
        Cause::Other => true,
    };
    let refused = log.blocked.iter().filter(|row| is_recent(&row.last_seen)).filter(stands).map(|row| row.host.clone());
    Vec::from_iter(BTreeSet::from_iter(refused.chain(open.iter().map(|row| row.wanted.subject()))))
}

#[cfg(test)]
mod tests {
    use super::*;
    use sbx_policy::{Effect, Entry};
    use serde_json::json;

    const BEFORE: &str = "2026-01-01T00:00:00Z";
    const START: &str = "2026-01-02T00:00:00Z";

    #[test]
    fn what_is_old_noise_answered_or_allowed_is_not_blocked_any_more() {
        let row = |host: &str, cause: &str, at: &str| json!({ "host": host, "port": 443, "reason": "", "cause": cause, "count": 1, "first_seen": at, "last_seen": at });
        let queued = |to: &str| json!({ "destination": to, "count": 1, "last_seen": START });
        let log = json!({
            "allowed": [],
            "blocked": [
                row("old.test", "rules", BEFORE),
                row("noise.test", "noise", START),
                row("answered.test", "rules", START),
                row("allowed.test", "rules", START),
                row("asked-again.test", "rules", START),
                row("denied-earlier.test", "rules", START),
                row("private.test", "other", START),
            ],
            "waiting": [queued("allowed.test:443"), queued("asked-again.test:443"), queued("held.test:443")],
            "answered": [
                { "subject": "answered.test", "at": START },
                { "subject": "asked-again.test", "at": START },
                { "subject": "denied-earlier.test", "at": BEFORE },
            ],
        });
        let allow = |host: &str| Entry::new(Effect::Allow, host.parse().unwrap()).rules("test", &|_| Vec::new());
        let policy = Policy::new(["allowed.test", "private.test"].into_iter().flat_map(allow));
        assert_eq!(
            blocked_since(&serde_json::from_value(log).unwrap(), Some(&policy), START),
            ["asked-again.test", "denied-earlier.test", "held.test", "private.test"]
        );
    }
}
