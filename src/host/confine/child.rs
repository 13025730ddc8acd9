//! What a child inherits: descriptors, limits and its parent's fate.
#![allow(unsafe_code)]

use super::Role;
use crate::os;
use rustix::io::FdFlags;
use rustix::process::{self, Resource, Rlimit};
use serde::{Deserialize, Serialize};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

/// A descriptor on its way to a child.
#[derive(Debug, Serialize, Deserialize)]
pub struct Passed(RawFd);

impl Passed {
    pub(super) fn of(descriptor: &OwnedFd) -> Self {
        Self(descriptor.as_raw_fd())
    }

    /// For a command line.
    pub fn number(self) -> RawFd {
        self.0
    }

    /// Only for the child, on a value from its job.
    pub fn take<T: From<OwnedFd>>(self) -> T {
        // SAFETY: the parent left this number open for us, and a `Passed` cannot be copied.
        unsafe { OwnedFd::from_raw_fd(self.0) }.into()
    }
}

/// This executable, in a session of its own, with no variables and none of our descriptors.
pub fn own_executable(arguments: &[&str]) -> io::Result<Command> {
    let mut command = Command::new(crate::executable::path()?);
    command.arg0("sbx").args(arguments).env_clear().current_dir("/");
    if crate::is_portable() {
        command.env(crate::portable::VARIABLE, "1");
    }
    let prepare = || {
        process::setsid()?;
        // macOS cannot mark a socket or a pipe as it makes it, so another thread may have one that is not yet marked.
        os::process::close_descriptors_on_exec();
        Ok(())
    };
    // SAFETY: the closure only makes system calls; it neither allocates nor takes a lock.
    unsafe { command.pre_exec(prepare) };
    Ok(command)
}

/// How many descriptors this process may have open.
pub fn descriptor_limit() -> usize {
    process::getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize)
}

/// Raises this process's own limit as far as it may.
pub fn allow_many_descriptors() {
    let maximum = process::getrlimit(Resource::Nofile).maximum;
    let current = maximum.into_iter().chain(os::system::descriptor_ceiling()).min();
    if let Err(error) = process::setrlimit(Resource::Nofile, Rlimit { current, maximum }) {
        tracing::debug!("cannot raise the limit on open files: {error}");
    }
}

/// A host that shuts down signals every process at once, and the guest needs its VM and file server to flush its disk.
/// The signals are blocked rather than ignored, since QEMU sets handlers of its own.
fn block_shutdown_signals() -> io::Result<()> {
    // SAFETY: a signal set is plain numbers, and the calls touch only this one.
    let result = unsafe {
        let mut signals: libc::sigset_t = std::mem::zeroed();
        libc::sigemptyset(&raw mut signals);
        for signal in [libc::SIGTERM, libc::SIGHUP, libc::SIGINT] {
            libc::sigaddset(&raw mut signals, signal);
        }
        libc::sigprocmask(libc::SIG_BLOCK, &raw const signals, std::ptr::null_mut())
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Lets the child inherit `descriptors`, and has it end when we do, and not before.
pub(super) fn tie(command: &mut Command, descriptors: &[OwnedFd]) {
    let numbers: Vec<RawFd> = descriptors.iter().map(AsRawFd::as_raw_fd).collect();
    #[cfg(target_os = "linux")]
    let parent = Some(process::getpid()).filter(|_| !crate::is_portable());
    let prepare = move || {
        for &number in &numbers {
            // SAFETY: the caller keeps the descriptors open until the child has started.
            rustix::io::fcntl_setfd(unsafe { BorrowedFd::borrow_raw(number) }, FdFlags::empty())?;
        }
        // Elsewhere the child has a lifeline.
        #[cfg(target_os = "linux")]
        if let Some(parent) = parent {
            os::confine::die_with(parent)?;
        }
        block_shutdown_signals()
    };
    // SAFETY: the closure only makes system calls; it neither allocates nor takes a lock.
    unsafe { command.pre_exec(prepare) };
}

pub(super) fn limit(role: Role) -> io::Result<()> {
    let descriptors = match role {
        Role::FileServer => 1 << 20,
        Role::Vmm => 1024,
        Role::Qemu => 4096,
    };
    set_limit(Resource::Nofile, os::system::descriptor_ceiling().map_or(descriptors, |most| most.min(descriptors)))?;
    set_limit(Resource::Core, 0)
}

/// For good, and never above the hard limit.
pub(crate) fn set_limit(resource: Resource, wanted: u64) -> io::Result<()> {
    let value = Some(process::getrlimit(resource).maximum.map_or(wanted, |hard| hard.min(wanted)));
    Ok(process::setrlimit(resource, Rlimit { current: value, maximum: value })?)
}
