//! `jobs/`: the commands that outlive their clients, with their exit status and, if they are detached, their output.

use super::activity::Activity;
use super::limits::Limit;
use super::sandbox::Sandbox;
use anyhow::Result;
use sbx_base::time::Timestamp;
use sbx_base::versioned_file::Format;
use serde::{Deserialize, Serialize};

/// The exit status of a job that was running when its guest died.
pub const KILLED: u8 = 128 + 9;
/// The exit status of a command that reached its time limit.
pub const TIMED_OUT: u8 = 124;
/// The exit status of a command that sbx itself could not start, or lost.
pub(crate) const SBX_FAILED: u8 = 125;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobOptions {
    pub is_detached: bool,
    /// It came from `run`.
    pub is_agent: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub number: u32,
    pub command: Vec<String>,
    #[serde(rename = "manner")]
    pub options: JobOptions,
    pub has_terminal: bool,
    pub started: Timestamp,
    pub status: Option<u8>,
    #[serde(default)]
    pub ended: Option<Timestamp>,
    pub reached: Vec<Limit>,
    /// How many of its frames have come.
    pub seen: u64,
    /// The number of its start in the audit log.
    pub record: Option<u64>,
    /// It was started attached, and has since been without a terminal.
    #[serde(default)]
    pub was_left: bool,
    /// What its kit's rules last made of its terminal.
    #[serde(default)]
    pub activity: Option<Activity>,
    /// The task, as its title has it.
    #[serde(default)]
    pub topic: Option<String>,
}

impl Job {
    pub fn end(&mut self, status: u8) {
        (self.status, self.ended) = (Some(status), Some(Timestamp::now()));
    }

    pub fn is_detached(&self) -> bool {
        self.options.is_detached || self.was_left
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Jobs {
    /// The oldest first.
    pub jobs: Vec<Job>,
}

impl Format for Jobs {
    const VERSION: u32 = 1;
}

pub fn list(sandbox: &Sandbox) -> Result<Vec<Job>> {
    let is_alive = sandbox.is_running() || sandbox.is_paused();
    let mut jobs = Jobs::load(&sandbox.jobs_path())?.unwrap_or_default().jobs;
    // It may have been woken between the two looks.
    if !(is_alive || sandbox.is_running()) {
        for job in &mut jobs {
            job.status.get_or_insert(KILLED);
        }
    }
    Ok(jobs)
}

/// Whether any detached run has not ended.
pub fn has_detached_run(sandbox: &Sandbox) -> bool {
    list(sandbox)
        .unwrap_or_default()
        .iter()
        .any(|job| job.status.is_none() && job.is_detached() && job.options.is_agent)
}

/// The job that `logs` and `wait` are about: the newest detached run, or else the newest detached command.
pub fn newest_detached(sandbox: &Sandbox) -> Result<Option<Job>> {
    Ok(list(sandbox)?.into_iter().filter(Job::is_detached).max_by_key(|job| (job.options.is_agent, job.number)))
}
