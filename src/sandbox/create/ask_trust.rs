//! Offers to trust a project before its sandbox is made, on a terminal, and once.

use crate::client;
use crate::context::Context;
use crate::project::{EffectiveProject, Trust};
use anyhow::Result;
use sbx_audit::{Event, Kind};
use std::path::Path;

/// `detected` is what waits besides `sbx.toml`'s own settings. Returns whether the user has said yes.
pub(super) fn ask_trust(
    ctx: &Context<'_>,
    file: &Path,
    project: &EffectiveProject,
    detected: &[String],
) -> Result<bool> {
    let waiting = [&project.waiting, detected].concat();
    if waiting.iter().all(|line| project.declined.contains(line)) {
        return Ok(false);
    }
    let list = String::from_iter(waiting.iter().map(|line| format!("  {line}\n")));
    let folder = file.parent().unwrap_or(file).display();
    let Some(is_trusted) = ctx.progress.confirm(&format!("The project in {folder} asks for:\n{list}Trust it?")) else {
        return Ok(false);
    };
    if is_trusted {
        Trust::grant(&ctx.home, file, project, detected)?;
        let event = Event::new(Kind::Policy, "trust").with("path", file.to_string_lossy());
        ctx.store.audit.record(sbx_audit::ALL, &[event])?;
        client::announce_change(&ctx.store);
    } else {
        Trust::decline(&ctx.home, file, &waiting)?;
    }
    Ok(is_trusted)
}

pub(super) fn name_what_waits(ctx: &Context<'_>, file: &Path, project: &EffectiveProject, detected: &[String]) {
    if let Some(waiting) = sbx_base::text::some_of(project.waiting.clone(), 8) {
        ctx.progress.notice(&format!("until you run `sbx trust`, this is ignored in {}: {waiting}", file.display()));
    }
    let unanswered = detected.iter().filter(|line| !project.declined.contains(line)).cloned();
    if let Some(waiting) = sbx_base::text::some_of(unanswered, 8) {
        ctx.progress.notice(&format!("until you run `sbx trust`, sbx does not do this for the project: {waiting}"));
    }
}
