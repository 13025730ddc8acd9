//! What `sbx ls`, `status` and `tui` show of a sandbox. `sbx inspect` and `--json` add to it.

use anyhow::Result;
use sbx_base::error::with_hint;
use sbx_sandbox::model::activity::{self, Activity, Head, Heads};
use sbx_sandbox::model::{crash_record, folder_ids, jobs, usage};
use sbx_sandbox::{Approval, Context, Limit, Name, Role, Sandbox, Spec, client};
use sbx_workspace::Share;
use serde::Serialize;

/// In characters, in a table.
const MAX_TASK: usize = 40;

#[derive(Serialize)]
pub struct Overview {
    pub name: Name,
    pub agent: String,
    pub status: &'static str,
    /// The cause, if it is stopped and did not stop cleanly.
    pub unclean_stop: Option<String>,
    pub activity: Activity,
    /// The prompt that its agent was started with, or else the topic in the agent's title.
    pub task: Option<String>,
    pub branch: Option<String>,
    /// The agent's: all in a clone, and those of its last run in the user's folder.
    pub commits: Option<usize>,
    /// The services that have refused the key which the proxy added.
    pub keys_rejected: Vec<String>,
    #[serde(skip)]
    pub has_run: bool,
    #[serde(skip)]
    pub has_nothing_to_merge: bool,
    #[serde(skip)]
    agent_status: Option<u8>,
    #[serde(skip)]
    pub is_of_url: bool,
    #[serde(skip)]
    pub is_untrusted: bool,
    /// The command of its newest detached run, and once all have ended, its status.
    pub detached: Option<Vec<String>>,
    pub exit_status: Option<u8>,
    #[serde(rename = "approvals_waiting", serialize_with = "length")]
    pub approvals: Vec<Approval>,
    pub limits_reached: Vec<Limit>,
    pub workspaces: Vec<String>,
    /// What became of each of its folders that is not at its path, and what to do about it.
    pub moved: Vec<String>,
    /// `direct` or `clone`.
    pub mode: &'static str,
}

fn length<S: serde::Serializer>(approvals: &[Approval], output: S) -> Result<S::Ok, S::Error> {
    approvals.len().serialize(output)
}

impl Overview {
    /// Without a `ctx`, approvals are not counted.
    pub fn of(sandbox: &Sandbox, spec: &Spec, ctx: Option<&Context<'_>>, heads: &mut Heads) -> Result<Self> {
        let job = jobs::newest_detached(sandbox)?;
        let url = spec.clone.as_ref().and_then(|cloning| cloning.address()).map(ToString::to_string);
        let approvals = ctx.and_then(|ctx| client::approvals(ctx, sandbox).ok()).unwrap_or_default();
        let run = activity::agent_run(sandbox, spec)?;
        let Head { branch, commits, is_clean } = heads.of(sandbox, spec, run.as_ref());
        let activity = match (&run, &job) {
            _ if approvals.iter().any(Approval::is_waiting) => Activity::Waiting,
            (Some(run), _) => run.activity,
            (None, Some(job)) if job.status.is_none() => Activity::Working,
            (None, Some(_)) => Activity::Exited,
            (None, None) => Activity::Idle,
        };
        Ok(Self {
            activity,
            branch,
            commits,
            keys_rejected: client::rejected_keys(sandbox),
            has_nothing_to_merge: is_clean && commits == Some(0),
            has_run: run.is_some(),
            agent_status: run.as_ref().map_or(job.as_ref().and_then(|job| job.status), |run| run.status),
            task: run.and_then(|run| run.task),
            is_of_url: url.is_some(),
            is_untrusted: spec.untrusted,
            name: sandbox.name.clone(),
            agent: spec.agent.clone(),
            status: sandbox.state().as_str(),
            unclean_stop: crash_record::unclean_stop(sandbox),
            exit_status: job.as_ref().and_then(|job| job.status).filter(|_| !jobs::has_detached_run(sandbox)),
            detached: job.map(|job| job.command),
            approvals,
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

    /// Its activity, in words.
    pub fn doing(&self) -> String {
        match (self.activity, self.agent_status) {
            (Activity::Working, _) => "working".into(),
            (Activity::Waiting, _) => "waiting for you".into(),
            (Activity::Idle, _) => "idle".into(),
            (Activity::Exited, None) => "exited".into(),
            (Activity::Exited, Some(status)) => format!("exited {status}"),
        }
    }

    /// Such as `main +2`.
    pub fn branch_with_commits(&self) -> String {
        let commits = self.commits.filter(|commits| *commits > 0).map(|commits| format!("+{commits}"));
        Vec::from_iter(self.branch.clone().into_iter().chain(commits)).join(" ")
    }

    pub fn short_task(&self) -> String {
        let task = self.task.as_deref().unwrap_or_default();
        match task.char_indices().nth(MAX_TASK) {
            Some((end, _)) => format!("{}...", task[..end].trim_end()),
            None => task.into(),
        }
    }
}
