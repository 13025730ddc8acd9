//! The RPC protocol between a command and a sandbox's supervisor.

use crate::access::secret_grants::CallerSecrets;
use crate::machine::boot_error::BootError;
use crate::model::jobs::JobOptions;
use crate::model::name::Name;
use crate::model::unreachable::Unreachable;
use crate::provision::git_config::HostGit;
use crate::provision::guest_defaults::GuestDefaults;
use anyhow::Result;
use sbx_base::error::Report;
use sbx_base::home::Home;
use sbx_base::progress::Progress;
use sbx_base::size::Size;
use sbx_net::PortMapping;
use sbx_policy::Target;
use sbx_protocol::Exec;
use sbx_proxy::{ApprovalRequest, Extent};
use sbx_vmm::Engine;
use sbx_workspace::guard::ScanContext;
use serde::{Deserialize, Serialize};
use std::path::PathBuf;
use std::time::Duration;

/// A supervisor outlives an upgrade of sbx. This goes up only if an older one would misread a call.
pub const VERSION: u32 = 1;

/// The hidden subcommand that runs a supervisor.
pub const SUBCOMMAND: &str = "__supervisor";

/// A new supervisor's standard input: no secret is on its command line or in its environment.
#[derive(Serialize, Deserialize)]
pub struct SupervisorConfig {
    pub home: Home,
    pub name: Name,
    pub engine: Engine,
    pub defaults: GuestDefaults,
    pub git: HostGit,
    pub scan_context: ScanContext,
    pub caller_secrets: CallerSecrets,
    /// The warm cache's folder. Absent for a cold start.
    pub warm_cache: Option<PathBuf>,
    /// Why, if the host has failed its check of that.
    pub cannot_restore: Option<String>,
    pub audit: sbx_audit::Settings,
    pub packages: sbx_packages::Cache,
    pub disk_reserve: Option<Size>,
    /// Why each earlier try at this start failed.
    pub failed_boots: Vec<String>,
    /// Stop once the command that made this ephemeral sandbox has ended.
    pub follow_owner: bool,
}

/// How the start went. It is the one line on the supervisor's standard output.
#[derive(Serialize, Deserialize)]
pub enum Outcome {
    /// With notices for the user.
    Running(Vec<String>),
    /// Another supervisor was quicker.
    Taken,
    /// It was told to stop, or met a removal, before the guest was up.
    Stopped,
    NoBoot(BootError),
    Failed(Report),
}

impl From<anyhow::Error> for Outcome {
    fn from(error: anyhow::Error) -> Self {
        if error.is::<Unreachable>() {
            Self::Stopped
        } else if let Some(failure) = error.downcast_ref::<BootError>() {
            Self::NoBoot(failure.clone())
        } else {
            Self::Failed(Report::from(&error))
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Envelope<T> {
    pub version: u32,
    pub call: T,
}

/// Each gets one [`Response`]. A command is sent to the guest only after that, so one with no response has not run.
#[derive(Serialize, Deserialize)]
pub enum Call {
    /// Takes a command's keys, and brings the guest and its ports up to date with the sandbox's files.
    Refresh(CallerSecrets),
    /// After the response, the connection carries the command's frames.
    Exec(Exec),
    /// Like `Exec`, for a job, which outlives the connection. Of a detached one, the only frame says whether it started.
    Launch(Exec, JobOptions),
    /// Like `Exec`, for a job that is running already.
    Attach(u32),
    /// The time limit counts from now.
    BeginRun,
    /// Brings `usage.json` up to date.
    Measure,
    /// The supervisor ends if this succeeds, perhaps before it has responded.
    Pause,
    /// Like `Pause`, unless a command is attached. One that comes later waits, and then resumes the sandbox.
    PauseIfUnused,
    /// Copies the sandbox into `folder`, for a fork or a snapshot.
    Copy { folder: PathBuf, with_memory: bool },
    /// Cuts the connections that are no longer allowed, and writes out the logs.
    Flush,
    /// Takes an approval request out of the queue, and may let it through once.
    #[serde(rename = "Settle")]
    ResolveApproval {
        wanted: ApprovalRequest,
        allow_once: bool,
        #[serde(default)]
        extent: Extent,
    },
    /// Requests with no rule wait for up to this long, while the connection lasts. After the response, the client sends
    /// an [`AskerEvent`] as one byte, and the supervisor sends a byte when there is something new to ask.
    Ask(Duration),
    /// They wait for up to this long with no client, until the next `BeginRun`.
    AskDetached(Duration),
    /// Allows these until the command has finished with the connection. The supervisor hangs up once they are gone.
    SetUp(Vec<Target>),
}

impl Call {
    /// For the log, which must not have the arguments.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Refresh(_) => "Refresh",
            Self::Exec(_) => "Exec",
            Self::Launch(..) => "Launch",
            Self::Attach(_) => "Attach",
            Self::BeginRun => "BeginRun",
            Self::Measure => "Measure",
            Self::Pause => "Pause",
            Self::PauseIfUnused => "PauseIfUnused",
            Self::Copy { .. } => "Copy",
            Self::Flush => "Flush",
            Self::ResolveApproval { .. } => "ResolveApproval",
            Self::Ask(_) => "Ask",
            Self::AskDetached(_) => "AskDetached",
            Self::SetUp(_) => "SetUp",
        }
    }
}

#[derive(Clone, Copy)]
#[repr(u8)]
pub enum AskerEvent {
    KeyPressed = b'k',
    Hold = b'h',
    Release = b'r',
}

impl AskerEvent {
    pub fn from_byte(byte: u8) -> Option<Self> {
        [Self::KeyPressed, Self::Hold, Self::Release].into_iter().find(|event| *event as u8 == byte)
    }
}

/// A command to start in the guest, or to attach to.
#[derive(Clone)]
pub enum Command {
    /// It ends with its client.
    Tied(Exec),
    /// Like `Tied`, for a script of sbx's own that makes no work, and so may run while the sandbox is being removed.
    Own(Exec),
    /// It outlives its client.
    Job(Exec, JobOptions),
    /// The job with this number.
    Running(u32),
}

pub type Response = Result<Status, Report>;

#[derive(Serialize, Deserialize)]
pub struct Status {
    /// Commands that have a client.
    pub attached: usize,
    /// The jobs among them.
    pub watched: Vec<u32>,
    /// What is wrong with each file whose earlier content is in force.
    pub problems: Vec<String>,
    /// Each published port as it was asked for, and as it was bound.
    pub ports: Vec<(PortMapping, PortMapping)>,
    /// The audit log's alerts in this run.
    pub alerts: Vec<String>,
    /// Why the audit log cannot be written.
    pub unlogged: Option<String>,
    /// The read-only shares that were replaced since the guest started. A supervisor of 0.1.0 does not say.
    #[serde(default)]
    pub stale: Vec<PathBuf>,
}

impl Status {
    pub fn warn(&self, name: &Name, progress: &dyn Progress) {
        for path in &self.stale {
            let path = path.display();
            progress.notice(&format!("{path} was replaced, and {name} sees the old one until `sbx stop {name}`"));
        }
        if let Some(problem) = &self.unlogged {
            progress.notice(&format!("{name} has no network until this is corrected: {problem}"));
        }
        for problem in &self.problems {
            progress.notice(&format!("{name} keeps its old rules and keys until this is corrected: {problem}"));
        }
    }
}
