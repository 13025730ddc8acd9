//! What a sandbox's guest is shown of the host, and the record of what it does there.

use crate::client::exec_capture::MAX_TEXT;
use crate::context::Context;
use crate::git::siblings::{SET_ASIDE, Siblings};
use crate::model::sandbox::Sandbox;
use crate::model::spec::Spec;
use crate::model::{changes, jobs};
use crate::{client, driver};
use anyhow::Result;
use sbx_base::error::{causes, hinted};
use sbx_base::progress::Progress;
use sbx_base::text::some_of;
use sbx_workspace::PathKey;
use sbx_workspace::changes::{Changes, Event, OverlayKind, Recorder, Retention};
use sbx_workspace::mask::Visibility;

/// Of the hidden files, so many are named at the start. `sbx inspect` has them all.
const MAX_NAMED: usize = 8;

/// The same as [`Self::changes`], for a command that changes the user's folder.
pub fn changes_to_edit(sandbox: &Sandbox, progress: &dyn Progress) -> Result<Changes> {
    stop_if_outdated(sandbox, progress)?;
    let changes = changes::open(sandbox)?;
    if changes.is_read_only {
        let message = format!("{} was started by an older sbx, and is still at work", sandbox.name);
        return Err(hinted(message, format!("sbx stop {}, and then this again", sandbox.name)));
    }
    Ok(changes)
}

/// The record of changes can be brought to today's format only once an older sbx has stopped writing it.
pub(crate) fn stop_if_outdated(sandbox: &Sandbox, progress: &dyn Progress) -> Result<()> {
    let is_outdated = sandbox.run().is_some() && Changes::is_outdated(&sandbox.changes_folder());
    if is_outdated
        && client::attached(sandbox) == Some(0)
        && jobs::list(sandbox)?.iter().all(|job| job.status.is_some())
    {
        progress.notice(&format!("stopping {}, which an older sbx started", sandbox.name));
        driver::stop(sandbox, crate::StopMode::Graceful)?;
    }
    Ok(())
}

fn refresh_siblings(ctx: &Context<'_>, sandbox: &Sandbox, siblings: Siblings) -> Result<()> {
    let printed = client::capture_exec(sandbox, siblings.refresh, std::io::empty(), MAX_TEXT);
    match printed.and_then(|output| Ok(output.metadata()?.len())) {
        Ok(0) => {}
        Ok(_) => ctx.progress.notice(&format!(
            "edits outside the shared folder never reached you, and were set aside: `sbx cp {}:{SET_ASIDE} .`",
            sandbox.name
        )),
        Err(error) if error.is::<crate::Unreachable>() => return Err(error),
        Err(error) => ctx
            .progress
            .notice(&format!("git in the guest will take the rest of the repository for deleted: {}", causes(&error))),
    }
    Ok(())
}

pub(crate) fn retention(ctx: &Context<'_>) -> Retention {
    Retention { age: ctx.config.trash.keep, bytes: ctx.config.trash.max_copies.0 }
}

/// Starts a new run, unless a command is still at work, and says what the guest does not see.
pub(crate) fn begin_run(ctx: &Context<'_>, sandbox: &Sandbox, spec: &Spec) -> Result<()> {
    if let Some(siblings) = Siblings::of(spec) {
        refresh_siblings(ctx, sandbox, siblings)?;
    }
    let mut changes = changes::open(sandbox)?;
    let recorder = &mut changes.recorder;
    let mut scan = recorder.rules.scan.clone();
    if std::mem::replace(&mut scan.settings.undo_limit, spec.guard.undo_limit) != spec.guard.undo_limit {
        recorder.record(&Event::Survey(scan.clone().into()))?;
    }
    let status = sbx_base::runtime::block_on(async { client::call(sandbox, crate::rpc::Call::BeginRun).await?.0 })?;
    let is_idle =
        status.attached == 0 && jobs::list(sandbox)?.iter().all(|job| job.status.is_some() || !job.manner.is_agent);
    if is_idle && !changes.is_read_only {
        recorder.begin_run(retention(ctx), |runs| {
            let runs = some_of(runs.iter().rev().map(ToString::to_string), 5).unwrap_or_default();
            ctx.progress.notice(&format!(
                    "there is no room to keep the old copies of run {runs} any longer; `max_copies` under [trash] in config.toml sets that"
                ));
        })?;
    }
    if let Some((trigger, command)) = scan.unfollowed.as_ref().filter(|_| recorder.event_log.run == 1) {
        ctx.progress.notice(&format!(
            "{} runs `{command}`, and with it code that the agent can change; sbx does not hold that code",
            spec.shorten(trigger).display()
        ));
    }
    say_what_is_hidden(ctx, spec, recorder);
    Ok(())
}

fn say_what_is_hidden(ctx: &Context<'_>, spec: &Spec, recorder: &Recorder) {
    let scan = &recorder.rules.scan;
    let names = |paths: Vec<&PathKey>, most: usize| {
        some_of(paths.iter().map(|path| spec.shorten(path).display().to_string()), most)
    };
    let is_covered = |path: &&PathKey| {
        recorder.event_log.overlay_entries.get(*path).is_some_and(|shadow| shadow.kind != OverlayKind::View)
    };
    let concealed = scan.masked.iter().filter(|path| !is_covered(path)).map(|path| (path, recorder.visibility(path)));
    let concealed =
        concealed.filter(|(path, visibility)| *visibility != Visibility::Shown && path.symlink_metadata().is_ok());
    let (hidden, replaced): (Vec<_>, Vec<_>) = concealed.partition(|(_, visibility)| *visibility == Visibility::Hidden);
    let [hidden, replaced] =
        [hidden, replaced].map(|all| names(all.into_iter().map(|(path, _)| path).collect(), MAX_NAMED));
    let guest_only = scan
        .guest_only
        .iter()
        .filter(|path| path.exists() && recorder.rules.is_guest_only(&recorder.folders, path, true));
    let parts = [
        hidden.map(|names| format!("hidden from the guest: {names} (see --unmask)")),
        replaced.map(|names| format!("shown without their secrets: {names}")),
        names(guest_only.collect(), 3).map(|names| format!("the guest has its own: {names} (see --share)")),
    ];
    let line = Vec::from_iter(parts.into_iter().flatten()).join("; ");
    if !line.is_empty() {
        ctx.progress.notice(&line);
    }
    if let Some(names) = names(scan.packed.iter().collect(), MAX_NAMED) {
        ctx.progress.notice(&format!(
            "git has packed a copy of {names}, which the guest can read; --clone leaves that out, or drop the stash \
                 or commit that has it and run `git reflog expire --expire-unreachable=now --all; git gc --prune=now`"
        ));
    }
}
