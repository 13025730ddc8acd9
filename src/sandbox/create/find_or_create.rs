//! Finds the sandbox that `run` or `create` means, or makes one, and starts it.

use super::ask_trust::{ask_trust, name_what_waits};
use super::for_editor::add_adapter;
use super::moved_folder::follow_moved_folder;
use super::new_sandbox::NewSandbox;
use super::options::CreateOptions;
use super::outdated::offer_recreate;
use super::plan::target::Target;
use super::update::{check_is_meant, update};
use crate::access::agent_auth::Purpose;
use crate::context::Context;
use crate::model::env_vars::Variables;
use crate::model::name::Name;
use crate::model::sandbox::Sandbox;
use crate::model::spec::Spec;
use crate::project::{self, Project};
use crate::{driver, git, removal, setup, shares, snapshot};
use anyhow::{Context as _, Result};
use sbx_base::error::{Report, hinted};
use std::fs::File;
use std::path::Path;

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
        None => start_target(ctx, resolve_target(ctx, with_agent(ctx, flags)?)?, purpose, None),
    }
}

/// If nothing says which sandbox is meant, the agent is that of the current folder's `sbx.toml`.
fn with_agent(ctx: &Context<'_>, flags: CreateOptions) -> Result<CreateOptions> {
    if flags.agent.is_some() || flags.name.as_ref().is_some_and(|name| ctx.store.find(name).is_some()) {
        return Ok(flags);
    }
    let missing = || match &flags.name {
        Some(name) => ctx.store.get(name).map(|_| flags.clone()),
        None => Err(hinted("no agent was named", "`sbx run claude`; or set `agent` in sbx.toml")),
    };
    let file = project::locate(&flags.default_folder().canonicalize()?);
    if flags.untrusted || !Project::load(&file)?.names_agent() {
        return missing();
    }
    // Any agent would do to put the one question, about all that the project asks for.
    let target = resolve_target(ctx, CreateOptions { agent: Some("shell".into()), name: None, ..flags.clone() })?;
    match target.sources.project.widening.agent {
        Some(agent) => Ok(CreateOptions { agent: Some(agent), ..flags }),
        None => Err(hinted(format!("{} names the agent, but is not trusted", file.display()), "sbx trust")),
    }
}

/// Follows a folder that has moved, and offers to trust the project.
fn resolve_target(ctx: &Context<'_>, flags: CreateOptions) -> Result<Target> {
    let resolve = || {
        let mut target = Target::resolve(ctx, flags.clone())?;
        let mut existing = find_existing(ctx, &target)?;
        if existing.is_none() && follow_to_target(ctx, &target)? {
            // The user's trust has come along.
            target = Target::resolve(ctx, flags.clone())?;
            existing = find_existing(ctx, &target)?;
        }
        if let Some(sandbox) = &existing {
            check_is_meant(ctx, sandbox, &sandbox.spec()?, &target)?;
        }
        target.survey(ctx, existing.as_ref())?;
        anyhow::Ok(target)
    };
    let target = resolve()?;
    match &target.project_file {
        Some(file) if ask_trust(ctx, file, &target.sources.project, &target.needs.waiting)? => resolve(),
        _ => Ok(target),
    }
}

/// Relinks the sandbox that would be meant, had its folder not been moved here. Returns whether there was one.
fn follow_to_target(ctx: &Context<'_>, target: &Target) -> Result<bool> {
    let Some(here) = target.shares.first().filter(|_| target.name.is_none() && target.fresh_by().is_none()) else {
        return Ok(false);
    };
    follow_moved_folder(ctx, |spec, folder| is_of_same_kind(spec, target) && folder == Path::new(&here.host))
}

/// `--from`: makes a sandbox of the snapshot, and then treats that as one that the user has named.
fn start_copy_of(ctx: &Context<'_>, saved: &Sandbox, flags: CreateOptions, purpose: Purpose) -> Result<RunningSandbox> {
    if let Some((asked, own)) = ctx.asked_arch.zip(saved.arch().ok()).filter(|(asked, own)| asked != own) {
        return Err(hinted(format!("the snapshot {} is {own}, not {asked}", saved.name), "leave out --arch"));
    }
    let stem = Name::derive("", saved.name.as_str());
    let free_name = (1..).map(|number| stem.with_suffix(number)).find(|name| ctx.store.find(name).is_none());
    let name = flags.name.clone().or(free_name).context("no name is free")?;
    let (sandbox, owner) = snapshot::create_from_copy(ctx, saved, &name, flags.ephemeral, None)?;
    let flags = CreateOptions { name: Some(name), ephemeral: false, ..flags };
    let start = || {
        shares::relink_copy(ctx, &sandbox)?;
        start_target(ctx, resolve_target(ctx, flags)?, purpose, owner)
    };
    start().inspect_err(|_| removal::discard_unstarted(&ctx.store, &sandbox))
}

/// `owner` is given for an ephemeral sandbox that has just been made from a snapshot.
fn start_target(
    ctx: &Context<'_>,
    mut target: Target,
    purpose: Purpose,
    owner: Option<File>,
) -> Result<RunningSandbox> {
    if target.flags.is_for_editor {
        let existing = find_existing(ctx, &target)?;
        add_adapter(ctx, &mut target, existing.as_ref())?;
    }
    if let Some(file) = &target.project_file {
        name_what_waits(ctx, file, &target.sources.project, &target.needs.waiting);
    }
    let (mut running, is_new) = update_or_create(ctx, &target, purpose)?;
    running.owner = running.owner.or(owner);
    let RunningSandbox { sandbox, spec, .. } = &running;
    tracing::debug!("using {}, which {}", sandbox.name, if is_new { "is new" } else { "exists" });
    if is_new && !spec.untrusted {
        warn_if_distrusted(ctx, sandbox, spec);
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
    if !is_new {
        git::report_if_behind(ctx, sandbox);
    } else if spec.is_task && !spec.ephemeral && purpose != Purpose::Create && !target.flags.is_detached {
        ctx.progress.notice(&format!("this task's sandbox is {}", sandbox.name));
    }
    if !spec.ports.is_empty() {
        for (_, port) in driver::published_ports(sandbox)? {
            ctx.progress.notice(&format!("port {} is at {}", port.guest, port.host));
        }
    }
    Ok(running)
}

/// The user may have meant the folder's untrusted sandbox, and forgotten the flag.
fn warn_if_distrusted(ctx: &Context<'_>, new: &Sandbox, spec: &Spec) {
    let is_untrusted = |other: &&Sandbox| other.spec().is_ok_and(|it| it.untrusted && it.subject() == spec.subject());
    if let Some(other) = ctx.store.list().unwrap_or_default().iter().find(is_untrusted) {
        ctx.progress.notice(&format!(
            "{} is a new sandbox without --untrusted, though this folder's {1} has that; `sbx run {1}` goes back to it",
            new.name, other.name
        ));
    }
}

/// Also says whether the sandbox is new.
fn update_or_create(ctx: &Context<'_>, target: &Target, purpose: Purpose) -> Result<(RunningSandbox, bool)> {
    loop {
        // Downloads and builds take minutes, so they come before the lock.
        let prepared = match find_existing(ctx, target)? {
            Some(sandbox) => offer_recreate(ctx, &sandbox, target).map(|()| None)?,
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
        if let Some(flag) = target.fresh_by().filter(|_| found.is_some()) {
            let hint = format!("another --name, or leave out {flag}");
            return Err(hinted(format!("{flag} makes a fresh sandbox, but {name} exists"), hint));
        }
        return Ok(found);
    }
    if target.fresh_by().is_some() {
        return Ok(None);
    }
    let default_name = target.default_name();
    let mut candidates = Vec::new();
    for sandbox in ctx.store.list()? {
        match sandbox.spec() {
            Ok(spec) if is_of_same_kind(&spec, target) && target.has_subject_of(&spec) => {
                candidates.push((spec.created, sandbox))
            }
            // It is most likely the one that is meant, and a new one would hide the damage.
            Err(error) if sandbox.name == default_name && sandbox.folder.exists() => return Err(error),
            _ => {}
        }
    }
    let best = candidates.into_iter().max_by_key(|(created, sandbox)| (sandbox.name == default_name, created.clone()));
    Ok(best.map(|(_, sandbox)| sandbox))
}

fn is_of_same_kind(spec: &Spec, target: &Target) -> bool {
    spec.is_lasting()
        && !spec.is_task
        && spec.agent == target.agent
        && Some(spec.clone.is_some()) == target.clone
        && spec.untrusted == target.is_untrusted
}
