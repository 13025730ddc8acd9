//! A command's side of starting a sandbox.

use super::stop::{StopMode, stop};
use crate::access::secret_grants::CallerSecrets;
use crate::build::host_check::Check;
use crate::context::Context;
use crate::model::sandbox::Sandbox;
use crate::model::spec::Spec;
use crate::model::unreachable::Unreachable;
use crate::model::{changes, disk, folder_ids, removal_lock, system_log};
use crate::provision::git_config::HostGit;
use crate::provision::guest_defaults::GuestDefaults;
use crate::rpc::{Call, Outcome, SUBCOMMAND, SupervisorConfig};
use crate::{access, build, client, git, provision, setup};
use anyhow::{Context as _, Result};
use sbx_base::env::Env;
use sbx_base::error::hinted;
use sbx_base::runtime::block_on;
use sbx_host::process::POLL;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

/// The log's filter, the host's proxy, and the way to its keychain.
const PASSED_ON: [&str; 7] =
    ["sbx_log", "http_proxy", "https_proxy", "all_proxy", "no_proxy", "dbus_session_bus_address", "xdg_runtime_dir"];

/// Returns once the sandbox takes commands, and has this process's exported keys.
pub fn start(ctx: &Context<'_>, sandbox: &Sandbox) -> Result<()> {
    start_with(ctx, sandbox, StartOptions::default())
}

#[derive(Clone, Copy, Default)]
pub struct StartOptions<'a> {
    /// It stops once whoever made this ephemeral sandbox has ended.
    pub follow_owner: bool,
    /// Its kits, if the caller has parsed them already.
    pub kits: Option<&'a sbx_kit::KitStack>,
}

pub fn start_with(ctx: &Context<'_>, sandbox: &Sandbox, options: StartOptions<'_>) -> Result<()> {
    retry_if_unreachable(|| start_once(ctx, sandbox, options), || Ok(()))
}

/// Does `work` in a sandbox that was running a moment ago. If that has paused, stopped or died before it took one of
/// `work`'s commands, it is started, and `work` begins again.
pub fn restart_for<T>(ctx: &Context<'_>, sandbox: &Sandbox, work: impl FnMut() -> Result<T>) -> Result<T> {
    retry_if_unreachable(work, || start(ctx, sandbox))
}

/// Starts the sandbox for `work`. If it was stopped, it is stopped again afterwards.
pub fn while_running<T>(ctx: &Context<'_>, sandbox: &Sandbox, work: impl FnMut() -> Result<T>) -> Result<T> {
    let was_stopped = sandbox.is_stopped();
    start(ctx, sandbox)?;
    let result = restart_for(ctx, sandbox, work);
    if was_stopped && client::attached(sandbox) == Some(0) {
        stop(sandbox, StopMode::Graceful)?;
    }
    result
}

fn start_once(ctx: &Context<'_>, sandbox: &Sandbox, options: StartOptions<'_>) -> Result<()> {
    let present = removal_lock::wait_shared(sandbox)?;
    let spec = sandbox.spec()?;
    folder_ids::check_shares(sandbox, &spec)?;
    access::check_org_policy(
        ctx,
        Some(&sandbox.name),
        &spec,
        disk::size(sandbox),
        sandbox.run().map(|run| run.backend),
    )?;
    let caller_secrets = CallerSecrets::gather(ctx.env, &spec, &ctx.config.registries, &ctx.registries_of(sandbox)?);
    if let Some(cloning) = &spec.clone {
        git::update_source(ctx, sandbox, cloning)?;
    }
    drop(present);
    loop {
        if !sandbox.is_running() {
            drop(removal_lock::try_shared(sandbox)?);
            disk::check_free_space(sandbox)?;
            if launch(ctx, sandbox, &spec, &caller_secrets, options.follow_owner)? {
                break;
            }
        } else {
            match block_on(client::call(sandbox, Call::Refresh(caller_secrets.clone()))) {
                Ok((status, _)) => break status?.warn(&sandbox.name, ctx.progress),
                Err(error) if error.is::<Unreachable>() => {}
                Err(error) => return Err(error),
            }
        }
        // A supervisor is on its way in or out.
        std::thread::sleep(4 * POLL);
    }
    git::make_clone(ctx, sandbox, &spec)?;
    setup::place_env_placeholders(ctx, sandbox, &spec)?;
    setup::run_startup(ctx, sandbox, &spec, options.kits.unwrap_or(&spec.kits))
}

/// False if another command started it first.
fn launch(
    ctx: &Context<'_>,
    sandbox: &Sandbox,
    spec: &Spec,
    caller_secrets: &CallerSecrets,
    follow_owner: bool,
) -> Result<bool> {
    let mut failed_boots = Vec::new();
    build::with_backend(ctx, ctx.backend.unwrap_or(spec.backend), &sandbox.image(), |engine, verdict| {
        verdict.permits(&changes::served_shares(sandbox, spec)?)?;
        let cannot_restore = verdict.passed(&[Check::Restore]).err().map(|failure| failure.to_string());
        // This may be the backend that the planned one fell back to.
        access::check_org_policy(ctx, Some(&sandbox.name), spec, disk::size(sandbox), Some(engine.kind()))?;
        let defaults = GuestDefaults::gather(ctx.env, ctx.registries(&sandbox.image())?, &sandbox.image())?;
        let git = HostGit::gather(ctx.env, spec);
        let scan_context = provision::scan_context(ctx, &git, &spec.direct_shares());
        let _step = ctx.progress.wait(&format!("Starting {}", sandbox.name));
        let config = SupervisorConfig {
            home: ctx.home.clone(),
            name: sandbox.name.clone(),
            engine: engine.clone(),
            defaults,
            git,
            scan_context,
            caller_secrets: caller_secrets.clone(),
            warm_cache: ctx.warm_cache().filter(|_| cannot_restore.is_none()),
            cannot_restore,
            audit: ctx.config.audit,
            packages: ctx.package_cache(),
            disk_reserve: ctx.config.disk_reserve,
            failed_boots: failed_boots.clone(),
            follow_owner,
        };
        match spawn(ctx.env, sandbox, &config)? {
            Outcome::Running(notices) => {
                for notice in &notices {
                    ctx.progress.notice(notice);
                }
                Ok(true)
            }
            Outcome::Taken => Ok(false),
            Outcome::Stopped => Err(client::unreachable(sandbox)),
            Outcome::NoBoot(failure) => {
                failed_boots.push(failure.cause.clone());
                Err(failure.with_hint())
            }
            Outcome::Failed(report) => Err(report.into()),
        }
    })
}

fn retry_if_unreachable<T>(mut work: impl FnMut() -> Result<T>, restart: impl Fn() -> Result<()>) -> Result<T> {
    for _ in 0..Unreachable::MAX_RESTARTS {
        match work() {
            Err(error) if error.is::<Unreachable>() => {
                tracing::warn!("starting again, since {error}");
                restart()?;
            }
            other => return other,
        }
    }
    work()
}

fn spawn(env: &Env, sandbox: &Sandbox, config: &SupervisorConfig) -> Result<Outcome> {
    tracing::debug!("starting a supervisor; `sbx logs {} --system -f` shows its steps", sandbox.name);
    let mut command = sbx_host::confine::own_executable(&[SUBCOMMAND, config.name.as_str()])?;
    let is_passed_on = |name: &std::ffi::OsStr| PASSED_ON.iter().any(|known| name.eq_ignore_ascii_case(known));
    command.envs(env.variables.iter().filter(|(name, _)| is_passed_on(name)));
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(system_log::open(sandbox)?)
        .spawn()
        .context("cannot start a supervisor")?;
    let (mut input, output) = child.stdin.take().zip(child.stdout.take()).context("a supervisor has pipes")?;
    // If it ended early, its output says why.
    let _ = input.write_all(&serde_json::to_vec(config)?);
    drop(input);
    let exit = std::thread::spawn(move || child.wait());
    let mut line = String::new();
    BufReader::new(output).read_line(&mut line)?;
    if let Ok(outcome) = serde_json::from_str(&line) {
        return Ok(outcome);
    }
    let status = exit.join().ok().context("cannot wait for the supervisor")??;
    // It could not log that itself.
    system_log::append(sandbox, &format!("the supervisor ended while it started ({status})"));
    if matches!(status.signal(), Some(libc::SIGTERM | libc::SIGHUP | libc::SIGKILL)) {
        return Ok(Outcome::Stopped);
    }
    Err(hinted(
        format!("the supervisor of {} ended while it started ({status})", sandbox.name),
        format!("sbx logs {} --system", sandbox.name),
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
        assert_eq!(attempts(2, |sandbox| client::unreachable(sandbox).context("cannot clone")), (3, true));
        assert_eq!(attempts(usize::MAX, client::unreachable), (Unreachable::MAX_RESTARTS + 1, false));
    }

    #[test]
    fn a_command_that_may_have_run_is_not_sent_again() {
        assert_eq!(attempts(1, client::interrupted), (1, false));
    }
}
