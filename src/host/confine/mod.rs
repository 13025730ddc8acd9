//! The one way to start a process that a guest can reach.
//!
//! The parent runs this executable again with an empty environment and chosen descriptors. The
//! child gives up all else before it looks at anything of the guest's, and dies with its parent.

pub(crate) mod child;
mod lifeline;
mod probe;
#[cfg(any(target_os = "macos", test))]
pub(crate) mod seatbelt;

pub use child::{Passed, allow_many_descriptors, descriptor_limit, own_executable};
pub use probe::{Findings, probe};

use crate::os;
use anyhow::{Context, Result};
use lifeline::Lifeline;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::io::Write;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::ExitCode;
use tracing::level_filters::LevelFilter;

const SUBCOMMAND: &str = "__confined";

/// What a process is for, which decides its system calls and limits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    FileServer,
    Vmm,
    Qemu,
}

impl Role {
    /// Those that this system has.
    #[cfg(target_os = "linux")]
    pub const ALL: [Self; 3] = [Self::FileServer, Self::Vmm, Self::Qemu];
    #[cfg(target_os = "macos")]
    pub const ALL: [Self; 2] = [Self::FileServer, Self::Qemu];

    /// `sbx doctor --json` has these as keys.
    pub fn name(self) -> &'static str {
        match self {
            Self::FileServer => "file-server",
            Self::Vmm => "monitor",
            Self::Qemu => "qemu",
        }
    }

    /// The role that this process was started in, if any.
    pub fn of_this_process() -> Option<Self> {
        let mut arguments = std::env::args_os().skip(1);
        let name = arguments.next().filter(|first| first == SUBCOMMAND).and(arguments.next())?;
        Self::ALL.into_iter().find(|role| name == role.name())
    }
}

/// What a confined process may do with a file, or with what is beneath a folder.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Access {
    Read,
    Execute,
    Write,
    Device,
}

/// How far the host keeps a confined process to the files that it was granted.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Confinement {
    Enforced,
    /// Landlock's first version forbids every move between folders, so the file server has to go without.
    Partial,
    Missing,
}

impl Confinement {
    pub fn of_this_host() -> Self {
        os::confine::confinement()
    }

    pub fn describe(self) -> &'static str {
        match self {
            Self::Enforced => os::confine::MECHANISM,
            Self::Partial => "seccomp; this kernel's Landlock is too old for the file server",
            Self::Missing => "seccomp only; this kernel has no Landlock",
        }
    }

    /// What a user can do if no process can be confined at all.
    pub const REQUIREMENT: &str = os::confine::REQUIREMENT;
}

/// It holds no secret, since it may pass through a disk.
#[derive(Serialize, Deserialize)]
struct ChildSpec<T> {
    lifeline: Option<Lifeline>,
    grants: Vec<(Passed, Access)>,
    log_level: String,
    work: Work<T>,
}

#[derive(Serialize, Deserialize)]
enum Work<T> {
    Job(T),
    Probe(probe::Probe),
}

pub struct Launch {
    role: Role,
    descriptors: Vec<OwnedFd>,
    grants: Vec<(Passed, Access)>,
}

impl Launch {
    pub fn new(role: Role) -> Self {
        Self { role, descriptors: Vec::new(), grants: Vec::new() }
    }

    /// Hands a descriptor to the child, where it keeps its number.
    pub fn pass(&mut self, descriptor: impl Into<OwnedFd>) -> Passed {
        let descriptor = descriptor.into();
        let passed = Passed::of(&descriptor);
        self.descriptors.push(descriptor);
        passed
    }

    /// Lets the child open this file, or what is beneath this folder.
    pub fn grant(&mut self, place: OwnedFd, access: Access) {
        let passed = self.pass(place);
        self.grants.push((passed, access));
    }

    /// The same by path, if it exists.
    pub fn grant_path(&mut self, path: impl AsRef<Path>, access: Access) {
        if let Ok(place) = rustix::fs::open(path.as_ref(), os::confine::OPEN_FOR_GRANT, rustix::fs::Mode::empty()) {
            self.grant(place, access);
        }
    }

    /// The child may be killed when the calling thread ends, so call this from one that lasts.
    pub fn spawn(self, job: impl Serialize, output: &OwnedFd) -> Result<tokio::process::Child> {
        self.start(Work::Job(job), output)
    }

    fn start(mut self, work: Work<impl Serialize>, output: &OwnedFd) -> Result<tokio::process::Child> {
        let lifeline = if crate::is_portable() { Some(Lifeline::attach(&mut self)?) } else { None };
        let spec = ChildSpec { lifeline, grants: self.grants, log_level: LevelFilter::current().to_string(), work };
        let order = crate::memory::file("sbx-order", &serde_json::to_vec(&spec)?)?;
        let mut command = own_executable(&[SUBCOMMAND, self.role.name()])?;
        command.stdin(order).stdout(output.try_clone()?).stderr(output.try_clone()?);
        child::tie(&mut command, &self.descriptors);
        let child = tokio::process::Command::from(command).kill_on_drop(true).spawn();
        child.with_context(|| format!("cannot start the {} process", self.role.name()))
    }
}

/// Sets up a confined child's logging, at the level of the process that started it.
pub type InitLogging = fn(LevelFilter);

/// The child's side: confines this process, and only then runs `work` on the job that it was sent.
///
/// Call it before any thread starts.
pub fn enter<T: DeserializeOwned>(role: Role, init_logging: InitLogging, work: fn(T) -> Result<()>) -> ExitCode {
    let run = || {
        let order: ChildSpec<T> = serde_json::from_reader(std::io::stdin().lock())?;
        init_logging(order.log_level.parse()?);
        if let Some(lifeline) = order.lifeline {
            lifeline.watch().context("cannot watch the parent process")?;
        }
        child::limit(role).context("cannot set limits")?;
        os::confine::restrict(role, order.grants)?;
        match order.work {
            Work::Job(job) => work(job),
            Work::Probe(probe) => probe.report(),
        }
    };
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // Not through `tracing`, which may not be set up. If this fails too, the exit status still tells.
            let _ = writeln!(std::io::stderr(), "sbx {}: {error:#}", role.name());
            ExitCode::FAILURE
        }
    }
}
