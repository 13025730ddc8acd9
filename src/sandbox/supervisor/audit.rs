//! What a supervisor tells the audit log: its start and end, its commands, the files that change and the rules in force.

use super::Supervisor;
use crate::model::sandbox::Sandbox;
use crate::model::spec::Spec;
use crate::model::{changes, usage};
use anyhow::Result;
use sbx_audit::{Decision, Event, Kind, Recorder};

use sbx_base::sync::lock;
use sbx_protocol::Exec;
use sbx_proxy::Access;
use sbx_workspace::changes::FileEvent;
use serde_json::json;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

const SYNC_INTERVAL: Duration = Duration::from_secs(1);
const SYNCS_PER_SUMMARY: u32 = 10;

pub fn start_events(sandbox: &Sandbox, spec: &Spec, backend: sbx_vmm::BackendKind) -> Result<Vec<Event>> {
    let manifest = sandbox.image().manifest()?;
    let recipes = spec.recipes()?;
    let kit = |kit: sbx_kit::KitRef| {
        let (source, pin) = kit.origin.map(|origin| (origin.reference.to_string(), origin.pin)).unzip();
        json!({ "name": kit.name, "version": kit.args.get("version"), "source": source, "pin": pin, "recipe": recipes.get(&kit.name) })
    };
    let (source, digest) = manifest.image.map(|sbx_image::Origin { source, digest, .. }| (source, digest)).unzip();
    let start = Event::new(Kind::Lifecycle, if sandbox.is_paused() { "resume" } else { "start" })
        .with("id", &spec.id)
        .with("uid", rustix::process::getuid().as_raw())
        .with("sbx", env!("CARGO_PKG_VERSION"))
        .with("backend", backend.name())
        .with("image", json!({ "id": manifest.id, "source": source, "digest": digest }))
        .with("kits", Vec::from_iter(spec.kits.refs().iter().cloned().map(kit)))
        .with("settings", spec.settings());
    let mounts = changes::served_shares(sandbox, spec)?.into_iter().map(|share| {
        Event::new(Kind::Mount, "mount")
            .with("path", share.host)
            .with("target", share.target)
            .with("read_only", share.read_only)
    });
    Ok([start].into_iter().chain(mounts).collect())
}

/// All that `access` allows and denies, a line for each.
fn rules(access: &Access) -> BTreeSet<String> {
    let of_organisation =
        access.policy.org.rules().into_iter().map(|rule| format!("{} {} (the organisation)", rule.effect, rule.id));
    let grants = access.broker.grants.iter().filter(|grant| !grant.source.is_missing());
    let switches = [(access.intercepts_all_tls, "inspect all"), (access.refuses_credentials, "refuse_credentials")];
    let all = access
        .policy
        .rules()
        .iter()
        .map(|rule| rule.in_full())
        .chain(access.policy.packages.describe())
        .chain(of_organisation);
    all.chain(grants.map(|grant| format!("the secret {}", grant.label())))
        .chain(access.mcp.keys().map(|name| format!("the MCP server {name}")))
        .chain(switches.iter().filter(|(is_on, _)| *is_on).map(|(_, name)| name.to_string()))
        .collect()
}

/// `None` if the rules are the same. It covers every kind of change: by a command, in an editor, or by running out.
pub fn rule_change_event(old: &Access, new: &Access) -> Option<Event> {
    let old = rules(old);
    let new = rules(new);
    let [added, removed] = [new.difference(&old), old.difference(&new)].map(Vec::from_iter);
    (old != new).then(|| Event::new(Kind::Policy, "in_force").with("added", added).with("removed", removed))
}

/// `status` is absent if the client left before the command ended.
pub fn record_exit(audit: &Recorder, started: Option<u64>, job: Option<u32>, status: Option<u8>) {
    let event = Event::new(Kind::Command, "exit").with("started", started).with("job", job).with("status", status);
    audit.record(if status.is_some() { event.by_guest() } else { event });
}

impl Supervisor {
    /// Records that a command starts, and returns the number of that record.
    pub(super) fn audit_command_start(&self, exec: &Exec) -> Option<u64> {
        let word = |word: &String| {
            if word == sbx_workspace::clone::SCRIPT { "(sbx's git script)".into() } else { word.clone() }
        };
        let command = self.without_secrets(exec.command.iter().map(word).collect());
        let event = Event::new(Kind::Command, "start").with("command", command);
        self.proxy.audit.record(
            event.with("user", &exec.user).with("folder", &exec.folder).with("terminal", exec.terminal.is_some()),
        )
    }

    /// Records the changes to files since the last call.
    pub(super) fn audit_file_events(&self) {
        let news = lock(&self.file_events).news().unwrap_or_else(|error| {
            tracing::warn!("cannot read the file events for the audit log: {error}");
            Default::default()
        });
        let events = news.into_iter().map(|(path, file_event)| {
            let event = |action| Event::new(Kind::File, action).with("path", path.to_string_lossy());
            match file_event {
                FileEvent::Wrote => event("write"),
                FileEvent::Deleted => event("delete"),
                FileEvent::Held => event("write").decided(Decision::Hold),
                FileEvent::Refused => event("write").denied("it is read-only to the guest"),
            }
        });
        self.proxy.audit.record_all(events);
    }

    pub(super) async fn sync_audit_log(self: &Arc<Self>) {
        for tick in (0..SYNCS_PER_SUMMARY).cycle() {
            tokio::time::sleep(SYNC_INTERVAL).await;
            let supervisor = self.clone();
            let sync = move || {
                supervisor.audit_file_events();
                if tick == 0 {
                    supervisor.proxy.audit.sum_up();
                }
                supervisor.proxy.audit.sync();
            };
            if let Err(error) = tokio::task::spawn_blocking(sync).await {
                tracing::warn!("cannot sync the audit log: {error}");
            }
            // A sandbox that cannot be audited has no network.
            if self.proxy.audit.problem().is_some() {
                self.proxy.enforce();
            }
        }
    }

    pub(super) fn audit_stop(&self) {
        self.audit_file_events();
        self.proxy.audit.sum_up();
        let meter = self.proxy.meter();
        let action = if self.sandbox.is_paused() { "pause" } else { "stop" };
        let event = Event::new(Kind::Lifecycle, action)
            .with("limits_reached", usage::load(&self.sandbox).unwrap_or_default().reached);
        self.proxy
            .audit
            .record(event.with("sent", meter.sent.load(Relaxed)).with("received", meter.received.load(Relaxed)));
        self.proxy.audit.sync();
    }
}
