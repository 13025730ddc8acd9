//! `sbx attach`.

use crate::parse;
use crate::terminal::{self, Input};
use anyhow::Result;
use sbx_base::error::hinted;
use sbx_sandbox::model::jobs;
use sbx_sandbox::model::jobs::Job;
use sbx_sandbox::{Command, Context, Name, Sandbox, client, driver};

/// Attach to an agent or a command that runs detached, or whose terminal was closed
#[derive(clap::Args)]
pub struct Args {
    /// The sandbox
    #[arg(value_parser = parse::<Name>)]
    name: Name,
}

/// The newest running agent that has a terminal, but no client attached to it.
pub fn unattached_agent(sandbox: &Sandbox) -> Result<Option<Job>> {
    let mut jobs = jobs::list(sandbox)?;
    jobs.retain(|job| job.status.is_none() && job.has_terminal && job.options.is_agent);
    if jobs.is_empty() {
        return Ok(None);
    }
    let watched = client::status(sandbox).map(|status| status.watched).unwrap_or_default();
    Ok(jobs.into_iter().rfind(|job| !watched.contains(&job.number)))
}

pub fn run(ctx: &Context<'_>, args: Args) -> Result<u8> {
    let sandbox = ctx.store.get(&args.name)?;
    let name = &args.name;
    if !sandbox.is_stopped() {
        driver::start(ctx, &sandbox)?;
    }
    let running = jobs::list(&sandbox)?
        .into_iter()
        .filter(|job| job.status.is_none())
        .max_by_key(|job| (job.options.is_agent, job.number));
    let nothing = || {
        hinted(
            format!("{name} has no running agent to attach to"),
            format!("`sbx logs {name}` shows what has ended, and `sbx run {name}` starts its agent"),
        )
    };
    let job = unattached_agent(&sandbox)?.or(running).ok_or_else(nothing)?;
    terminal::attach(
        ctx,
        &sandbox,
        Command::Running(job.number),
        if job.has_terminal { Input::Terminal } else { Input::None },
    )
}
