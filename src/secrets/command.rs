//! Gets a secret from a command of the user's, such as `op read` or `gh auth token`.

use crate::Secret;
use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process_group};
use sbx_base::error::hinted;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::io::Read;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

const COMMAND_TIMEOUT: Duration = Duration::from_secs(60);

/// The environment variables of the last command that the user ran. A supervisor has none of its own.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct CommandEnv {
    variables: BTreeMap<String, String>,
    /// False once it has been sent to a supervisor. What a program prints may be a secret, and must stay out of that one's log.
    #[serde(skip)]
    shows_errors: bool,
}

impl CommandEnv {
    /// Its `PATH` has no relative folder, and none in `shared`, where a guest could plant the program.
    pub fn new(env: &sbx_base::env::Env, shared: &[&Path]) -> Self {
        let text = |(name, value): (&std::ffi::OsString, &std::ffi::OsString)| {
            Some((name.to_str()?.to_owned(), value.to_str()?.to_owned()))
        };
        let mut variables: BTreeMap<String, String> = env.variables.iter().filter_map(text).collect();
        let is_safe = |folder: &&str| {
            let forms = [PathBuf::from(folder), Path::new(folder).canonicalize().unwrap_or_default()];
            folder.starts_with('/') && !shared.iter().any(|share| forms.iter().any(|form| form.starts_with(share)))
        };
        let path =
            Vec::from_iter(variables.get("PATH").iter().flat_map(|path| path.split(':')).filter(is_safe)).join(":");
        variables.insert("PATH".into(), if path.is_empty() { "/usr/bin:/bin".into() } else { path });
        variables.remove("PWD");
        Self { variables, shows_errors: true }
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.variables.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// In `/`, so that it reads no project's settings, and in a process group of its own.
    pub fn shell(&self, line: &str) -> Command {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", line]).env_clear().envs(&self.variables).current_dir("/").process_group(0);
        if !self.shows_errors {
            shell.stderr(Stdio::null());
        }
        shell
    }

    /// What it prints besides goes to the standard error of the user's command.
    pub fn run(&self, line: &str) -> Result<Secret> {
        let mut shell = self.shell(line);
        let mut child = shell.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().context("cannot start /bin/sh")?;
        let group = Pid::from_child(&child);
        let (running, ended) = channel::<()>();
        let watchdog = std::thread::spawn(move || {
            ended.recv_timeout(COMMAND_TIMEOUT) == Err(RecvTimeoutError::Timeout)
                && kill_process_group(group, Signal::KILL).is_ok()
        });
        let mut output = Vec::new();
        child.stdout.take().context("it has a pipe")?.take(1 << 20).read_to_end(&mut output)?;
        let status = child.wait()?;
        drop(running);
        if !status.success() {
            let timed_out = watchdog.join().unwrap_or(false);
            tracing::warn!(%status, timed_out, "a secret's command failed");
            let how = if timed_out { "took over 60 s".into() } else { format!("failed ({status})") };
            return Err(hinted(format!("the secret's command {how}"), "run it yourself, in /; it gets no terminal"));
        }
        Secret::new(&String::from_utf8_lossy(&output)).context("cannot use what the secret's command printed")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn callers() -> sbx_base::env::Env {
        let variables = [("PATH".into(), "/usr/local/bin:/usr/bin:/bin".into())].into();
        sbx_base::env::Env { variables, ..Default::default() }
    }

    #[test]
    fn a_command_runs_away_from_the_workspace() {
        let first = PathBuf::from("/usr/local/bin");
        let env = CommandEnv::new(&callers(), &[&first]);
        assert_eq!(env.run("pwd").unwrap().reveal(), "/");
        assert!(!env.get("PATH").unwrap().split(':').any(|folder| Path::new(folder) == first));
    }

    #[test]
    fn a_command_that_fails_or_prints_no_key_gives_no_secret() {
        let env = CommandEnv::new(&callers(), &[]);
        assert!(["echo hush; exit 1", "true", "echo a; echo b"].iter().all(|line| env.run(line).is_err()));
    }
}
