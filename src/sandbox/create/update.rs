//! Applies the flags of a `run` or `create` to a sandbox that exists. Every one takes effect, or none does.

use super::options::CreateOptions;
use super::plan::apply_flags;
use super::plan::target::Target;
use crate::access::agent_auth::Purpose;
use crate::context::Context;
use crate::model::env_vars::Variables;
use crate::model::sandbox::Sandbox;
use crate::model::spec::Spec;
use crate::model::{disk, folder_ids};
use crate::{access, shares};
use anyhow::Result;
use sbx_audit::{Event, Kind};
use sbx_base::error::hinted;
use sbx_base::versioned_file::Format;
use sbx_policy::PolicyFile;
use sbx_workspace::Share;
use sbx_workspace::guard::Settings;

/// Returns the new spec, and the agent's login tokens.
pub(super) fn update(
    ctx: &Context<'_>,
    sandbox: &Sandbox,
    target: &Target,
    purpose: Purpose,
) -> Result<(Spec, Variables)> {
    let flags = &target.flags;
    let name = &sandbox.name;
    let old = sandbox.spec()?;
    check_is_meant(ctx, sandbox, &old, target)?;

    let mut spec = Spec { backend: ctx.backend.unwrap_or(old.backend), ..old.clone() };
    if !flags.paths.is_empty() {
        spec.workspaces = target.shares.clone();
    }
    apply_flags(ctx, target, &mut spec)?;
    check_needs_no_boot(ctx, sandbox, &old, &spec, flags)?;
    folder_ids::check_shares(sandbox, &spec)?;
    if let Some(denied) = flags.denied_by(&PolicyFile::load(&sandbox.policy_path())?.entries) {
        let hint = format!("sbx policy rm network --resource '{denied}' --sandbox {name}");
        return Err(hinted(format!("{name} has a rule that denies {denied}, and a deny always wins"), hint));
    }
    access::choose_model_server(ctx, &mut spec, &flags.model, flags.auth)?;
    let tokens = access::resolve_auth(ctx, &mut spec, Some(sandbox), flags.auth, purpose)?;
    access::name_services(&mut spec, &flags.rules.entries);
    if spec.workspaces != old.workspaces {
        ctx.progress.notice(&format!("{name} now shares {}, instead of {}", paths(&spec), paths(&old)));
        shares::update_outer_git(ctx, &mut spec, Some(&old));
    } else if !target.shares.is_empty() && target.shares != spec.workspaces {
        ctx.progress.notice(&format!("{name} still shares {}; name the paths to change that", paths(&spec)));
    }
    if flags.include_changes {
        ctx.progress.notice(&format!(
            "{name} has its clone already, so changes since it was made are not brought; commit them, and pull"
        ));
    }
    let disk_size = flags.disk.unwrap_or(disk::size(sandbox));
    access::check_org_policy(ctx, Some(name), &spec, disk_size, sandbox.run().map(|run| run.backend))?;

    if let Some(size) = flags.disk {
        disk::grow(sandbox, size)?;
    }
    // Rules first: if the rest fails, a deny is in force before any new host or key is.
    flags.rules.merge_into(&sandbox.policy_path())?;
    if spec != old {
        spec.save(&sandbox.spec_path())?;
        ctx.store.note(name, Event::new(Kind::Lifecycle, "change").with("settings", spec.settings()));
    }
    Ok((spec, tokens))
}

fn paths(spec: &Spec) -> String {
    spec.workspaces.iter().map(Share::to_string).collect::<Vec<_>>().join(" and ")
}

pub(super) fn check_is_meant(ctx: &Context<'_>, sandbox: &Sandbox, spec: &Spec, target: &Target) -> Result<()> {
    let refuse = |difference| Err(hinted(format!("{} {difference}", sandbox.name), "another --name"));
    let other_arch = ctx.asked_arch.zip(sandbox.arch().ok()).filter(|(asked, own)| asked != own);
    let other_arch = other_arch.map(|(asked, own)| format!("is {own}, not {asked}"));
    permanent_difference(spec, target).or(other_arch).map_or(Ok(()), refuse)
}

/// What differs among the things that are fixed when a sandbox is made.
fn permanent_difference(spec: &Spec, target: &Target) -> Option<String> {
    let flags = &target.flags;
    let cloning = spec.clone.as_ref();
    let is_moved = cloning.is_some_and(|cloning| cloning.address().is_none())
        && !flags.paths.is_empty()
        && target.shares.first() != spec.workspaces.first();
    let cloned_ref = cloning.and_then(|cloning| cloning.wanted.as_ref());
    if spec.agent != target.agent || !target.has_subject_of(spec) || is_moved {
        Some(format!("is a {} sandbox for {}", spec.agent, spec.subject()))
    } else if flags.template.is_some() && flags.template != spec.template {
        Some("was made without that --template".into())
    } else if target.is_untrusted && !spec.untrusted {
        Some("was made without --untrusted".into())
    } else if target.clone == Some(false) && cloning.is_some() {
        Some("works in a clone".into())
    } else if target.clone == Some(true) && cloning.is_none() {
        Some("works in the folder itself, not in a clone".into())
    } else if flags.wanted_ref.is_some() && flags.wanted_ref.as_ref() != cloned_ref {
        Some("was made without that --ref".into())
    } else if flags.include_changes && !cloning.is_some_and(|cloning| cloning.include_changes) {
        Some("was made without --include-changes".into())
    } else {
        None
    }
}

/// Fails if the sandbox is running or paused, and the flags change what only a boot can.
fn check_needs_no_boot(
    ctx: &Context<'_>,
    sandbox: &Sandbox,
    old: &Spec,
    new: &Spec,
    flags: &CreateOptions,
) -> Result<()> {
    let mut differences = Vec::new();
    if old.cpus != new.cpus {
        differences.push(format!("--cpus {}, not {}", old.cpus, new.cpus));
    }
    if old.memory != new.memory {
        differences.push(format!("--memory {}, not {}", old.memory, new.memory));
    }
    if old.workspaces != new.workspaces {
        differences.push(format!("{}, not {}", paths(old), paths(new)));
    }
    if old.guard != (Settings { undo_limit: old.guard.undo_limit, ..new.guard.clone() }) {
        differences.push("other masks, guest-only paths or guard".into());
    }
    if let Some(size) = flags.disk.filter(|size| *size != disk::size(sandbox)) {
        differences.push(format!("--disk {}, not {size}", disk::size(sandbox)));
    }
    if ctx.is_cold {
        differences.push("its programs, which --cold would end".into());
    }
    if let Some(run) = sandbox.run()
        && ctx.backend.is_some_and(|choice| !choice.admits(run.backend))
    {
        differences.push(format!("--backend {}", run.backend.name()));
    }
    if differences.is_empty() || sandbox.is_stopped() {
        return Ok(());
    }

    let name = &sandbox.name;
    let differences = differences.join("; and ");
    Err(match &flags.snapshot {
        Some(snapshot) => hinted(
            format!("{snapshot} was saved with {differences}"),
            "create it as it is, stop it, and then pass that flag",
        ),
        None => hinted(
            format!("{name} is {} with {differences}", sandbox.state()),
            format!("`sbx stop {name}`, then this command again"),
        ),
    })
}
