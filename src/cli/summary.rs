//! The few lines that follow a run. If nothing happened, there are none.

use crate::Ui;
use crate::change_report::{self, Row};
use anyhow::Result;
use sbx_audit::{Event, Kind};
use sbx_base::progress::Progress;
use sbx_base::text::count;
use sbx_sandbox::model::{changes, usage};
use sbx_sandbox::{Context, Limit, Sandbox, Spec, client, removal, transfer};
use sbx_workspace::changes::Runs;

/// The most changed files of a clone that go into the audit log after a run.
const MAX_RECORDED: usize = 2000;

fn some_of(names: impl Iterator<Item = String>) -> Option<String> {
    sbx_base::text::some_of(names, 5)
}

/// Names each limit that the sandbox has reached, with those that its guest has `reported`.
pub fn report_limits(progress: &dyn Progress, sandbox: &Sandbox, mut reported: Vec<Limit>) -> Vec<Limit> {
    // The sandbox may have been removed, and then there is nothing to report.
    let Ok(spec) = sandbox.spec() else { return Vec::new() };
    if spec.limits.max_write.or(spec.limits.max_upload).is_some() {
        client::measure(sandbox);
    }
    let reached = usage::load(sandbox).unwrap_or_default().reached;
    if removal::has_full_share(&spec) && !reported.contains(&Limit::DiskReserve) {
        reported.push(Limit::DiskReserve);
    }
    reported.retain(|limit| !reached.contains(limit));
    reported.extend(reached);
    for limit in &reported {
        progress.notice(&usage::explain(sandbox, *limit, &spec));
    }
    reported
}

/// `started` is in RFC 3339. An ephemeral sandbox can take no more commands, but `diff` and `undo` find it in the trash.
pub fn show(
    ui: &Ui,
    ctx: &Context<'_>,
    sandbox: &Sandbox,
    spec: &Spec,
    started: &str,
    is_ephemeral: bool,
) -> Result<()> {
    let name = &sandbox.name;
    let mut rows = if spec.clone.is_some() && !is_ephemeral {
        // The guest may have stopped, and the rest of the summary does not need it.
        change_report::clone_rows(sandbox, spec).unwrap_or_default()
    } else {
        Vec::new()
    };
    let event =
        |row: &Row| Event::new(Kind::File, "differs").with("path", &row.path).with("change", row.change).by_guest();
    crate::audit_log::record(ui, Some(name), rows.iter().take(MAX_RECORDED).map(event));
    let changes = changes::open(sandbox)?;
    let listed = changes.list(Runs::Current);
    rows.extend(listed.iter().filter(|change| !change.is_in_git_folder).map(|change| Row::of(spec, &changes, change)));
    if let landed @ 1.. = rows.iter().filter(|row| !row.held).count() {
        let (place, next) =
            if spec.clone.is_some() && !is_ephemeral { (" in the clone", "fetch") } else { ("", "undo") };
        ui.notice(&format!("{} changed{place} (`sbx diff {name}`, `sbx {next} {name}`)", count(landed, "file")));
    }
    if let Some(names) = some_of(rows.iter().filter(|row| row.held).map(Row::name)) {
        ui.notice(&format!("held until `sbx apply {name}`: {names}"));
    }
    if let Some(names) = some_of(rows.iter().filter(|row| row.flagged && !row.held).map(Row::name)) {
        ui.notice(&format!("flagged, so read before you run: {names}"));
    }
    if !is_ephemeral
        && let Ok(branches) = transfer::unfetched(sandbox, spec)
        && let Some(names) = some_of(branches.into_iter())
    {
        ui.notice(&format!("new commits on {names} (`sbx fetch {name}`)"));
    }
    change_report::warn_of_secrets(ui, &rows);
    change_report::warn_if_repository_deleted(ui, &listed);
    change_report::warn_if_full(ui, &changes, name);
    if let Some(status) = client::status(sandbox) {
        status.warn(name, ui);
        for alert in &status.alerts {
            ui.notice(&format!("alert: {alert} (`sbx audit {name} --kind alert`)"));
        }
    }
    let allow = if is_ephemeral {
        "--allow-network HOST allows one".into()
    } else {
        format!("`sbx policy approval ls`, `sbx policy log {name}`")
    };
    if let Some(hosts) = some_of(client::still_blocked(ctx, sandbox, started)?.into_iter()) {
        ui.notice(&format!("blocked: {hosts} ({allow})"));
    }
    Ok(())
}
