//! What a sandbox's agent is doing, from what is stored. Finding that out never wakes a guest, nor waits for one.

use super::jobs::{self, Job, KILLED};
use super::sandbox::Sandbox;
use super::spec::Spec;
use anyhow::Result;
use sbx_base::time::Timestamp;
use sbx_base::versioned_file::Format;
use sbx_workspace::clone::{CheckedOut, Repository};
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::fs::File;
use std::path::Path;

pub use sbx_kit::Activity;

/// In characters.
const MAX_TASK: usize = 200;

/// The run of its agent that matters most: one that waits, works or is idle, in that order, or else the last.
pub struct AgentRun {
    pub activity: Activity,
    pub task: Option<String>,
    pub status: Option<u8>,
    pub started: Timestamp,
    /// Unknown, if sbx was killed before that.
    pub ended: Option<Timestamp>,
}

/// `foreground.json`: the last run that was no job, since it ends with its command. That has the file locked meanwhile.
#[derive(Serialize, Deserialize)]
pub struct Foreground {
    task: Option<String>,
    started: Timestamp,
    status: Option<u8>,
    #[serde(default)]
    ended: Option<Timestamp>,
}

impl Format for Foreground {
    const VERSION: u32 = 1;
}

/// `head.json`: where a clone was when its supervisor last looked. It is the guest's word.
#[derive(Default, PartialEq, Serialize, Deserialize)]
pub struct Head {
    pub branch: Option<String>,
    /// The agent's own.
    pub commits: Option<usize>,
    /// A clone that was seen to have no uncommitted file.
    #[serde(default)]
    pub is_clean: bool,
}

impl Format for Head {
    const VERSION: u32 = 1;
}

/// The prompt among the arguments that the user gave an agent: the last sentence, or else a last word that is no long flag's value.
pub fn prompt(arguments: &[String]) -> Option<String> {
    let sentence = arguments.iter().rfind(|word| !word.starts_with('-') && word.trim().contains(char::is_whitespace));
    let word = match arguments {
        [.., flag, _] if flag.starts_with("--") && !flag.contains('=') => None,
        [.., last] if !last.starts_with('-') => Some(last),
        _ => None,
    };
    let words = Vec::from_iter(sentence.or(word)?.split_whitespace());
    Some(words.join(" ").chars().take(MAX_TASK).collect())
}

/// The task that an agent was started with, given its whole command.
fn prompt_of(spec: &Spec, command: &[String], has_terminal: bool) -> Option<String> {
    prompt(command.get(spec.command(has_terminal, Vec::new()).ok()?.len().max(1)..)?)
}

/// A foreground run in progress.
pub struct Recording<'a> {
    sandbox: &'a Sandbox,
    run: Foreground,
    _lock: Option<File>,
}

impl Recording<'_> {
    /// Without a `status`, sbx has failed.
    pub fn end(mut self, status: Option<u8>) {
        self.run.status = status.or(Some(jobs::SBX_FAILED));
        self.run.ended = Some(Timestamp::now());
        self.run.note(self.sandbox);
    }
}

impl Foreground {
    pub fn begin(sandbox: &Sandbox, task: Option<String>) -> Recording<'_> {
        let run = Self { task, started: Timestamp::now(), status: None, ended: None };
        run.note(sandbox);
        let _lock = File::open(sandbox.foreground_path()).ok().filter(|file| file.lock_shared().is_ok());
        Recording { sandbox, run, _lock }
    }

    /// It is written in place, to keep the lock. It is only for listings, so no run waits for the disk, or fails for it.
    fn note(&self, sandbox: &Sandbox) {
        if let Err(error) = self.encode().and_then(|text| Ok(std::fs::write(sandbox.foreground_path(), text)?)) {
            tracing::debug!("cannot record the run of {}: {error}", sandbox.name);
        }
    }

    fn latest(sandbox: &Sandbox) -> Option<AgentRun> {
        let path = sandbox.foreground_path();
        let is_running = File::open(&path).ok()?.try_lock().is_err();
        let Self { task, started, status, ended } = Self::load(&path).ok()??;
        Some(AgentRun {
            activity: if is_running { Activity::Working } else { Activity::Exited },
            status: status.or(Some(KILLED)).filter(|_| !is_running),
            task,
            started,
            ended,
        })
    }
}

impl AgentRun {
    fn of(job: Job, spec: &Spec) -> Self {
        let activity = if job.status.is_some() { Activity::Exited } else { job.activity.unwrap_or(Activity::Working) };
        let task = prompt_of(spec, &job.command, job.has_terminal).or(job.topic);
        Self { activity, task, status: job.status, started: job.started, ended: job.ended }
    }
}

/// `None` if its agent has never run.
pub fn agent_run(sandbox: &Sandbox, spec: &Spec) -> Result<Option<AgentRun>> {
    let jobs = jobs::list(sandbox)?.into_iter().filter(|job| job.options.is_agent).map(|job| AgentRun::of(job, spec));
    let urgency = |run: &AgentRun| {
        [Activity::Idle, Activity::Working, Activity::Waiting].iter().position(|it| *it == run.activity)
    };
    Ok(Foreground::latest(sandbox).into_iter().chain(jobs).max_by_key(|run| (urgency(run), run.started)))
}

/// `None` if its agent has never run, or that cannot be read.
pub fn of(sandbox: &Sandbox) -> Option<Activity> {
    Some(agent_run(sandbox, &sandbox.spec().ok()?).ok()??.activity)
}

/// Reads the heads for one listing. Opening a repository is most of a row's cost, so each folder's is opened once.
#[derive(Default)]
pub struct Heads(HashMap<String, Option<CheckedOut>>);

impl Heads {
    /// In the user's own folder, the commits are those made during `run`.
    pub fn of(&mut self, sandbox: &Sandbox, spec: &Spec, run: Option<&AgentRun>) -> Head {
        let head = if spec.clone.is_some() {
            Head::load(&sandbox.head_path()).ok().flatten()
        } else {
            self.in_folder(spec, run)
        };
        head.unwrap_or_default()
    }

    fn in_folder(&mut self, spec: &Spec, run: Option<&AgentRun>) -> Option<Head> {
        let read = |folder: &String| Repository::around(Path::new(folder)).ok()?.map(CheckedOut::read);
        let checked_out = self.0.entry(spec.project_share()?.host.clone()).or_insert_with_key(read).as_ref()?;
        Some(Head {
            branch: checked_out.branch.clone(),
            commits: run.and_then(|run| checked_out.guest_commits(run.started, run.ended)),
            is_clean: false,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_prompt_is_found_among_an_agents_flags() {
        let of = |words: &[&str]| prompt(&Vec::from_iter(words.iter().map(ToString::to_string)));
        assert_eq!(of(&["-p", "fix\n  the tests", "--model", "big"]).unwrap(), "fix the tests");
        assert_eq!(of(&["exec", "refactor"]).unwrap(), "refactor");
        assert_eq!([of(&[]), of(&["--continue"]), of(&["--resume", "1f2e"])], [None, None, None]);
    }

    #[test]
    fn the_fixtures_open() {
        let fixtures = sbx_testing::Fixtures::new();
        let sandbox = crate::stored_formats::fixture_sandbox(&fixtures, "cloned");
        let spec = sandbox.spec().unwrap();
        let run = agent_run(&sandbox, &spec).unwrap().unwrap();
        assert_eq!((run.activity, run.status, run.task.as_deref()), (Activity::Exited, Some(0), Some("fix it")));
        let head = Heads::default().of(&sandbox, &spec, None);
        assert!(head == Head { branch: Some("main".into()), commits: Some(1), is_clean: false });
    }
}
