//! A command's side of starting a sandbox.

use super::control::{Call, Order, Outcome};
use super::grants::Handover;
use super::lifecycle::POLL;
use super::machine::NoBoot;
use super::provision::{self, Inheritance};
use super::{Environment, Sandbox, Spec, block_on, supervisor};
use crate::error::{Hinted, Report};
use crate::registry::Registries;
use crate::workspace::guard::Outside;
use anyhow::{Context, Result, anyhow};
use std::io::{BufRead, BufReader, Write};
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
        let spec = sandbox.spec()?;
        self.check_ceiling(Some(&sandbox.name), &spec, sandbox.disk_size(), sandbox.run().map(|run| run.backend))?;
        let handover = Handover::gather(&spec, &self.config.registries, &self.registries_of(sandbox)?);
        spec.clone.iter().try_for_each(|cloning| self.update_source(sandbox, cloning))?;
        loop {
            if !sandbox.is_running() {
                sandbox.check_room()?;
                if self.launch(sandbox, &spec, &handover, follow_owner)? {
                    break;
                }
            } else if let Ok((status, _)) = block_on(sandbox.call(Call::Refresh(handover.clone()))) {
                status?.warn(&sandbox.name, self.progress);
                break;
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
    fn launch(&self, sandbox: &Sandbox, spec: &Spec, handover: &Handover, follow_owner: bool) -> Result<bool> {
        self.on_engine(self.backend.get().unwrap_or(spec.backend), |engine| {
            // This may be the back end that the planned one fell back to.
            self.check_ceiling(Some(&sandbox.name), spec, sandbox.disk_size(), Some(engine.kind()))?;
            let inheritance = Inheritance::gather(self.registries(&sandbox.image())?, &sandbox.image())?;
            let shares = spec.direct_shares();
            let outside = Outside::gather(
                &self.home,
                provision::git_configs(),
                &Vec::from_iter(shares.iter().map(|share| share.host.as_ref())),
            );
            let (home, name, engine, handover) =
                (self.home.clone(), sandbox.name.clone(), engine.clone(), handover.clone());
            let _step = self.progress.wait(&format!("Starting {name}"));
            match spawn(&Order {
                home,
                name,
                engine,
                inheritance,
                outside,
                handover,
                shelf: self.shelf(),
                audit: self.config.audit,
                packages: self.package_cache(),
                disk_reserve: self.config.disk_reserve,
                follow_owner,
            })? {
                Outcome::Running(notices) => {
                    notices.iter().for_each(|notice| self.progress.notice(notice));
                    Ok(true)
                }
                Outcome::Taken => Ok(false),
                Outcome::NoBoot(Report { message, hint }) => {
                    let message = message.trim_start_matches(&format!("{NoBoot}: ")).into();
                    Err(anyhow::Error::from(Report { message, hint }).context(NoBoot))
                }
                Outcome::Failed(report) => Err(report.into()),
            }
        })
    }
}

fn spawn(order: &Order) -> Result<Outcome> {
    let mut command = crate::confine::own_executable(&[supervisor::SUBCOMMAND, order.name.as_str()]);
    let is_passed_on = |name: &std::ffi::OsStr| PASSED_ON.iter().any(|known| name.eq_ignore_ascii_case(known));
    command.envs(std::env::vars_os().filter(|(name, _)| is_passed_on(name)));
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .context("cannot start a supervisor")?;
    let (mut input, output) = child.stdin.take().zip(child.stdout.take()).context("a supervisor has pipes")?;
    // If it ended early, its output says why.
    let _ = input.write_all(&serde_json::to_vec(order)?);
    drop(input);
    std::thread::spawn(move || child.wait());
    let mut line = String::new();
    BufReader::new(output).read_line(&mut line)?;
    serde_json::from_str(&line)
        .map_err(|_| anyhow!("the supervisor of {} was killed", order.name))
        .hint("run the command again")
}
