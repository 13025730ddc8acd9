//! A command's side of stopping, pausing and asking a sandbox.
//!
//! Listing and stopping need only the supervisor's lock, so they work on one that hangs.

use crate::machine::boot::POWER_OFF_PATIENCE;
use crate::model::jobs::JobOptions;
use crate::rpc::{self, Answer, Call, Envelope, Run, Status, Unreachable};
use crate::{Role, Sandbox, block_on};
use anyhow::{Result, anyhow};
use rustix::process::{Flock, FlockType, Pid, Signal};
use sbx_base::error::hinted;
use sbx_base::versioned_file::Format;
use sbx_host::process::{self, POLL, wait_until};
use sbx_protocol::Exec;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::sync::Mutex;
use std::time::Duration;
use tokio::net::UnixStream;

const LEAST_ROOM: u64 = 16 << 20;

#[derive(Clone)]
pub enum Command {
    /// It ends with its client.
    Tied(Exec),
    /// The same, for a script of sbx's own that makes no work, and so may run while the sandbox is being removed.
    Own(Exec),
    Job(Exec, JobOptions),
    Running(u32),
}

#[derive(Clone, Copy, PartialEq)]
pub enum StopMode {
    /// The guest gets to flush its disk.
    Graceful,
    Force,
}

/// The device and inode of the supervisor's lock file, in the process that holds it.
static OWN_LOCK: Mutex<Option<(u64, u64)>> = Mutex::new(None);

/// A process loses a POSIX lock when it closes any descriptor of that file. So while this lives, asking who holds
/// the lock does not open it.
pub(crate) struct SupervisorLock {
    _file: File,
}

impl SupervisorLock {
    /// `file` is locked.
    pub(crate) fn new(file: File) -> io::Result<Self> {
        let found = file.metadata()?;
        *sbx_base::sync::lock(&OWN_LOCK) = Some((found.dev(), found.ino()));
        Ok(Self { _file: file })
    }
}

impl Drop for SupervisorLock {
    fn drop(&mut self) {
        *sbx_base::sync::lock(&OWN_LOCK) = None;
    }
}

impl Sandbox {
    /// The holder of the lock. Its id is unknown from another PID namespace.
    fn supervisor(&self) -> Option<Option<Pid>> {
        let is_at_path = |own| self.lock_path().metadata().is_ok_and(|found| (found.dev(), found.ino()) == own);
        if sbx_base::sync::lock(&OWN_LOCK).is_some_and(is_at_path) {
            return Some(Some(rustix::process::getpid()));
        }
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

    /// The outer error is the connection's, and [`Unreachable`] if that was lost. The inner one is the supervisor's.
    pub(crate) async fn call(&self, call: Call) -> Result<(Result<Status>, UnixStream)> {
        use ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, NotFound, UnexpectedEof};
        match self.exchange(call).await {
            Err(error) => match error.downcast_ref().map(io::Error::kind) {
                Some(NotFound | ConnectionRefused | ConnectionReset | BrokenPipe | UnexpectedEof) => {
                    Err(self.unreachable())
                }
                _ => Err(error.context(format!("cannot reach {}", self.name))),
            },
            answered => answered,
        }
    }

    pub(crate) fn unreachable(&self) -> anyhow::Error {
        let hint = format!("run it again; {} says why it stopped", self.system_log_path().display());
        sbx_base::error::with_next_step(Unreachable(format!("{} stopped before it took the command", self.name)), hint)
    }

    async fn exchange(&self, call: Call) -> Result<(Result<Status>, UnixStream)> {
        let socket = self.with_socket(|path| std::os::unix::net::UnixStream::connect(path))?;
        socket.set_nonblocking(true)?;
        let mut socket = UnixStream::from_std(socket)?;
        sbx_protocol::send(&mut socket, &Envelope { version: rpc::VERSION, call }).await?;
        let answer: Answer = sbx_protocol::receive(&mut socket, sbx_protocol::MAX_REQUEST).await?;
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

    /// Cuts off the commands that are attached.
    pub fn pause(&self) -> Result<()> {
        self.pause_by(|| Call::Pause)
    }

    /// Fails if a command is attached.
    pub fn pause_if_unused(&self) -> Result<()> {
        self.pause_by(|| Call::PauseIfUnused)
    }

    fn pause_by(&self, call: fn() -> Call) -> Result<()> {
        loop {
            let Some(holder) = self.supervisor() else {
                if self.is_paused() {
                    return Ok(());
                }
                return Err(hinted(format!("{} is not running", self.name), format!("sbx start {}", self.name)));
            };
            match block_on(self.call(call())) {
                Ok((status, _)) => status?,
                Err(error) if error.is::<Unreachable>() => {
                    std::thread::sleep(POLL);
                    continue;
                }
                Err(error) => return Err(error),
            };
            // It is saved. Another command may resume it at once, so its state no longer tells.
            wait_until(POWER_OFF_PATIENCE, || match holder {
                Some(pid) => process::has_ended(pid.as_raw_pid() as u32),
                None => !self.is_running(),
            });
            return Ok(());
        }
    }

    /// How many commands are attached.
    pub fn attached(&self) -> Option<usize> {
        self.status().map(|status| status.attached)
    }

    /// Starts a command or joins one, and returns the connection that carries its frames.
    pub async fn exec(&self, command: Command) -> Result<UnixStream> {
        // A removal thus either refuses the command, or finds it in the guest and ends it before it saves.
        let _admitted = if matches!(command, Command::Own(_)) { None } else { Some(self.hold_off_removal()?) };
        let call = match command {
            Command::Tied(exec) | Command::Own(exec) => Call::Exec(exec),
            Command::Job(exec, manner) => Call::Launch(exec, manner),
            Command::Running(job) => Call::Attach(job),
        };
        let (status, socket) = self.call(call).await?;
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
        wait_until(Duration::from_secs(5), || !self.is_running());
        if let Ok(spec) = self.spec()
            && let Some(lost) = self.displaced(&spec).unwrap_or_default().iter().find(|it| it.role == Role::Writable)
        {
            return lost.error().context(format!("{} was {} while the command ran", self.name, self.state()));
        }
        let cause = self.unclean_stop().map(|cause| format!(": {cause}")).unwrap_or_default();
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
    pub fn stop(&self, urgency: StopMode) -> Result<()> {
        self.end_processes(urgency)?;
        if urgency == StopMode::Graceful { self.memory().discard() } else { Ok(()) }
    }

    fn end_processes(&self, urgency: StopMode) -> Result<()> {
        let Some(holder) = self.supervisor() else { return Ok(()) };
        let pid = holder
            .ok_or_else(|| hinted(format!("{} was started from another container", self.name), "stop it there"))?;
        // A supervisor waits for its children, unless it has to be killed.
        let children = self.run().map(|run| [run.pids.vm, run.pids.file_server]).unwrap_or_default();
        let all = Vec::from_iter(children.into_iter().flatten().chain([pid.as_raw_pid() as u32]));
        let steps = [
            (Signal::TERM, POWER_OFF_PATIENCE + Duration::from_secs(8)),
            (Signal::QUIT, Duration::from_secs(3)),
            (Signal::KILL, POWER_OFF_PATIENCE),
        ];
        for (signal, timeout) in steps.into_iter().skip(usize::from(urgency == StopMode::Force)) {
            // Either fails only if it has just ended, or is not ours to end. The wait tells which.
            let _ = (rustix::process::kill_process(pid, signal), rustix::process::kill_process(pid, Signal::CONT));
            if process::wait_for_all(&all, timeout) && self.supervisor() != Some(holder) {
                return Ok(());
            }
        }
        Err(hinted(
            format!("the processes of {} do not end", self.name),
            "check for a disk or network mount that hangs",
        ))
    }
}
