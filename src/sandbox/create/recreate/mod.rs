//! Gives a sandbox a new guest: other kits, tools or image, with the home folder and the work of the old one.
//!
//! The new guest is made beside the old one, which is put back if the new one does not start.

mod system_folders;

use super::ask_trust::{ask_trust, name_what_waits};
use super::install::{install, say_what_was_found};
use super::own_image::follow_dockerfile;
use super::plan::inherited::follow_project;
use super::plan::software::{choose_software, needs_of};
use super::plan::target::load_sources;
use crate::access::effective_policy::PolicySources;
use crate::build::BuildNetworkPolicy;
use crate::context::Context;
use crate::driver::stop::StopMode;
use crate::model::kit_options::KitOptions;
use crate::model::sandbox::Sandbox;
use crate::model::spec::Spec;
use crate::model::{disk, folder_ids, jobs, next_guest, staging_dir};
use crate::project::Needs;
use crate::snapshot::old_guest::OldGuest;
use crate::{access, build, client, driver, removal, shares};
use anyhow::{Context as _, Result, ensure};
use sbx_audit::{Event, Kind};
use sbx_base::error::hinted;
use sbx_base::versioned_file::Format;
use sbx_image::{Base, Manifest};
use sbx_kit::{Kit, Reference, ToolRecipe};
use sbx_policy::PolicyFile;

#[derive(Default)]
pub struct RecreateOptions {
    /// They add to those that the sandbox was made with.
    pub kits: KitOptions,
    /// Kits, tools and services of those to drop, or `image`.
    pub without: Vec<String>,
    /// Builds the base anew, and so all that lies on it.
    pub update: bool,
    /// Even while it is in use, or its project waits for trust.
    pub force: bool,
    /// The user did not ask for it, so it fails if anything that they installed would go.
    pub is_unasked: bool,
}

pub(super) fn is_in_use(sandbox: &Sandbox) -> Result<bool> {
    let has_job = jobs::list(sandbox)?.iter().any(|job| job.status.is_none());
    Ok(has_job || client::attached(sandbox).is_some_and(|count| count > 0))
}

/// Leaves it running.
pub fn recreate(ctx: &Context<'_>, sandbox: &Sandbox, options: RecreateOptions) -> Result<()> {
    let ctx = &ctx.with_arch(sandbox.arch().ok());
    let name = &sandbox.name;
    let spec = sandbox.spec()?;
    if !spec.is_lasting() {
        return Err(hinted(format!("{name} is not a lasting sandbox"), "a new one"));
    }
    folder_ids::check_shares(sandbox, &spec)?;
    let check_not_in_use = || match !options.force && is_in_use(sandbox)? {
        true => Err(hinted(format!("{name} is at work, and this would stop it"), "end that first, or add --force")),
        false => Ok(()),
    };
    check_not_in_use()?;
    let mut flags = flags_of(&spec, &options)?;
    follow_dockerfile(ctx, &mut flags)?;
    let (sources, needs) = survey(ctx, sandbox, &spec, &flags)?;
    let old_lines = spec.provenance()?.project;
    let (withheld, _) = needs.missing(&sources.project, &old_lines);
    if !withheld.is_empty() && !options.force {
        let problem = format!("the project waits for your trust, so {name} would lose what it has from that");
        return Err(hinted(problem, "`sbx trust`; or add --force"));
    }
    say_what_was_found(ctx, &needs);
    let mut new = Spec { template: None, ..spec.clone() };
    choose_software(ctx, &mut new, &flags, &sources.project, &needs)?;
    follow_project(ctx, &mut new, &sources.project, &needs)?;
    access::check_org_policy(ctx, Some(name), &new, disk::size(sandbox), None)?;
    system_folders::confirm_losses(ctx, sandbox, &spec, &options)?;

    if options.update {
        build::update_base(ctx)?;
    }
    let rules = [sources.project.rules().entries, sources.own.entries.clone()].concat();
    let network = BuildNetworkPolicy::new(ctx, &rules, &new.add_host)?;
    let image = install(ctx, &mut new, &flags, &sources.project.widening, needs, &network)?;
    access::check_org_policy(ctx, Some(name), &new, disk::size(sandbox), None)?;
    check_not_in_use()?;

    let before = sandbox.image().manifest().ok();
    let old = replace_guest(ctx, sandbox, &spec, &new, &image)?;
    if let Err(error) = driver::start(ctx, sandbox) {
        old.put_back(sandbox).with_context(|| format!("cannot put back the old guest of {name}, after: {error:#}"))?;
        return Err(error.context(format!("{name} is as it was, since its new guest did not start")));
    }
    let after = image.manifest()?;
    let event =
        Event::new(Kind::Lifecycle, "recreate").with("versions", &after.versions).with("settings", new.settings());
    ctx.store.note(name, event);
    report_changes(ctx, sandbox, before.as_ref(), &after);
    old.move_to_trash(ctx)
}

/// Those that it was made with, and the new ones.
fn flags_of(spec: &Spec, options: &RecreateOptions) -> Result<KitOptions> {
    let mut flags = spec.provenance()?.flags;
    for name in options.without.iter().map(|name| name.trim()) {
        let before = flags.clone();
        let kits = spec.kits.refs().iter().filter(|kit| kit.name == name).map(|kit| kit.reference());
        let kits = Vec::<Reference>::from_iter(kits.chain(name.parse()));
        flags.mixins.retain(|kit| !kits.contains(kit));
        flags.tools.retain(|tool| tool.name != name);
        flags.services.retain(|service| service.0.name != name);
        flags.args.retain(|argument| argument.kit.as_deref() != Some(name));
        flags.image.take_if(|_| name == "image");
        flags.no_detect &= name != "no-detect";
        if flags == before {
            let hint = "what a project or config.toml asks for is dropped there, or with --no-detect";
            return Err(hinted(format!("no flag gave this sandbox {name}"), hint));
        }
    }
    // Which key the user has today must not change the agent's provider.
    for (kit_ref, kit) in spec.kits.each()? {
        let by_key = kit_ref.args.iter().filter(|(name, _)| kit.args.get(*name).is_some_and(|it| it.by_key));
        let args = by_key.map(|(name, value)| kit_ref.assignment(name, value)).collect();
        flags.join(KitOptions { args, ..KitOptions::default() });
    }
    flags.join(options.kits.clone());
    Ok(flags)
}

fn survey(ctx: &Context<'_>, sandbox: &Sandbox, spec: &Spec, flags: &KitOptions) -> Result<(PolicySources, Needs)> {
    let look = || {
        let own = PolicyFile::load(&sandbox.policy_path())?;
        let sources = PolicySources { own, ..load_sources(ctx, spec.project.as_deref())? };
        let needs = needs_of(ctx, spec.project_share(), &sources, flags, false);
        anyhow::Ok((sources, needs))
    };
    let (sources, needs) = look()?;
    match &spec.project {
        Some(file) if ask_trust(ctx, file, &sources.project, &needs.waiting)? => return look(),
        Some(file) => name_what_waits(ctx, file, &sources.project, &needs.waiting),
        None => {}
    }
    Ok((sources, needs))
}

/// Stops the sandbox, and gives it `image` and a copy of its disk without the old system.
fn replace_guest(ctx: &Context<'_>, sandbox: &Sandbox, old: &Spec, new: &Spec, image: &Base) -> Result<OldGuest> {
    let name = &sandbox.name;
    shares::stop_if_outdated(sandbox, ctx.progress)?;
    let has_space =
        removal::size_of_copy(sandbox, false).and_then(|it| removal::ensure_free_space(&ctx.store, it, ctx.progress));
    has_space.with_context(|| format!("cannot copy the disk of {name}"))?;
    let lock = removal::lock_for_removal(sandbox, StopMode::Graceful)?;
    let lock = lock.ok_or_else(|| hinted(format!("{name} was removed"), "sbx trash ls"))?;
    removal::release_disk(sandbox, &lock, StopMode::Graceful)?;

    let staging = staging_dir::create(&ctx.store, name)?;
    let next = &staging.sandbox;
    image.link_into(&next.image(), &image.layer())?;
    system_folders::copy_disk_without_system(ctx, sandbox, next, new)?;
    new.save(&next.spec_path())?;

    let _specs = ctx.store.lock()?;
    ensure!(sandbox.spec()? == *old, hinted(format!("another command has changed {name} meanwhile"), "run this again"));
    let old = OldGuest::of(ctx, sandbox, &lock)?;
    next_guest::commit(sandbox, staging)?;
    Ok(old)
}

fn report_changes(ctx: &Context<'_>, sandbox: &Sandbox, before: Option<&Manifest>, after: &Manifest) {
    let old = |name: &str| before.and_then(|it| it.versions.get(name));
    let changed = after.versions.iter().filter(|(name, version)| old(name) != Some(version));
    let words = |(name, version): (&String, &String)| match old(name) {
        Some(old) => format!("{name} {version} (was {old})"),
        None => format!("{name} {version}"),
    };
    let with = sbx_base::text::some_of(changed.map(words), 12).map(|it| format!(", with {it}")).unwrap_or_default();
    let is_there =
        |name: &String| after.versions.keys().any(|it| it == name || ToolRecipe::of(it).provides.contains(name));
    let gone = before.iter().flat_map(|it| it.versions.keys()).filter(|name| !is_there(name));
    let without = sbx_base::text::some_of(gone.cloned(), 12).map(|it| format!(", without {it}")).unwrap_or_default();
    ctx.progress.notice(&format!("{} has a new guest{with}{without}", sandbox.name));
    for service in Kit::services() {
        let major = |version: Option<&String>| Some(version?.split('.').next()?.to_owned());
        if let (Some(old), Some(new)) = (major(old(service)), major(after.versions.get(service)))
            && old != new
        {
            ctx.progress.notice(&format!(
                "{service} {new} has its own data; that of {old} stays in ~/.local/state/sbx, for --service {service}@{old}"
            ));
        }
    }
}
