//! What a child inherits: descriptors, limits, capabilities and its parent's fate.
#![allow(unsafe_code)]

use super::Role;
use rustix::io::FdFlags;
use rustix::process::{self, Resource, Rlimit, Signal};
use rustix::thread::{CapabilitySet, CapabilitySets};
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
pub fn own_executable(arguments: &[&str]) -> Command {
    // The running file, even if an upgrade has replaced it on disk.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("sbx").args(arguments).env_clear().current_dir("/");
    if crate::is_portable() {
        command.env(crate::portable::VARIABLE, "1");
    }
    let prepare = || {
        process::setsid()?;
        // SAFETY: these only set a flag on descriptors, open or not. Linux before 5.11 needs the loop.
        unsafe {
            if libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) != 0 {
                (3..4096).for_each(|number| _ = libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC));
            }
        }
        Ok(())
    };
    // SAFETY: the closure only makes system calls; it neither allocates nor takes a lock.
    unsafe { command.pre_exec(prepare) };
    command
}

/// How many descriptors this process may have open.
pub fn descriptor_limit() -> usize {
    process::getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize)
}

/// Raises this process's own limit as far as it may.
pub fn allow_many_descriptors() {
    let most = process::getrlimit(Resource::Nofile).maximum;
    let _ = process::setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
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
    let parent = process::getpid();
    let prepare = move || {
        for &number in &numbers {
            // SAFETY: the caller keeps the descriptors open until the child has started.
            rustix::io::fcntl_setfd(unsafe { BorrowedFd::borrow_raw(number) }, FdFlags::empty())?;
        }
        block_shutdown_signals()?;
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        if process::getppid() == Some(parent) { Ok(()) } else { Err(io::ErrorKind::BrokenPipe.into()) }
    };
    // SAFETY: the closure only makes system calls; it neither allocates nor takes a lock.
    unsafe { command.pre_exec(prepare) };
}

pub(super) fn limit(role: Role) -> io::Result<()> {
    // Private memory only: the guest's RAM is shared, but for what is mapped from a snapshot. The capabilities
    // matter only if sbx runs as root, who may be working on another user's folder.
    let (descriptors, memory, capabilities) = match role {
        Role::FileServer => {
            (1 << 20, 4 << 30, CapabilitySet::DAC_OVERRIDE | CapabilitySet::FOWNER | CapabilitySet::LEASE)
        }
        Role::Vmm => (1024, 8 << 30, CapabilitySet::empty()),
        Role::Qemu => (4096, 8 << 30, CapabilitySet::DAC_OVERRIDE),
    };
    let limits =
        [(Resource::Nofile, descriptors), (Resource::Data, memory), (Resource::Core, 0), (Resource::Memlock, 0)];
    for (resource, wanted) in limits {
        let value = Some(process::getrlimit(resource).maximum.map_or(wanted, |hard| hard.min(wanted)));
        process::setrlimit(resource, Rlimit { current: value, maximum: value })?;
    }
    rustix::thread::set_no_new_privs(true)?;
    let kept = rustix::thread::capabilities(None)?.permitted & capabilities;
    let sets = CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() };
    Ok(rustix::thread::set_capabilities(None, sets)?)
}
