//! Holds a sandbox to the organisation's policy: before anything is fetched for it, before a change, and at each start.

use crate::context::Context;
use crate::model::name::Name;
use crate::model::spec::Spec;
use anyhow::Context as _;
use anyhow::Result;
use sbx_audit::Event;
use sbx_base::error::{Hinted, causes};
use sbx_base::size::Size;
use sbx_mcp::{Catalog, Place};
use sbx_policy::{OrgPolicy, OrgRequest, SandboxAttributes};
use sbx_vmm::BackendKind;

fn org_requests(spec: &Spec, disk: Size, backend: BackendKind, catalog: &Catalog) -> Vec<OrgRequest> {
    let most = |limit: Option<u64>| limit.and_then(|number| number.try_into().ok()).unwrap_or(i64::MAX);
    let mib = |size: Option<Size>| most(size.map(|size| size.0.div_ceil(1 << 20)));
    let mut all = vec![OrgRequest::start(&SandboxAttributes {
        agent: spec.agent.clone(),
        clone: spec.clone.is_some(),
        untrusted: spec.untrusted,
        guard: spec.guard.guard,
        // As in `.gitignore`, a pattern that starts so takes back an earlier one.
        unmasked: !spec.guard.unmask.is_empty() || spec.guard.mask.iter().any(|pattern| pattern.starts_with('!')),
        ssh_agent: spec.ssh_agent,
        auth: spec.auth_mode().map_or("none".into(), |mode| format!("{mode:?}").to_lowercase()),
        backend: backend.name(),
        cpus: spec.cpus,
        memory_mi_b: mib(Some(spec.memory)),
        disk_mi_b: mib(Some(disk)),
        timeout_seconds: most(spec.limits.wall_time().map(|time| time.as_secs())),
        max_write_mi_b: mib(spec.limits.max_write),
        max_upload_mi_b: mib(spec.limits.max_upload),
    })];
    let is_cloned = |at: usize| at == 0 && spec.clone.as_ref().is_some_and(|cloning| cloning.address().is_none());
    all.extend(
        spec.workspaces
            .iter()
            .enumerate()
            .map(|(at, share)| OrgRequest::mount(&share.host, share.read_only || is_cloned(at))),
    );
    all.extend(
        spec.kits
            .refs()
            .iter()
            .map(|kit| OrgRequest::kit(&kit.name, &kit.reference().to_string(), kit.origin.is_none())),
    );
    all.extend(spec.image.iter().map(|image| OrgRequest::image(&image.to_string())));
    all.extend(spec.ports.iter().map(|port| OrgRequest::publish(port.host)));
    all.extend(spec.mcp_servers(catalog).map(|(name, server)| server_question(name, &server.place)));
    all
}

pub(crate) fn server_question(name: &str, place: &Place) -> OrgRequest {
    let kind = match place {
        Place::Guest { .. } => "guest",
        Place::Host { .. } => "host",
        Place::Remote { .. } => "remote",
    };
    OrgRequest::server(name, kind, place.target())
}

/// `name` is absent, and `running` too, for a sandbox that does not exist yet.
pub(crate) fn check_org_policy(
    ctx: &Context<'_>,
    name: Option<&Name>,
    spec: &Spec,
    disk: Size,
    running: Option<BackendKind>,
) -> Result<()> {
    let org = OrgPolicy::of_this_host()?;
    if !org.is_set() {
        return Ok(());
    }
    let arch = name.and_then(|name| ctx.store.find(name)?.arch().ok()).unwrap_or(ctx.arch());
    let choice = ctx.backend.unwrap_or(spec.backend);
    let planned = || anyhow::Ok(choice.plan(|| sbx_vmm::check_hypervisor(arch))?.kinds[0]);
    let backend = running.map_or_else(planned, Ok)?;
    let catalog = Catalog::open(&Catalog::path(&ctx.home))?;
    for request in org_requests(spec, disk, backend, &catalog) {
        let words = request.words.clone();
        if let Err(veto) = org.permits(|| request) {
            let event = Event::new(sbx_audit::Kind::Policy, "refuse").denied(&veto).with("wanted", &words);
            if let Err(error) = ctx.store.audit.record(name.map_or(sbx_audit::ALL, Name::as_str), &[event]) {
                tracing::warn!("cannot write a refusal to the audit log: {}", causes(&error));
            }
            return Err(veto).context(format!("cannot {words}")).hint("`sbx policy org` lists its rules");
        }
    }
    Ok(())
}
