//! What a command and a supervisor say to each other.

use crate::access::secret_grants::CallerSecrets;
use crate::machine::boot_error::BootError;
use crate::model::jobs::JobOptions;
use crate::model::name::Name;
use crate::model::unreachable::Unreachable;
use crate::provision::guest_defaults::GuestDefaults;
use anyhow::Result;
use sbx_base::error::Report;
use sbx_base::home::Home;
use sbx_base::progress::Progress;
use sbx_net::PortMapping;
use sbx_policy::Target;
use sbx_protocol::Exec;
use sbx_proxy::ApprovalRequest;
use sbx_vmm::Engine;
use serde::{Deserialize, Serialize};
use std::path::PathBuf;

/// A supervisor outlives an upgrade of sbx. This goes up only if an older one would misread a call.
pub const VERSION: u32 = 1;

/// A new supervisor's standard input: no secret is on its command line or in its environment.
#[derive(Serialize, Deserialize)]
pub struct SupervisorConfig {
    pub home: Home,
    pub name: Name,
    pub engine: Engine,
    pub defaults: GuestDefaults,
    pub git: crate::provision::git_config::HostGit,
    pub outside: sbx_workspace::guard::ScanContext,
    pub caller_secrets: CallerSecrets,
    /// Where booted guests are kept. Absent for a cold start.
    pub shelf: Option<PathBuf>,
    pub audit: sbx_audit::Settings,
    pub packages: sbx_packages::Cache,
    pub disk_reserve: Option<sbx_base::size::Size>,
    /// Why each earlier try at this start failed.
    pub failed_boots: Vec<String>,
    /// Stop once the command that made this ephemeral sandbox has ended.
    pub follow_owner: bool,
}

/// Its standard output.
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

/// Each is answered by one [`Answer`]. A command is sent to the guest only after that, so one with no answer has not run.
#[derive(Serialize, Deserialize)]
pub enum Call {
    /// Takes a command's keys, and brings the guest and its ports up to date with the sandbox's files.
    Refresh(CallerSecrets),
    /// After the answer, the connection carries the command's frames.
    Exec(Exec),
    /// The same, for a command that outlives the connection. Of a detached one, the only frame says whether it started.
    Launch(Exec, JobOptions),
    Attach(u32),
    /// The time limit counts from now.
    BeginRun,
    /// Brings `usage.json` up to date.
    Measure,
    /// The supervisor ends if this succeeds, perhaps before it has answered.
    Pause,
    /// The same, unless a command is attached. One that comes later waits, and then resumes the sandbox.
    PauseIfUnused,
    Copy {
        folder: PathBuf,
        with_memory: bool,
    },
    /// Cuts the connections that are no longer allowed, and writes out the logs.
    Flush,
    /// Takes a refusal out of the queue, and may let it through once.
    Settle {
        wanted: ApprovalRequest,
        allow_once: bool,
    },
    /// Allows these until the command has finished with the connection. The supervisor hangs up once they are gone.
    SetUp(Vec<Target>),
}

pub type Answer = Result<Status, Report>;

#[derive(Serialize, Deserialize)]
pub struct Status {
    /// Commands that have a client.
    pub attached: usize,
    /// The jobs among them.
    pub watched: Vec<u32>,
    /// What is wrong with each file whose earlier content is in force.
    pub problems: Vec<String>,
    /// Each as it was asked for, and as it was bound.
    pub ports: Vec<(PortMapping, PortMapping)>,
    /// Those of this run.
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
        self.unlogged
            .iter()
            .for_each(|problem| progress.notice(&format!("{name} has no network until this is corrected: {problem}")));
        self.problems.iter().for_each(|problem| {
            progress.notice(&format!("{name} keeps its old rules and keys until this is corrected: {problem}"))
        });
    }
}

pub const SUBCOMMAND: &str = "__supervisor";
