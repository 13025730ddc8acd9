//! The checks behind `sbx doctor`. They change nothing, and use no network.

use crate::access::effective_policy::PolicySources;
use crate::build::host_check;
use crate::context::Context;
use crate::{build, project};
use anyhow::Result;
use sbx_base::env::Env;
use sbx_base::error::{Report, causes, hinted};
use sbx_base::progress::Progress;
use sbx_base::runtime::block_on;
use sbx_host::confine::{self, Confinement, Findings, Role};
use sbx_host::fs::{FolderUse, check_file_system};
use sbx_packages::Group;
use sbx_secrets::Service;
use sbx_vmm::qemu::Program;
use sbx_vmm::{BackendKind, HYPERVISOR_NAME};
use serde::Serialize;
use std::collections::BTreeMap;
use std::path::Path;

/// A first run takes about this much.
const NEEDED_GIB: u64 = 3;
const OLD_DAYS: u64 = 30;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Ok,
    Warning,
    Failed,
}

#[derive(Serialize)]
pub struct Check {
    pub name: &'static str,
    pub status: Status,
    pub detail: String,
    pub fix: Option<String>,
}

#[derive(Serialize)]
pub struct Health {
    pub ok: bool,
    pub backend: Option<BackendKind>,
    pub checks: Vec<Check>,
    /// What a process in each confined role managed to do.
    pub probes: BTreeMap<&'static str, Findings>,
}

/// `severity` is what an error here means.
fn check(name: &'static str, severity: Status, finding: Result<String>) -> Check {
    match finding.map_err(|error| Report::from(&error)) {
        Ok(detail) => Check { name, status: Status::Ok, detail, fix: None },
        Err(Report { message, hint }) => Check { name, status: severity, detail: message, fix: hint },
    }
}

pub fn examine(env: &Env, progress: &dyn Progress) -> Health {
    use Status::{Failed, Warning};
    let ctx = match Context::load(env, progress) {
        Ok(ctx) => ctx,
        Err(error) => {
            return Health {
                ok: false,
                backend: None,
                checks: vec![check("settings", Failed, Err(error))],
                probes: BTreeMap::new(),
            };
        }
    };
    let home = &ctx.home;
    let project_file = env.current_dir.as_deref().map(project::locate);
    let plan = ctx.default_backend().plan(|| sbx_vmm::check_hypervisor(ctx.arch()));
    let backend = plan.as_ref().ok().map(|plan| plan.kinds[0]);
    let mut checks = vec![
        check("settings", Failed, Ok(format!("in {}", home.config.display()))),
        check("backend", if plan.is_ok() { Warning } else { Failed }, plan.and_then(describe_backend)),
    ];
    let probes: Result<BTreeMap<_, _>> =
        Role::ALL.into_iter().map(|role| Ok((role.name(), block_on(confine::probe(role))?))).collect();
    checks.extend(backend.filter(|kind| *kind != BackendKind::Kvm).map(|_| check("qemu", Failed, qemu(&ctx))));
    checks.extend([
        check(
            "confinement",
            if probes.is_ok() && Confinement::of_this_host() != Confinement::Enforced { Warning } else { Failed },
            confinement(&probes),
        ),
        self_check(&ctx),
        check("policy", Failed, PolicySources::shared(home, project_file.as_deref()).map(|sources| policy(&sources))),
        check("certificates", Failed, certificates(env)),
        check("proxy", Failed, host_proxy(env)),
        check("registries", Failed, registries(&ctx)),
        check("keys", Warning, keys(&ctx)),
        check("state", Failed, space(&home.state, FolderUse::State, 1)),
        check("cache", Warning, space(&home.cache, FolderUse::Cache, NEEDED_GIB)),
        check("images", Warning, images(&ctx)),
    ]);
    Health {
        ok: checks.iter().all(|check| check.status != Failed),
        backend,
        checks,
        probes: probes.unwrap_or_default(),
    }
}

fn describe_backend(plan: sbx_vmm::BackendPlan) -> Result<String> {
    const EMULATION: &str = "tcg: software emulation, which is slower and a weaker boundary";
    match (plan.kinds[0], plan.why_emulated) {
        (BackendKind::Tcg, Some(error)) => {
            Err(error.context(format!("{EMULATION}. {HYPERVISOR_NAME} is not available")))
        }
        (BackendKind::Tcg, None) => {
            Err(hinted(format!("{EMULATION}. It was asked for"), "unset SBX_BACKEND, and `backend` in config.toml"))
        }
        (BackendKind::Qemu, _) => Ok(format!("qemu: QEMU with {HYPERVISOR_NAME}")),
        (BackendKind::Kvm, _) => Ok("kvm: sbx's own VMM, since the CPU can virtualize and /dev/kvm opens".into()),
    }
}

fn qemu(ctx: &Context<'_>) -> Result<String> {
    match Program::installed(ctx.env, ctx.arch()) {
        Some(Program::Installed { path, version: (major, minor) }) => {
            Ok(format!("{}, {major}.{minor}", path.display()))
        }
        _ if ctx.cache.qemu().exists() => Ok("Debian's, in the cache".into()),
        _ => Program::check_fetchable()
            .map(|()| "none of version 8.2 or later is installed; the first run fetches Debian's".into()),
    }
}

fn confinement(probes: &Result<BTreeMap<&str, Findings>>) -> Result<String> {
    let probes = probes.as_ref().map_err(|error| hinted(causes(error), Confinement::REQUIREMENT))?;
    match Confinement::of_this_host() {
        level @ Confinement::Enforced => match probes.iter().find(|(_, findings)| !findings.is_confined()) {
            Some((role, _)) => {
                Err(hinted(format!("a trial {role} process got out"), "report the output of `sbx doctor --json`"))
            }
            None => Ok(format!("{}; trial processes could reach no other file, socket or process", level.describe())),
        },
        level => Err(hinted(level.describe(), "Linux 5.19 or later, with landlock among the `lsm=` boot options")),
    }
}

fn self_check(ctx: &Context<'_>) -> Check {
    let verdicts = host_check::verdicts(ctx).unwrap_or_default();
    let describe = |verdict: &host_check::Verdict| {
        let failures = Vec::from_iter(verdict.failures.iter().map(ToString::to_string));
        let outcome = if failures.is_empty() { "passed".into() } else { failures.join(", and ") };
        format!("{} with an {} guest: {outcome}", verdict.backend.name(), verdict.arch)
    };
    let detail = Vec::from_iter(verdicts.iter().map(describe)).join("; ");
    let finding = match verdicts.iter().find(|verdict| !verdict.failures.is_empty()) {
        Some(failed) => Err(hinted(detail, failed.next_step())),
        None if verdicts.is_empty() => Ok("not run yet; the first start does that, or `sbx prepare`".into()),
        None => Ok(detail),
    };
    let is_fatal = verdicts.iter().any(host_check::Verdict::is_fatal);
    check("self-check", if is_fatal { Status::Failed } else { Status::Warning }, finding)
}

fn policy(sources: &PolicySources) -> String {
    if !sources.org.is_set() {
        return "it loads".into();
    }
    let rules = sbx_base::text::count(sources.org.rules().len(), "rule");
    format!("it loads, under {rules} in {}", sbx_policy::OrgPolicy::PATH)
}

fn certificates(env: &Env) -> Result<String> {
    match sbx_net::ca_certs::load(env)?.len() {
        0 => Err(hinted("the host trusts no certificate authority", "install ca-certificates, or set SSL_CERT_FILE")),
        count => Ok(format!("{count} roots")),
    }
}

fn host_proxy(env: &Env) -> Result<String> {
    let proxies = sbx_net::HostNetwork::with_roots(Vec::new(), env)?.proxies;
    let is_used = proxies.intercept(&"https://example.com".parse()?).is_some();
    Ok(if is_used { "HTTPS goes through your proxy" } else { "HTTPS goes out directly" }.into())
}

/// Without their paths, where some registries have their token.
fn registries(ctx: &Context<'_>) -> Result<String> {
    let found = ctx.registries(&ctx.cache.base())?;
    let show = |group| {
        let name = sbx_policy::Target::Group(group);
        let origin = found.of(group).first().map(|url| url.origin().ascii_serialization());
        format!("{name} {}", origin.as_deref().unwrap_or("(the image's default)"))
    };
    Ok(Vec::from_iter(Group::all().map(show)).join(", "))
}

fn keys(ctx: &Context<'_>) -> Result<String> {
    let stored = sbx_secrets::Store::open(&ctx.home.state)?.secrets;
    let mut found = Vec::from_iter(stored.keys().map(|name| format!("{name} (stored)")));
    for service in Service::all().iter().filter(|service| !stored.contains_key(&service.name)) {
        found.extend(service.exported(&|name| ctx.env.var(name))?.key.map(|_| format!("{} (exported)", service.name)));
    }
    Ok(if found.is_empty() {
        "none; `sbx secret set` stores one, and some agents can log in by themselves".into()
    } else {
        found.join(", ")
    })
}

fn space(folder: &Path, wanted: FolderUse, needed_gib: u64) -> Result<String> {
    const HINT: &str = "point SBX_HOME and SBX_CACHE_DIR at folders that you can write, with free space in them";
    check_file_system(folder, wanted)?;
    let existing = folder.ancestors().find(|folder| folder.exists()).unwrap_or(folder);
    let writable =
        rustix::fs::access(existing, rustix::fs::Access::WRITE_OK).and_then(|()| rustix::fs::statvfs(existing));
    let disk = writable.map_err(|error| hinted(format!("cannot write to {}: {error}", existing.display()), HINT))?;
    let free = disk.f_bavail.saturating_mul(disk.f_frsize) >> 30;
    let detail = format!("{}, {free} GiB free", folder.display());
    if free < needed_gib { Err(hinted(detail, HINT)) } else { Ok(detail) }
}

fn images(ctx: &Context<'_>) -> Result<String> {
    let base = ctx.cache.base();
    if !base.0.exists() {
        return Ok("none yet; the first run builds them, or `sbx prepare claude` does".into());
    }
    let ready = Vec::from_iter(build::installed_kits(ctx, &base).into_iter().map(|(name, _)| name));
    let days = base.manifest_path().metadata()?.modified()?.elapsed().unwrap_or_default().as_secs() / (24 * 3600);
    let detail = format!(
        "ready for {}; the kernel, base and agents are {} old",
        ready.join(", "),
        sbx_base::text::count(days as usize, "day")
    );
    if days > OLD_DAYS { Err(hinted(detail, "sbx prepare --update")) } else { Ok(detail) }
}
