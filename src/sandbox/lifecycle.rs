//! A command's side of starting, stopping and asking a sandbox.
//!
//! Listing and stopping need only the supervisor's lock, so they work on one that hangs.

use super::control::{self, Answer, Call, Envelope, Order, Outcome, Run, Status};
use super::grants::Handover;
use super::jobs::Manner;
use super::machine::{NoBoot, POWER_OFF_PATIENCE};
use super::provision::{self, Inheritance};
use super::{Environment, Sandbox, Spec, block_on, supervisor};
use crate::error::{Hinted, Report, hinted};
use crate::protocol::{self, Exec};
use crate::registry::Registries;
use crate::stored::Format;
use crate::workspace::guard::Outside;
use anyhow::{Context, Result, anyhow};
use rustix::process::{Flock, FlockType, Pid, Signal};
use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;
use std::time::{Duration, Instant};
use tokio::net::UnixStream;

const POLL: Duration = Duration::from_millis(2);
const LEAST_ROOM: u64 = 16 << 20;
/// The host's proxy, and the way to its keychain.
const PASSED_ON: [&str; 6] =
    ["http_proxy", "https_proxy", "all_proxy", "no_proxy", "dbus_session_bus_address", "xdg_runtime_dir"];

pub enum Command {
    /// It ends with its client.
    Tied(Exec),
    Job(Exec, Manner),
    Running(u32),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Urgency {
    /// The guest gets to flush its disk.
    Gently,
    Now,
}

impl Sandbox {
    /// The holder of the lock. Its id is unknown from another PID namespace.
    fn supervisor(&self) -> Option<Option<Pid>> {
        let lock = File::open(self.lock_path()).ok()?;
        rustix::process::fcntl_getlk(lock, &Flock::from(FlockType::WriteLock)).ok()?.map(|held| held.pid)
    }

    pub fn is_running(&self) -> bool {
        self.supervisor().is_some()
    }

    pub fn is_paused(&self) -> bool {
        self.memory().exists()
    }

    pub fn state(&self) -> &'static str {
        if self.is_running() {
            "running"
        } else if self.is_paused() {
            "paused"
        } else {
            "stopped"
        }
    }

    /// `None` unless it has finished starting.
    pub fn run(&self) -> Option<Run> {
        let holder = self.supervisor()?;
        let is_current = |run: &Run| holder.is_none_or(|pid| pid.as_raw_pid() as u32 == run.pids.supervisor);
        Run::load(&self.run_path()).ok()?.filter(is_current)
    }

    /// The outer error is a lost connection; the inner one is the supervisor's.
    pub(super) async fn call(&self, call: Call) -> Result<(Result<Status>, UnixStream)> {
        let socket = self.with_socket(|path| std::os::unix::net::UnixStream::connect(path))?;
        socket.set_nonblocking(true)?;
        let mut socket = UnixStream::from_std(socket)?;
        protocol::send(&mut socket, &Envelope { version: control::VERSION, call }).await?;
        let answer: Answer = protocol::receive(&mut socket, protocol::MAX_REQUEST).await?;
        Ok((answer.map_err(Into::into), socket))
    }

    /// `None` unless it answers promptly. Asking has it follow its files at once, and brings its logs up to date.
    pub fn status(&self) -> Option<Status> {
        let ask = async { tokio::time::timeout(Duration::from_secs(1), self.call(Call::Flush)).await??.0 };
        self.run().and_then(|_| block_on(ask).ok())
    }

    /// Has a running one bring its usage up to date, if it answers promptly.
    pub fn measure(&self) {
        let ask = async { tokio::time::timeout(Duration::from_secs(1), self.call(Call::Measure)).await??.0 };
        self.run().map(|_| block_on(ask));
    }

    pub fn pause(&self) -> Result<()> {
        loop {
            match self.supervisor() {
                None if self.is_paused() => return Ok(()),
                None => {
                    return Err(hinted(format!("{} is not running", self.name), format!("sbx start {}", self.name)));
                }
                Some(_) => block_on(self.call(Call::Pause)).map_or(Ok(()), |(status, _)| status.map(drop))?,
            }
            std::thread::sleep(POLL);
        }
    }

    /// How many commands are attached.
    pub fn attached(&self) -> Option<usize> {
        self.status().map(|status| status.attached)
    }

    /// Starts a command or joins one, and returns the connection that carries its frames.
    pub async fn exec(&self, command: Command) -> Result<UnixStream> {
        let call = match command {
            Command::Tied(exec) => Call::Exec(exec),
            Command::Job(exec, manner) => Call::Launch(exec, manner),
            Command::Running(job) => Call::Attach(job),
        };
        let called = self.call(call).await.with_context(|| format!("cannot reach {}", self.name));
        let (status, socket) = called.hint(format!("sbx start {}", self.name))?;
        status.map(|_| socket)
    }

    /// A guest takes a full host disk for a broken one of its own, and loses what it had not yet written.
    pub fn check_room(&self) -> Result<()> {
        match rustix::fs::statvfs(&self.folder) {
            Ok(disk) if disk.f_blocks > 0 && disk.f_bavail.saturating_mul(disk.f_frsize) < LEAST_ROOM => Err(anyhow!(
                "{} cannot write to its disk, so its newest files are at risk: No space left on device",
                self.name
            )),
            _ => Ok(()),
        }
    }

    /// The error for a command whose connection was lost.
    pub fn interrupted(&self) -> anyhow::Error {
        let has_stopped = wait_until(Duration::from_secs(2), || !self.is_running());
        let console = std::fs::read_to_string(self.console_path()).ok().filter(|_| has_stopped).unwrap_or_default();
        let panic = console.lines().find_map(|line| line.split_once("Kernel panic - not syncing: "));
        let cause = panic.map(|(_, reason)| format!(": its kernel panicked ({reason})")).unwrap_or_default();
        if self.is_paused() {
            return hinted(
                format!("{} was paused while the command ran", self.name),
                format!("sbx resume {}", self.name),
            );
        }
        let hint = format!("run it again; the guest's last words are in {}", self.console_path().display());
        hinted(format!("{} stopped while the command ran{cause}", self.name), hint)
    }

    /// A paused one has flushed its disk, so its memory is simply dropped.
    pub fn stop(&self, urgency: Urgency) -> Result<()> {
        self.end_processes(urgency)?;
        if urgency == Urgency::Gently { self.memory().discard() } else { Ok(()) }
    }

    fn end_processes(&self, urgency: Urgency) -> Result<()> {
        let Some(holder) = self.supervisor() else { return Ok(()) };
        let pid = holder
            .ok_or_else(|| hinted(format!("{} was started from another container", self.name), "stop it there"))?;
        let children = self.run().map(|run| [run.pids.vm, run.pids.file_server]).unwrap_or_default();
        let steps = [
            (Signal::TERM, POWER_OFF_PATIENCE + Duration::from_secs(5)),
            (Signal::QUIT, Duration::from_secs(3)),
            (Signal::KILL, POWER_OFF_PATIENCE),
        ];
        for (signal, patience) in steps.into_iter().skip(usize::from(urgency == Urgency::Now)) {
            let _ = (rustix::process::kill_process(pid, signal), rustix::process::kill_process(pid, Signal::CONT));
            if wait_until(patience, || self.supervisor() != Some(holder)) {
                // A supervisor that was killed could not wait for its children to follow it.
                wait_until(Duration::from_secs(2), || children.iter().flatten().all(|&child| has_ended(child)));
                return Ok(());
            }
        }
        Err(hinted(
            format!("the supervisor of {} does not end", self.name),
            "check for a disk or network mount that hangs",
        ))
    }
}

fn has_ended(pid: u32) -> bool {
    !std::fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| !line.is_empty())
}

fn wait_until(patience: Duration, is_done: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    while !is_done() {
        if start.elapsed() > patience {
            return false;
        }
        std::thread::sleep(POLL);
    }
    true
}

impl Environment<'_> {
    /// Those that the sandbox is using, or would use if it started now.
    pub fn registries_of(&self, sandbox: &Sandbox) -> Result<Registries> {
        sandbox.run().map_or_else(|| self.registries(&sandbox.image()), |run| Ok(run.registries))
    }

    /// Returns once the sandbox takes commands, and has this process's exported keys.
    pub fn start(&self, sandbox: &Sandbox) -> Result<()> {
        self.start_for(sandbox, false)
    }

    pub(super) fn start_for(&self, sandbox: &Sandbox, follow_owner: bool) -> Result<()> {
        let spec = sandbox.spec()?;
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
        self.set_up(sandbox, &spec)
    }

    /// False if another command started it first.
    fn launch(&self, sandbox: &Sandbox, spec: &Spec, handover: &Handover, follow_owner: bool) -> Result<bool> {
        self.on_engine(self.backend.get().unwrap_or(spec.backend), |engine| {
            let inheritance = Inheritance::gather(self.registries(&sandbox.image())?)?;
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
