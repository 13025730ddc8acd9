//! Makes a new sandbox from its plan.

use super::install::{has, install, report_shortfalls, say_what_was_found};
use super::plan::Plan;
use super::plan::target::Target;
use crate::access::agent_auth::Purpose;
use crate::build::BuildNetworkPolicy;
use crate::context::Context;
use crate::model::env_vars::Variables;
use crate::model::lease::{self, Lease};
use crate::model::name::Name;
use crate::model::sandbox::Sandbox;
use crate::model::spec::Spec;
use crate::model::store::Locked;
use crate::model::{disk, snapshot_store};
use crate::{access, removal, shares};
use anyhow::Result;
use sbx_audit::{Event, Kind};
use sbx_base::error::hinted;
use sbx_base::size::Size;
use sbx_base::versioned_file::Format;
use sbx_host::fs::{FolderUse, check_file_system};
use sbx_host::sparse;
use sbx_image::Base;
use sbx_protocol::DiskWork;
use std::fs::File;
use std::path::PathBuf;

/// A sandbox that has passed every check and has its image, but is not in the store yet.
pub(super) struct NewSandbox {
    pub plan: Plan,
    pub tokens: Variables,
    image: Base,
    /// A template's. Otherwise the disk starts empty.
    template_disk: Option<PathBuf>,
}

impl NewSandbox {
    pub fn prepare(ctx: &Context<'_>, target: &Target, purpose: Purpose) -> Result<Self> {
        let mut plan = Plan::resolve(ctx, target)?;
        let spec = &mut plan.spec;
        check_file_system(&ctx.home.state, FolderUse::State)?;
        spec.direct_shares().iter().try_for_each(|share| share.check_file_system())?;
        print_notices(ctx, spec)?;
        say_what_was_found(ctx, &target.needs);
        spec.backend.plan(|| sbx_vmm::check_hypervisor(ctx.arch()))?;
        access::choose_model_server(ctx, spec, &plan.model, plan.auth)?;
        let tokens = access::resolve_auth(ctx, spec, None, plan.auth, purpose)?;
        access::name_services(spec, &plan.rules.entries);
        shares::update_outer_git(ctx, spec, None);
        access::check_org_policy(ctx, None, spec, plan.disk.unwrap_or(Size(0)), None)?;

        let (image, template_disk) = match &spec.template {
            Some(name) => {
                let template = ctx.templates.get(name)?;
                check_template(ctx, &template, spec, target)?;
                (template.image(), Some(template.disk()))
            }
            None => {
                let rules = [target.sources.project.rules().entries, target.flags.rules.entries.clone()].concat();
                let network = BuildNetworkPolicy::new(ctx, &rules, &spec.add_host)?;
                let project = &target.sources.project.widening;
                let image = install(ctx, spec, &target.flags.kits, project, target.needs.clone(), &network)?;
                access::check_org_policy(ctx, None, spec, plan.disk.unwrap_or(Size(0)), None)?;
                (image, None)
            }
        };
        removal::ensure_space_for_new(ctx, template_disk.as_deref())?;
        Ok(Self { plan, tokens, image, template_disk })
    }

    /// For an ephemeral sandbox, it also returns the owner's lock.
    pub fn add_to_store(
        &self,
        ctx: &Context<'_>,
        locked: &Locked<'_>,
        target: &Target,
    ) -> Result<(Sandbox, Option<File>)> {
        let spec = &self.plan.spec;
        let name = free_name(ctx, target)?;
        let added = locked.add(&name, |sandbox| {
            self.image.link_into(&sandbox.image(), &self.image.layer())?;
            self.create_disk(sandbox)?;
            spec.save(&sandbox.spec_path())?;
            if let Some((server, ttl)) = target.flags.granted.as_ref().and_then(|granted| granted.lease.as_ref()) {
                lease::save(sandbox, &Lease::from_now(server, *ttl))?;
            }
            self.plan.rules.merge_into(&sandbox.policy_path())?;
            if spec.ephemeral { sandbox.lock_as_owner().map(Some) } else { Ok(None) }
        })?;
        let event = Event::new(Kind::Lifecycle, "create")
            .with("id", &spec.id)
            .with("agent", &spec.agent)
            .with("for", spec.subject())
            .with("template", &spec.template);
        ctx.store.note(&name, event);
        Ok(added)
    }

    fn create_disk(&self, sandbox: &Sandbox) -> Result<()> {
        let size = self.plan.disk.map(disk::check_disk_size).transpose()?;
        let source = self.template_disk.clone().unwrap_or(self.image.blank());
        let source_length = source.metadata()?.len();
        match size {
            None if self.template_disk.is_none() => {
                File::create(sandbox.disk())?.set_len(source_length)?;
                std::fs::write(sandbox.unused_mark(), "")?;
            }
            Some(size) if self.template_disk.is_none() && size.0 < source_length => {
                File::create(sandbox.disk())?.set_len(size.0)?;
                disk::set_pending_work(sandbox, Some(DiskWork::Format))?;
            }
            _ => {
                sparse::copy(&source, &sandbox.disk())?;
                if let Some(size) = size {
                    disk::grow(sandbox, size)?;
                }
            }
        }
        Ok(())
    }
}

/// Under the store's lock. An ephemeral sandbox or a task's leaves the default name to the folder's own.
fn free_name(ctx: &Context<'_>, target: &Target) -> Result<Name> {
    if let Some(name) = &target.name {
        return Ok(name.clone());
    }
    let default = target.default_name();
    if target.fresh_by().is_none() && ctx.store.find(&default).is_none() {
        return Ok(default);
    }
    // A task that took a removed one's name would mix its refs and its log with that one's.
    let removed = if target.flags.is_task { ctx.store.trashed()? } else { Vec::new() };
    let mut number = 2;
    loop {
        let suffix = if target.is_ephemeral { sbx_base::random::hex::<3>()? } else { number.to_string() };
        let name = default.with_suffix(suffix);
        if ctx.store.find(&name).is_none() && removed.iter().all(|entry| entry.sandbox.name != name) {
            return Ok(name);
        }
        number += 1;
    }
}

fn check_template(ctx: &Context<'_>, template: &Sandbox, spec: &Spec, target: &Target) -> Result<()> {
    let label = snapshot_store::load_label(template)?;
    let manifest = template.image().manifest()?;
    let template = &template.name;
    if let Some(arch) = ctx.asked_arch.filter(|arch| *arch != manifest.arch) {
        let hint = format!("a template that was saved from an {arch} sandbox");
        return Err(hinted(format!("the template {template} is {}, not {arch}", manifest.arch), hint));
    }
    let of_kits = spec.kits.each()?.filter(|(kit_ref, _)| !label.kits.contains_key(&kit_ref.name));
    let mut tools = of_kits.flat_map(|(_, kit)| &kit.tools).chain(&target.flags.kits.tools);
    if let Some(tool) = tools.find(|tool| !has(&manifest, tool)) {
        let hint = format!("a template that was saved from a sandbox with {tool}");
        return Err(hinted(format!("the template {template} lacks {tool}"), hint));
    }
    report_shortfalls(ctx, &manifest, &target.needs.tools, &Default::default());
    for (name, recipe) in spec.recipes()? {
        match label.kits.get(&name) {
            None if name != label.agent => {
                return Err(hinted(
                    format!("the template {template} has {}, and not {name}", label.agent),
                    format!("a template that was saved from a sandbox with {name}"),
                ));
            }
            Some(installed) if *installed != recipe => {
                ctx.progress
                    .notice(&format!("the template {template} has another version of {name}, and that is used"));
            }
            _ => {}
        }
    }
    Ok(())
}

/// What the user should know about the kits of a new sandbox.
fn print_notices(ctx: &Context<'_>, spec: &Spec) -> Result<()> {
    if spec.untrusted && spec.kit()?.docker.is_trusting {
        let agent = &spec.agent;
        ctx.progress.notice(&format!("{agent} may still run the hooks and MCP servers that the workspace names"));
    }
    Ok(())
}
