//! Begins a run: the span of a guest's changes that `diff` and `undo` take as one.

use crate::client;
use crate::client::exec_capture::MAX_TEXT;
use crate::context::Context;
use crate::git::siblings::{SET_ASIDE, Siblings};
use crate::model::sandbox::Sandbox;
use crate::model::spec::Spec;
use crate::model::unreachable::Unreachable;
use crate::model::{changes, jobs};
use crate::rpc::Call;
use anyhow::Result;
use sbx_base::error::causes;

use super::mask_notice::report_hidden_files;
use sbx_base::text::some_of;
use sbx_workspace::changes::{Event, Retention};

fn refresh_siblings(ctx: &Context<'_>, sandbox: &Sandbox, siblings: Siblings) -> Result<()> {
    let printed = client::capture_exec(sandbox, siblings.refresh, std::io::empty(), MAX_TEXT);
    match printed.and_then(|output| Ok(output.metadata()?.len())) {
        Ok(0) => {}
        Ok(_) => ctx.progress.notice(&format!(
            "edits outside the shared folder never reached you, and were set aside: `sbx cp {}:{SET_ASIDE} .`",
            sandbox.name
        )),
        Err(error) if error.is::<Unreachable>() => return Err(error),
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
    let status = sbx_base::runtime::block_on(async { client::call(sandbox, Call::BeginRun).await?.0 })?;
    let is_idle =
        status.attached == 0 && jobs::list(sandbox)?.iter().all(|job| job.status.is_some() || !job.options.is_agent);
    if is_idle && !changes.is_read_only {
        recorder.begin_run(retention(ctx), |runs| {
            let runs = some_of(runs.iter().rev().map(ToString::to_string), 5).unwrap_or_default();
            ctx.progress.notice(&format!(
                    "there is no space to keep the old copies of run {runs} any longer; `max_copies` under [trash] in config.toml sets that"
                ));
        })?;
    }
    if let Some((trigger, command)) = scan.unfollowed.as_ref().filter(|_| recorder.event_log.run == 1) {
        ctx.progress.notice(&format!(
            "{} runs `{command}`, and with it code that the agent can change; sbx does not hold that code",
            spec.shorten(trigger).display()
        ));
    }
    report_hidden_files(ctx, spec, recorder);
    Ok(())
}
