//! The values that completion offers.

use anyhow::Result;
use sbx_base::progress::Silent;
use sbx_kit::Kit;
use sbx_policy::Target;
use sbx_sandbox::{Context, Sandbox, access, client, create};
use std::collections::BTreeSet;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Sandbox,
    Removed,
    Snapshot,
    Template,
    /// Or a sandbox, which `run` takes too.
    Agent,
    Mixin,
    Kit,
    /// One that waits for approval.
    WaitingHost,
    /// Or one that has a rule.
    Host,
    /// Or a group.
    Rule,
}

fn names(sandboxes: Vec<Sandbox>) -> Vec<String> {
    sandboxes.into_iter().map(|sandbox| sandbox.name.to_string()).collect()
}

fn context() -> Result<Context<'static>> {
    Context::load(crate::env(), &Silent)
}

fn approved_kits() -> Result<Vec<String>> {
    Ok(context()?.pins().list()?.into_iter().map(|origin| origin.reference.to_string()).collect())
}

fn waiting_hosts() -> Result<Vec<String>> {
    let ctx = context()?;
    let approvals = ctx.store.list()?.into_iter().flat_map(|sandbox| client::approvals(&ctx, &sandbox)).flatten();
    Ok(approvals.map(|approval| approval.waiting.wanted.destination.host.to_string()).collect())
}

fn hosts_with_rules() -> Result<Vec<String>> {
    let ctx = context()?;
    let of_sandboxes = ctx.store.list()?.into_iter().flat_map(|sandbox| access::policy_of(&ctx, &sandbox));
    let of_new = create::policy_of_new(&ctx, ctx.env.current_dir.as_deref());
    let policies = Vec::from_iter(of_sandboxes.map(|(policy, _)| policy).chain(of_new));
    Ok(policies.iter().flat_map(|policy| policy.rules()).map(|rule| rule.hosts.to_string()).collect())
}

/// In order. What cannot be read is left out, since completion has no place for an error.
pub fn of(kind: Kind) -> BTreeSet<String> {
    let sandboxes = || Ok(names(crate::store()?.list()?));
    let built_in =
        |is_wanted: fn(&str) -> bool| Ok(Kit::names().filter(|name| is_wanted(name)).map(Into::into).collect());
    let groups = || Ok(Target::groups().map(|group| group.to_string()).collect());
    let removed = || Ok(names(crate::store()?.trashed()?.into_iter().map(|entry| entry.sandbox).collect()));
    let sources: Vec<Result<Vec<String>>> = match kind {
        Kind::Sandbox => vec![sandboxes()],
        Kind::Removed => vec![removed()],
        Kind::Snapshot => vec![context().and_then(|ctx| ctx.snapshots.list()).map(names)],
        Kind::Template => vec![context().and_then(|ctx| ctx.templates.list()).map(names)],
        Kind::Agent => vec![built_in(|name| Kit::agents().any(|agent| agent == name)), sandboxes()],
        Kind::Mixin => vec![built_in(|name| Kit::agents().all(|agent| agent != name)), approved_kits()],
        Kind::Kit => vec![built_in(|_| true), approved_kits()],
        Kind::WaitingHost => vec![waiting_hosts()],
        Kind::Host => vec![waiting_hosts(), hosts_with_rules()],
        Kind::Rule => vec![waiting_hosts(), hosts_with_rules(), groups()],
    };
    sources.into_iter().flatten().flatten().collect()
}
