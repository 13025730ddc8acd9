//! `sbx inspect`.

use crate::overview::Overview;
use crate::{Ui, parse};
use anyhow::Result;
use sbx_base::arch::Arch;
use sbx_base::size::Size;
use sbx_host::confine::Confinement;
use sbx_kit::Auth;
use sbx_net::PortMapping;
use sbx_sandbox::model::activity::Heads;
use sbx_sandbox::model::{changes, disk, lease};
use sbx_sandbox::{Context, Limits, ModelServer, Name, Pids, Sandbox, Status, client};
use serde::Serialize;
use std::collections::BTreeMap;
use std::path::PathBuf;

/// Show one sandbox in full
#[derive(clap::Args)]
pub struct Args {
    /// The sandbox [default: this folder's]
    #[arg(value_parser = parse::<Name>)]
    name: Option<Name>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
pub struct Description {
    #[serde(flatten)]
    overview: Overview,
    labels: BTreeMap<String, String>,
    template: Option<Name>,
    /// From the lowest up.
    kits: Vec<StackedKit>,
    /// What its agent and its tools were installed at.
    versions: BTreeMap<String, String>,
    image: Option<String>,
    image_digest: Option<String>,
    /// Absent if it has all the servers.
    mcp: Option<Vec<String>>,
    disk: Size,
    limits: Limits,
    guard: bool,
    /// Hidden, or shown without their secrets. Only `inspect` fills this in.
    #[serde(skip_serializing_if = "Option::is_none")]
    masked: Option<Vec<String>>,
    created_at: String,
    started_at: Option<String>,
    /// Set for a sandbox that `sbx serve` created.
    expires_at: Option<String>,
    cpus: u32,
    memory: Size,
    memory_mib: u64,
    /// What runs it, or while it is stopped, what was asked for.
    backend: &'static str,
    /// Absent if its image is damaged.
    arch: Option<Arch>,
    /// `brokered` or `guest-login`.
    auth: Option<&'static str>,
    model_server: Option<ModelServer>,
    untrusted: bool,
    ssh_agent: bool,
    /// By service.
    gateways: BTreeMap<String, url::Url>,
    #[serde(serialize_with = "ports")]
    ports: Vec<PortMapping>,
    /// What is wrong with each file whose earlier content is in force.
    problems: Vec<String>,
    ephemeral: bool,
    /// Names only: a value may be a secret.
    env: Vec<String>,
    add_host: Vec<String>,
    #[cfg_attr(target_os = "linux", serde(rename = "landlock"))]
    #[cfg_attr(target_os = "macos", serde(rename = "seatbelt"))]
    confinement: Confinement,
    #[serde(skip_serializing_if = "Option::is_none")]
    pids: Option<Pids>,
    console_log: PathBuf,
    supervisor_log: PathBuf,
}

#[derive(Serialize)]
struct StackedKit {
    name: String,
    source: String,
    pin: Option<String>,
    args: BTreeMap<String, String>,
}

fn ports<S: serde::Serializer>(ports: &[PortMapping], output: S) -> Result<S::Ok, S::Error> {
    output.collect_seq(ports.iter().map(super::port::to_json))
}

impl Description {
    /// Without the supervisor's `status`, it describes what is on disk.
    pub fn of(sandbox: &Sandbox, status: Option<Status>, ctx: Option<&Context<'_>>, heads: &mut Heads) -> Result<Self> {
        let spec = sandbox.spec()?;
        let run = sandbox.run();
        Ok(Self {
            overview: Overview::of(sandbox, &spec, ctx, heads)?,
            labels: spec.labels.clone(),
            template: spec.template.clone(),
            kits: Vec::from_iter(spec.kits.refs().iter().cloned().map(|chosen| StackedKit {
                source: chosen.reference().to_string(),
                pin: chosen.origin.map(|origin| origin.pin),
                name: chosen.name,
                args: chosen.args,
            })),
            versions: sandbox.image().manifest().map(|manifest| manifest.versions).unwrap_or_default(),
            image: spec.image.as_ref().map(ToString::to_string),
            image_digest: spec
                .image
                .as_ref()
                .and_then(|_| Some(sandbox.image().manifest().ok()?.image?.digest.to_string())),
            mcp: if spec.untrusted { Some(Vec::new()) } else { spec.mcp.clone() },
            disk: disk::size(sandbox),
            limits: spec.limits,
            guard: spec.guard.guard,
            masked: None,
            started_at: run.as_ref().map(|run| run.started.clone()),
            expires_at: lease::load(sandbox)?.map(|lease| lease.expires.to_string()),
            cpus: spec.cpus,
            memory: spec.memory,
            memory_mib: spec.memory.as_mib(),
            arch: sandbox.arch().ok(),
            backend: run.as_ref().map_or(spec.backend.name(), |run| run.backend.name()),
            auth: spec.auth_mode().map(|mode| if mode == Auth::Login { "guest-login" } else { "brokered" }),
            model_server: spec.model_server.clone(),
            untrusted: spec.untrusted,
            ssh_agent: spec.ssh_agent,
            gateways: spec.routes.into_iter().filter_map(|(service, route)| Some((service, route.gateway?))).collect(),
            ports: status.as_ref().map_or(spec.ports, |status| status.ports.iter().map(|(_, bound)| *bound).collect()),
            problems: status.map(|status| status.problems).unwrap_or_default(),
            ephemeral: spec.ephemeral,
            add_host: spec.add_host.iter().map(ToString::to_string).collect(),
            confinement: Confinement::of_this_host(),
            pids: run.map(|run| run.pids),
            console_log: sandbox.console_path(),
            supervisor_log: sandbox.system_log_path(),
            env: spec.env.into_keys().collect(),
            created_at: spec.created,
        })
    }
}

pub fn run(ui: &Ui, args: Args) -> Result<u8> {
    let sandbox = crate::default_name::sandbox(ui, args.name)?;
    let status = client::status(&sandbox);
    // Broken settings only leave the approvals uncounted.
    let ctx = Context::load(crate::env(), ui).ok();
    let mut description = Description::of(&sandbox, status, ctx.as_ref(), &mut Heads::default())?;
    // If its folder has gone, `moved` says so.
    description.masked = changes::hidden_files(&sandbox).ok();
    if args.json {
        ui.json(&description)?;
        return Ok(0);
    }
    let pid = |name: &str, pid: Option<u32>| pid.map(|pid| format!(", {name} {pid}")).unwrap_or_default();
    let pids = description.pids.map(|pids| {
        format!("supervisor {}{}{}", pids.supervisor, pid("VM", pids.vm), pid("file server", pids.file_server))
    });
    let Limits { timeout, idle, max_write, max_upload, max_tokens } = description.limits;
    let limits = [
        ("timeout", timeout.map(|time| time.to_string())),
        ("idle", idle.map(|time| time.to_string())),
        ("max-write", max_write.map(|size| size.to_string())),
        ("max-upload", max_upload.map(|size| size.to_string())),
        ("max-tokens", max_tokens.map(|count| count.to_string())),
    ];
    let overview = description.overview;
    let rows = [
        ("name", overview.name.to_string()),
        ("agent", overview.agent.clone()),
        ("activity", overview.doing()),
        ("task", overview.task.clone().unwrap_or_default()),
        ("branch", overview.branch_with_commits()),
        (
            "status",
            format!(
                "{}{}",
                overview.status,
                description.started_at.map(|time| format!(" since {time}")).unwrap_or_default()
            ),
        ),
        ("unclean stop", overview.unclean_stop.unwrap_or_default()),
        ("workspaces", overview.workspaces.join(", ")),
        ("moved", overview.moved.join("; ")),
        (
            "mode",
            format!(
                "{}{}{}",
                overview.mode,
                if description.guard { "" } else { ", unguarded" },
                if description.untrusted { ", untrusted" } else { "" }
            ),
        ),
        ("masked", description.masked.unwrap_or_default().join(", ")),
        ("size", format!("{} CPUs, {}, a disk of {}", description.cpus, description.memory, description.disk)),
        (
            "limits",
            Vec::from_iter(limits.into_iter().filter_map(|(flag, value)| Some(format!("--{flag} {}", value?))))
                .join(" "),
        ),
        ("detached", overview.detached.map(|command| command.join(" ")).unwrap_or_default()),
        ("exit status", overview.exit_status.map(|status| status.to_string()).unwrap_or_default()),
        ("template", description.template.map(|name| name.to_string()).unwrap_or_default()),
        ("kits", Vec::from_iter(description.kits.into_iter().map(|kit| kit.source)).join(", ")),
        ("versions", Vec::from_iter(description.versions.iter().map(|(name, it)| format!("{name} {it}"))).join(", ")),
        ("image", description.image.unwrap_or_default()),
        (
            "MCP servers",
            description
                .mcp
                .map(|names| if names.is_empty() { "none".into() } else { names.join(", ") })
                .unwrap_or_default(),
        ),
        ("labels", Vec::from_iter(description.labels.iter().map(|(key, value)| format!("{key}={value}"))).join(", ")),
        ("backend", description.backend.into()),
        ("arch", description.arch.map_or("", Arch::name).into()),
        ("confinement", description.confinement.describe().into()),
        ("auth", description.auth.unwrap_or_default().into()),
        ("model", description.model_server.map(|it| format!("{} at {}", it.model, it.url)).unwrap_or_default()),
        (
            "gateways",
            Vec::from_iter(description.gateways.iter().map(|(service, url)| format!("{service} at {url}"))).join(", "),
        ),
        ("SSH agent", if description.ssh_agent { "forwarded" } else { "" }.into()),
        ("ports", Vec::from_iter(description.ports.iter().map(super::port::describe)).join(", ")),
        ("old rules", description.problems.join("; ")),
        ("environment", description.env.join(", ")),
        ("added hosts", description.add_host.join(", ")),
        ("processes", pids.unwrap_or_default()),
        ("created", description.created_at),
        ("expires", description.expires_at.unwrap_or_default()),
        ("console", description.console_log.display().to_string()),
        ("log", description.supervisor_log.display().to_string()),
    ];
    for (label, value) in rows.iter().filter(|(_, value)| !value.is_empty()) {
        ui.line(format_args!("{label:13}{value}"))?;
    }
    Ok(0)
}
