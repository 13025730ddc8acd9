//! One sandbox's folder: where each of its files is, and whether it runs.

use super::name::Name;
use super::run::Run;
use super::spec::Spec;
use crate::machine::memory_snapshot::MemorySnapshot;
use anyhow::Result;
use rustix::process::{Flock, FlockType, Pid};
use sbx_base::error::hinted;
use sbx_base::versioned_file::Format;
use sbx_image::Base;
use serde::Serialize;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

#[derive(Clone, Debug)]
pub struct Sandbox {
    pub name: Name,
    pub folder: PathBuf,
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

pub(crate) const TRASH_FOLDER: &str = "trash";
const SOCKET: &str = "supervisor.sock";

impl Sandbox {
    pub(crate) fn run_path(&self) -> PathBuf {
        self.folder.join("run.json")
    }

    /// A supervisor holds a POSIX lock on this, so the kernel can tell who it is, and that it lives.
    pub(crate) fn lock_path(&self) -> PathBuf {
        self.folder.join("supervisor.lock")
    }

    pub(crate) fn socket_path(&self) -> PathBuf {
        self.folder.join(SOCKET)
    }

    /// Lends a short name for the socket, since its real path may be too long for one.
    pub(crate) fn with_socket<T>(&self, work: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
        sbx_host::socket::with_short_path(&self.folder, SOCKET, work)
    }

    pub(crate) fn jobs_path(&self) -> PathBuf {
        self.folder.join("jobs/jobs.json")
    }

    pub(crate) fn foreground_path(&self) -> PathBuf {
        self.folder.join("foreground.json")
    }

    pub(crate) fn head_path(&self) -> PathBuf {
        self.folder.join("head.json")
    }

    /// The frames that draw a job's terminal, as it was when the job ended or its guest was saved.
    pub(crate) fn job_screen(&self, number: u32) -> PathBuf {
        self.folder.join(format!("jobs/{number}.screen"))
    }

    /// A job's frames: the older part, if it has grown long, and the newer.
    pub fn job_logs(&self, number: u32) -> [PathBuf; 2] {
        ["old", "log"].map(|ending| self.folder.join(format!("jobs/{number}.{ending}")))
    }

    pub(crate) fn spec_path(&self) -> PathBuf {
        self.folder.join("sandbox.json")
    }

    pub fn spec(&self) -> Result<Spec> {
        super::next_guest::finish(self)?;
        let missing = || hinted(format!("{} is missing", self.spec_path().display()), format!("sbx rm {}", self.name));
        Spec::load(&self.spec_path())?.ok_or_else(missing)
    }

    pub fn policy_path(&self) -> PathBuf {
        self.folder.join("policy.toml")
    }

    pub(crate) fn log_path(&self) -> PathBuf {
        self.folder.join("network.json")
    }

    pub fn console_path(&self) -> PathBuf {
        self.folder.join("console.log")
    }

    pub(crate) fn disk(&self) -> PathBuf {
        self.folder.join("disk.ext4")
    }

    /// It is there until the sandbox has run, if its disk is the default empty one. Only the disk's length counts till then.
    pub(crate) fn unused_mark(&self) -> PathBuf {
        self.folder.join("unused")
    }

    /// The memory snapshot, which exists while the sandbox is paused.
    pub(crate) fn memory_snapshot(&self) -> MemorySnapshot {
        MemorySnapshot(self.folder.join("memory"))
    }

    pub fn arch(&self) -> Result<sbx_base::arch::Arch> {
        Ok(self.image().manifest()?.arch)
    }

    pub fn image(&self) -> Base {
        Base(self.folder.join("image"))
    }

    /// The command that made an ephemeral sandbox holds a lock on this for as long as it runs.
    pub(crate) fn owner_path(&self) -> PathBuf {
        self.folder.join("owner.lock")
    }

    pub(crate) fn lock_as_owner(&self) -> Result<File> {
        let owner = File::create(self.owner_path())?;
        Ok(owner.lock().map(|()| owner)?)
    }

    /// Makes an ephemeral or a leased sandbox an ordinary one.
    pub fn keep(&self) -> Result<()> {
        fs::remove_file(self.owner_path()).or_else(|_| fs::remove_file(self.lease_path()))?;
        Spec { ephemeral: false, ..self.spec()? }.save(&self.spec_path())
    }

    pub(crate) fn usage_path(&self) -> PathBuf {
        self.folder.join("usage.json")
    }

    pub(crate) fn lease_path(&self) -> PathBuf {
        self.folder.join("lease.json")
    }

    pub fn system_log_path(&self) -> PathBuf {
        self.folder.join("supervisor.log")
    }

    pub(crate) fn label_path(&self) -> PathBuf {
        self.folder.join("label.json")
    }

    /// The holder of the lock. Its id is unknown from another PID namespace.
    pub(crate) fn supervisor(&self) -> Option<Option<Pid>> {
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
        self.memory_snapshot().exists()
    }

    pub fn state(&self) -> State {
        if self.is_running() {
            State::Running
        } else if self.is_paused() {
            State::Paused
        } else {
            State::Stopped
        }
    }

    pub fn is_stopped(&self) -> bool {
        self.state() == State::Stopped
    }

    /// `None` unless it has finished starting.
    pub fn run(&self) -> Option<Run> {
        let holder = self.supervisor()?;
        let is_current = |run: &Run| holder.is_none_or(|pid| pid.as_raw_pid() as u32 == run.pids.supervisor);
        Run::load(&self.run_path()).ok()?.filter(is_current)
    }

    pub(crate) fn source(&self) -> PathBuf {
        self.folder.join("source")
    }

    /// It is there once the guest has its clone.
    pub(crate) fn cloned_mark(&self) -> PathBuf {
        self.folder.join("cloned")
    }

    pub fn remote(&self) -> String {
        format!("sandbox-{}", self.name)
    }

    /// It is there once the guest has had the project's set-up.
    pub(crate) fn set_up_mark(&self) -> PathBuf {
        self.folder.join("set-up")
    }

    /// A supervisor removes it at each boot.
    pub(crate) fn startup_mark(&self) -> PathBuf {
        self.folder.join("started-up")
    }

    /// Has the guest's working folder from before a relink, until the kits have been told.
    pub(crate) fn moved_mark(&self) -> PathBuf {
        self.folder.join("moved-from")
    }

    /// Has the files of a relink that is decided, until each has been moved into place.
    pub(crate) fn relink_staging_dir(&self) -> PathBuf {
        self.folder.join("relink")
    }

    pub(crate) fn changes_folder(&self) -> PathBuf {
        self.folder.join("changes")
    }

    pub(crate) fn removal_lock_path(&self) -> PathBuf {
        self.folder.join("removal.lock")
    }

    /// Whether it is in the trash. It then cannot run, and another sandbox may have its name.
    pub fn is_removed(&self) -> bool {
        self.folder.parent().is_some_and(|parent| parent.ends_with(TRASH_FOLDER))
    }

    pub(crate) fn fetched_path(&self) -> PathBuf {
        self.folder.join("fetched.json")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// A supervisor holds its lock.
    Running,
    /// It has a memory snapshot.
    Paused,
    Stopped,
}

impl State {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Paused => "paused",
            Self::Stopped => "stopped",
        }
    }
}

impl std::fmt::Display for State {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(self.as_str())
    }
}
