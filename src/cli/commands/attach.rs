//! `sbx attach`.

use crate::terminal::{self, Ending, Input};
use crate::{Ui, parse, summary};
use anyhow::Result;
use sbx_base::error::hinted;
use sbx_base::time::HumanDuration;
use sbx_sandbox::model::jobs;
use sbx_sandbox::model::jobs::Job;
use sbx_sandbox::{Command, Context, Name, Sandbox, client, driver, git};
use std::io::{IsTerminal, stdin, stdout};
use std::time::Duration;

/// Attach to an agent or a command that runs detached, or whose terminal was closed
#[derive(clap::Args)]
pub struct Args {
    /// The sandbox [default: this folder's]
    #[arg(value_parser = parse::<Name>)]
    name: Option<Name>,
    #[command(flatten)]
    ask: AskArg,
}

#[derive(clap::Args)]
pub struct AskArg {
    /// How long a request that no rule allows waits for your answer [default: 30s for an agent on a terminal, else 0]
    #[arg(long, value_name = "TIME", value_parser = parse::<HumanDuration>)]
    ask: Option<HumanDuration>,
}

impl AskArg {
    /// The config's time is for when the user is there to answer.
    pub fn wait(&self, ctx: &Context<'_>, is_attended: bool) -> Duration {
        let usual = is_attended.then(|| ctx.config.ask.map_or(terminal::DEFAULT_ASK, |time| time.0));
        self.ask.map(|time| time.0).or(usual).unwrap_or_default()
    }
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

pub fn run(ui: &Ui, ctx: &Context<'_>, args: Args) -> Result<u8> {
    let name = &crate::default_name::or_here(ui, args.name)?;
    let sandbox = ctx.store.get(name)?;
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
    git::report_if_behind(ctx, &sandbox);
    let is_attended = job.has_terminal && stdin().is_terminal() && stdout().is_terminal();
    let input = if job.has_terminal { Input::Terminal } else { Input::None };
    let ask = args.ask.wait(ctx, is_attended && job.options.is_agent);
    let ending = terminal::attach_agent(ui, ctx, &sandbox, Command::Running(job.number), input, ask);
    if job.options.is_agent || matches!(ending, Ok(Ending::Detached)) {
        summary::after_run(ui, ctx, &sandbox, &ending, job.started, is_attended);
    }
    Ok(ending?.status())
}
