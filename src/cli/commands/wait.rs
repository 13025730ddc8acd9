//! `sbx wait`.

use crate::{Ui, parse, summary};
use anyhow::Result;
use sbx_base::error::hinted;
use sbx_base::progress::Progress;
use sbx_sandbox::model::jobs::Job;
use sbx_sandbox::model::{folder_ids, jobs};
use sbx_sandbox::{Context, Name, Sandbox, driver};
use std::time::Duration;

pub const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Wait for detached runs to end, print each one's status, and exit with the first that is not 0
#[derive(clap::Args)]
pub struct Args {
    /// The sandboxes [default: this folder's]
    #[arg(value_name = "NAME", value_parser = parse::<Name>)]
    names: Vec<Name>,
}

pub fn detached_job(sandbox: &Sandbox) -> Result<Job> {
    jobs::newest_detached(sandbox)?.ok_or_else(|| {
        let name = &sandbox.name;
        let hint = format!("sbx run -d {name}, or `sbx logs {name} --system` for the system log");
        hinted(format!("nothing has run detached in {name}"), hint)
    })
}

/// Like [`detached_job`], and resumes a sandbox that is paused during the job. A later pause is deliberate, and stands.
pub fn awaited_job(ctx: &Context<'_>, sandbox: &Sandbox) -> Result<Job> {
    let job = detached_job(sandbox)?;
    if job.status.is_none() && sandbox.state() == sbx_sandbox::State::Paused {
        driver::start(ctx, sandbox)?;
    }
    Ok(job)
}

/// The job as it is now, once it has ended.
pub fn ended(sandbox: &Sandbox, number: u32) -> Result<Option<Job>> {
    let job = jobs::list(sandbox)?.into_iter().find(|job| job.number == number);
    let job = job.ok_or_else(|| hinted(format!("{} was removed or rolled back", sandbox.name), "sbx ls"))?;
    if job.status.is_none() && sandbox.state() == sbx_sandbox::State::Paused {
        // If a folder was moved, sbx paused it, and the job would never end.
        folder_ids::check_shares(sandbox, &sandbox.spec()?)?;
    }
    Ok(job.status.map(|_| job))
}

pub fn run(ui: &Ui, ctx: &Context<'_>, args: Args) -> Result<u8> {
    let find = |name| ctx.store.get(name).and_then(|sandbox| Ok((awaited_job(ctx, &sandbox)?.number, sandbox)));
    let names = crate::default_name::all_or_here(ui, args.names)?;
    let mut first_failure = None;
    for (number, sandbox) in names.iter().map(find).collect::<Result<Vec<_>>>()? {
        let job = loop {
            match ended(&sandbox, number)? {
                Some(job) => break job,
                None => std::thread::sleep(POLL_INTERVAL),
            }
        };
        summary::report_limits(ui, &sandbox, job.reached);
        if names.len() > 1 {
            ui.notice(&format!("{} exited with {}", sandbox.name, job.status.unwrap_or_default()));
        }
        ui.line(job.status.unwrap_or_default())?;
        first_failure = first_failure.or(job.status.filter(|status| *status != 0));
    }
    Ok(first_failure.unwrap_or(0))
}
