//! Finds the sandbox that `run` or `create` means, or makes one, and starts it.

use super::new_sandbox::NewSandbox;
use super::options::CreateOptions;
use super::plan::target::Target;
use super::update::update;
use crate::access::agent_auth::Purpose;
use crate::context::Context;
use crate::model::env_vars::Variables;
use crate::model::name::Name;
use crate::model::sandbox::Sandbox;
use crate::model::spec::Spec;
use crate::{driver, removal, setup, shares, snapshot};
use anyhow::{Context as _, Result};
use sbx_base::error::{Report, hinted};
use std::fs::File;

pub struct RunningSandbox {
    pub sandbox: Sandbox,
    pub spec: Spec,
    /// Login tokens, for the agent's process only.
    pub tokens: Variables,
    /// Present if this process made an ephemeral sandbox, which then lasts at least as long as this does.
    pub owner: Option<File>,
}

/// Checks all that can be checked before anything is downloaded, made or booted.
pub fn find_or_create(ctx: &Context<'_>, flags: CreateOptions, purpose: Purpose) -> Result<RunningSandbox> {
    removal::sweep(&ctx.store);
    match &flags.snapshot {
        Some(name) => start_copy_of(ctx, &ctx.snapshots.get(name)?, flags, purpose),
        None => start_target(ctx, &Target::resolve(ctx, flags)?, purpose, None),
    }
}

/// `--from`: makes a sandbox of the snapshot, and then treats that as one that the user has named.
fn start_copy_of(ctx: &Context<'_>, saved: &Sandbox, flags: CreateOptions, purpose: Purpose) -> Result<RunningSandbox> {
    let stem = Name::derive("", saved.name.as_str());
    let free_name = (1..).map(|number| stem.with_suffix(number)).find(|name| ctx.store.find(name).is_none());
    let name = flags.name.clone().or(free_name).context("no name is free")?;
    let (sandbox, owner) = snapshot::create_from_copy(ctx, saved, &name, flags.ephemeral, None)?;
    let flags = CreateOptions { name: Some(name), ephemeral: false, ..flags };
    let start = || {
        shares::relink_copy(ctx, &sandbox)?;
        start_target(ctx, &Target::resolve(ctx, flags)?, purpose, owner)
    };
    start().inspect_err(|_| removal::discard_unstarted(&ctx.store, &sandbox))
}

/// `owner` is given for an ephemeral sandbox that has just been made from a snapshot.
fn start_target(ctx: &Context<'_>, target: &Target, purpose: Purpose, owner: Option<File>) -> Result<RunningSandbox> {
    let (mut running, is_new) = update_or_create(ctx, target, purpose)?;
    running.owner = running.owner.or(owner);
    let RunningSandbox { sandbox, spec, .. } = &running;
    tracing::debug!("using {}, which {}", sandbox.name, if is_new { "is new" } else { "exists" });
    if is_new {
        shares::point_out_predecessors(ctx, spec);
    }
    shares::stop_if_outdated(sandbox, ctx.progress)?;
    let follow_owner = running.owner.is_some() && purpose != Purpose::Create;
    if let Err(error) = driver::start_with(ctx, sandbox, driver::StartOptions { follow_owner, kits: Some(&spec.kits) })
    {
        if is_new {
            removal::discard_unstarted(&ctx.store, sandbox);
        }
        return Err(error);
    }
    driver::restart_for(ctx, sandbox, || shares::begin_run(ctx, sandbox, spec))?;
    if let Err(error) = driver::restart_for(ctx, sandbox, || setup::copy_dotfiles(ctx, sandbox, spec)) {
        let Report { message, hint } = Report::from(&error);
        let hint = hint.map(|hint| format!("; try {hint}")).unwrap_or_default();
        ctx.progress.notice(&format!("your personal files were not copied: {message}{hint}"));
    }
    if !spec.ports.is_empty() {
        for (_, port) in driver::published_ports(sandbox)? {
            ctx.progress.notice(&format!("port {} is at {}", port.guest, port.host));
        }
    }
    if let Some(file) = &spec.project
        && let Some(waiting) = sbx_base::text::some_of(target.project_of(ctx, spec)?.waiting.clone(), 8)
    {
        ctx.progress.notice(&format!("until you run `sbx trust`, this is ignored in {}: {waiting}", file.display()));
    }
    Ok(running)
}

/// Also says whether the sandbox is new.
fn update_or_create(ctx: &Context<'_>, target: &Target, purpose: Purpose) -> Result<(RunningSandbox, bool)> {
    loop {
        // Downloads and builds take minutes, so they come before the lock.
        let prepared = match find_existing(ctx, target)? {
            Some(_) => None,
            None => Some(NewSandbox::prepare(ctx, target, purpose)?),
        };
        let locked = ctx.store.lock()?;
        // Another command may have made or removed it meanwhile.
        if let Some(sandbox) = find_existing(ctx, target)? {
            let (spec, tokens) = update(ctx, &sandbox, target, purpose)?;
            return Ok((RunningSandbox { sandbox, spec, tokens, owner: None }, false));
        }
        if let Some(new) = prepared {
            let (sandbox, owner) = new.add_to_store(ctx, &locked, target)?;
            return Ok((RunningSandbox { sandbox, spec: new.plan.spec, tokens: new.tokens, owner }, true));
        }
    }
}

fn find_existing(ctx: &Context<'_>, target: &Target) -> Result<Option<Sandbox>> {
    if let Some(name) = &target.name {
        let found = ctx.store.find(name);
        if found.is_some() && target.is_ephemeral {
            return Err(hinted(format!("--rm makes a fresh sandbox, but {name} exists"), "another --name"));
        }
        return Ok(found);
    }
    if target.is_ephemeral {
        return Ok(None);
    }
    let default_name = target.default_name();
    let mut candidates = Vec::new();
    for sandbox in ctx.store.list()? {
        match sandbox.spec() {
            Ok(spec) if is_reusable_for(&spec, target) => candidates.push((spec.created, sandbox)),
            // It is most likely the one that is meant, and a new one would hide the damage.
            Err(error) if sandbox.name == default_name && sandbox.folder.exists() => return Err(error),
            _ => {}
        }
    }
    let best = candidates.into_iter().max_by_key(|(created, sandbox)| (sandbox.name == default_name, created.clone()));
    Ok(best.map(|(_, sandbox)| sandbox))
}

fn is_reusable_for(spec: &Spec, target: &Target) -> bool {
    !spec.ephemeral
        && !spec.is_for_api_caller()
        && spec.agent == target.agent
        && Some(spec.clone.is_some()) == target.clone
        && spec.untrusted == target.is_untrusted
        && target.has_subject_of(spec)
}
