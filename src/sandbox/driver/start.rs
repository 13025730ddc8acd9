//! A command's side of starting a sandbox.

use crate::access::secret_grants::CallerSecrets;
use crate::machine::boot::NoBoot;
use crate::provision::git_config::HostGit;
use crate::provision::guest_defaults::GuestDefaults;
use crate::rpc::{Call, Outcome, SupervisorConfig, Unreachable};
use crate::{Environment, Sandbox, Spec, block_on, supervisor};
use anyhow::{Context, Result};
use sbx_base::error::{Report, hinted};
use sbx_host::process::POLL;
use sbx_packages::Registries;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

/// The host's proxy, and the way to its keychain.
const PASSED_ON: [&str; 6] =
    ["http_proxy", "https_proxy", "all_proxy", "no_proxy", "dbus_session_bus_address", "xdg_runtime_dir"];

impl Environment<'_> {
    /// Those that the sandbox is using, or would use if it started now.
    pub fn registries_of(&self, sandbox: &Sandbox) -> Result<Registries> {
        sandbox.run().map_or_else(|| self.registries(&sandbox.image()), |run| Ok(run.registries))
    }

    /// Returns once the sandbox takes commands, and has this process's exported keys.
    pub fn start(&self, sandbox: &Sandbox) -> Result<()> {
        self.start_for(sandbox, false)
    }

    /// With `follow_owner`, it stops once whoever made this ephemeral sandbox has ended.
    pub fn start_for(&self, sandbox: &Sandbox, follow_owner: bool) -> Result<()> {
        retry_if_unreachable(|| self.start_once(sandbox, follow_owner), || Ok(()))
    }

    /// Does `work` in a sandbox that was running a moment ago. If that has paused, stopped or died before it took one of
    /// `work`'s commands, it is started, and `work` begins again.
    pub fn restart_for<T>(&self, sandbox: &Sandbox, work: impl FnMut() -> Result<T>) -> Result<T> {
        retry_if_unreachable(work, || self.start(sandbox))
    }

    fn start_once(&self, sandbox: &Sandbox, follow_owner: bool) -> Result<()> {
        let present = sandbox.wait_out_removal()?;
        let spec = sandbox.spec()?;
        sandbox.check_shares(&spec)?;
        self.check_ceiling(Some(&sandbox.name), &spec, sandbox.disk_size(), sandbox.run().map(|run| run.backend))?;
        let handover = CallerSecrets::gather(&spec, &self.config.registries, &self.registries_of(sandbox)?);
        spec.clone.iter().try_for_each(|cloning| self.update_source(sandbox, cloning))?;
        drop(present);
        loop {
            if !sandbox.is_running() {
                drop(sandbox.hold_off_removal()?);
                sandbox.check_room()?;
                if self.launch(sandbox, &spec, &handover, follow_owner)? {
                    break;
                }
            } else {
                match block_on(sandbox.call(Call::Refresh(handover.clone()))) {
                    Ok((status, _)) => break status?.warn(&sandbox.name, self.progress),
                    Err(error) if error.is::<Unreachable>() => {}
                    Err(error) => return Err(error),
                }
            }
            // A supervisor is on its way in or out.
            std::thread::sleep(4 * POLL);
        }
        self.make_clone(sandbox, &spec)?;
        self.place_stand_ins(sandbox, &spec)?;
        self.start_up(sandbox, &spec)?;
        self.set_up(sandbox, &spec)
    }

    /// False if another command started it first.
    fn launch(&self, sandbox: &Sandbox, spec: &Spec, handover: &CallerSecrets, follow_owner: bool) -> Result<bool> {
        self.on_engine(self.backend.get().unwrap_or(spec.backend), |engine| {
            // This may be the back end that the planned one fell back to.
            self.check_ceiling(Some(&sandbox.name), spec, sandbox.disk_size(), Some(engine.kind()))?;
            let inheritance = GuestDefaults::gather(self.registries(&sandbox.image())?, &sandbox.image())?;
            let git = HostGit::gather(spec);
            let outside = self.outside(&git, &spec.direct_shares());
            let (home, name, engine, handover) =
                (self.home.clone(), sandbox.name.clone(), engine.clone(), handover.clone());
            let _step = self.progress.wait(&format!("Starting {name}"));
            let order = SupervisorConfig {
                home,
                name,
                engine,
                inheritance,
                git,
                outside,
                handover,
                shelf: self.shelf(),
                audit: self.config.audit,
                packages: self.package_cache(),
                disk_reserve: self.config.disk_reserve,
                follow_owner,
            };
            match spawn(sandbox, &order)? {
                Outcome::Running(notices) => {
                    notices.iter().for_each(|notice| self.progress.notice(notice));
                    Ok(true)
                }
                Outcome::Taken => Ok(false),
                Outcome::Stopped => Err(sandbox.unreachable()),
                Outcome::NoBoot(Report { message, hint }) => {
                    let message = message.trim_start_matches(&format!("{NoBoot}: ")).into();
                    Err(anyhow::Error::from(Report { message, hint }).context(NoBoot))
                }
                Outcome::Failed(report) => Err(report.into()),
            }
        })
    }
}

fn retry_if_unreachable<T>(mut work: impl FnMut() -> Result<T>, restart: impl Fn() -> Result<()>) -> Result<T> {
    for _ in 0..Unreachable::MAX_RESTARTS {
        match work() {
            Err(error) if error.is::<Unreachable>() => restart()?,
            other => return other,
        }
    }
    work()
}

fn spawn(sandbox: &Sandbox, order: &SupervisorConfig) -> Result<Outcome> {
    let mut command = sbx_host::confine::own_executable(&[supervisor::SUBCOMMAND, order.name.as_str()]);
    let is_passed_on = |name: &std::ffi::OsStr| PASSED_ON.iter().any(|known| name.eq_ignore_ascii_case(known));
    command.envs(std::env::vars_os().filter(|(name, _)| is_passed_on(name)));
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(sandbox.open_system_log()?)
        .spawn()
        .context("cannot start a supervisor")?;
    let (mut input, output) = child.stdin.take().zip(child.stdout.take()).context("a supervisor has pipes")?;
    // If it ended early, its output says why.
    let _ = input.write_all(&serde_json::to_vec(order)?);
    drop(input);
    let exit = std::thread::spawn(move || child.wait());
    let mut line = String::new();
    BufReader::new(output).read_line(&mut line)?;
    if let Ok(outcome) = serde_json::from_str(&line) {
        return Ok(outcome);
    }
    let status = exit.join().ok().context("cannot wait for the supervisor")??;
    if matches!(status.signal(), Some(libc::SIGTERM | libc::SIGHUP | libc::SIGKILL)) {
        return Ok(Outcome::Stopped);
    }
    Err(hinted(
        format!("the supervisor of {} ended while it started ({status})", sandbox.name),
        format!("see {}", sandbox.system_log_path().display()),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::cell::Cell;

    /// How often work that fails so `failures` times is begun, and whether it succeeds in the end.
    fn attempts(failures: usize, error: impl Fn(&Sandbox) -> anyhow::Error) -> (usize, bool) {
        let sandbox = Sandbox { name: "box".parse().unwrap(), folder: "/nowhere".into() };
        let count = Cell::new(0);
        let work = || if count.replace(count.get() + 1) < failures { Err(error(&sandbox)) } else { Ok(()) };
        let result = retry_if_unreachable(work, || Ok(()));
        (count.get(), result.is_ok())
    }

    #[test]
    fn a_command_that_was_not_taken_is_sent_again_but_not_for_ever() {
        assert_eq!(attempts(2, |sandbox| sandbox.unreachable().context("cannot clone")), (3, true));
        assert_eq!(attempts(usize::MAX, Sandbox::unreachable), (Unreachable::MAX_RESTARTS + 1, false));
    }

    #[test]
    fn a_command_that_may_have_run_is_not_sent_again() {
        assert_eq!(attempts(1, Sandbox::interrupted), (1, false));
    }
}
