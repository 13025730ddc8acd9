//! What `sbx ls` shows of a sandbox. `sbx inspect` and `--json` add to it.

use anyhow::Result;
use sbx_base::error::with_hint;
use sbx_sandbox::model::{crash_record, folder_ids, jobs, usage};
use sbx_sandbox::{Context, Limit, Name, Role, Sandbox, Spec, client};
use sbx_workspace::Share;
use serde::Serialize;

#[derive(Serialize)]
pub struct Overview {
    pub name: Name,
    pub agent: String,
    pub status: &'static str,
    /// The cause, if it is stopped and did not stop cleanly.
    pub unclean_stop: Option<String>,
    /// The command of its newest detached run, and once all have ended, its status.
    pub detached: Option<Vec<String>>,
    pub exit_status: Option<u8>,
    pub approvals_waiting: usize,
    pub limits_reached: Vec<Limit>,
    pub workspaces: Vec<String>,
    /// What became of each of its folders that is not at its path, and what to do about it.
    pub moved: Vec<String>,
    /// `direct` or `clone`.
    pub mode: &'static str,
}

impl Overview {
    /// Without a `ctx`, approvals are not counted.
    pub fn of(sandbox: &Sandbox, spec: &Spec, ctx: Option<&Context<'_>>) -> Result<Self> {
        let job = jobs::newest_detached(sandbox)?;
        let url = spec.clone.as_ref().and_then(|cloning| cloning.address()).map(ToString::to_string);
        Ok(Self {
            name: sandbox.name.clone(),
            agent: spec.agent.clone(),
            status: sandbox.state().as_str(),
            unclean_stop: crash_record::unclean_stop(sandbox),
            exit_status: job.as_ref().and_then(|job| job.status).filter(|_| !jobs::has_detached_run(sandbox)),
            detached: job.map(|job| job.command),
            approvals_waiting: ctx.and_then(|ctx| client::approvals(ctx, sandbox).ok()).map_or(0, |all| all.len()),
            limits_reached: usage::load(sandbox)?.reached,
            workspaces: url.into_iter().chain(spec.workspaces.iter().map(Share::to_string)).collect(),
            moved: match folder_ids::displaced(sandbox, spec) {
                Ok(all) => Vec::from_iter(
                    all.iter()
                        .filter(|lost| lost.keeps_from_starting() || lost.role == Role::CloneSource)
                        .map(|lost| with_hint(&lost.error())),
                ),
                Err(error) => vec![with_hint(&error)],
            },
            mode: if spec.clone.is_some() { "clone" } else { "direct" },
        })
    }
}
