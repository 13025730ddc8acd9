//! Confines a process with Landlock and seccomp.

mod files;
mod syscalls;

pub use files::confinement;

use crate::confine::child::set_limit;
use crate::confine::{Access, Passed, Role};
use anyhow::{Context, Result};
use rustix::fs::OFlags;
use rustix::process::{self, Pid, Resource, Signal};
use rustix::thread::{CapabilitySet, CapabilitySets};
use std::io;

pub const MECHANISM: &str = "Landlock and seccomp";
pub const REQUIREMENT: &str = "a kernel, or a container, that allows seccomp filters";
pub const OPEN_FOR_GRANT: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

/// For a child, between `fork` and `exec`.
pub fn die_with(parent: Pid) -> io::Result<()> {
    process::set_parent_process_death_signal(Some(Signal::KILL))?;
    if process::getppid() == Some(parent) { Ok(()) } else { Err(io::ErrorKind::BrokenPipe.into()) }
}

pub fn restrict(role: Role, grants: Vec<(Passed, Access)>) -> Result<()> {
    limit_memory(role).context("cannot set limits")?;
    drop_privileges(role).context("cannot drop privileges")?;
    files::restrict(role, grants).context("cannot apply Landlock")?;
    syscalls::restrict(role).context("cannot apply seccomp")
}

/// Private memory only: the guest's RAM is shared, but for what is mapped from a snapshot.
fn limit_memory(role: Role) -> io::Result<()> {
    let most = match role {
        Role::FileServer => 4 << 30,
        // There the guest's RAM is private too.
        Role::Qemu if crate::is_portable() => (8 << 30) + crate::system::total_memory().0,
        Role::Vmm | Role::Qemu => 8 << 30,
    };
    set_limit(Resource::Data, most)?;
    set_limit(Resource::Memlock, 0)
}

/// The capabilities matter only if sbx runs as root, who may be working on another user's folder.
fn drop_privileges(role: Role) -> io::Result<()> {
    let capabilities = match role {
        Role::FileServer => CapabilitySet::DAC_OVERRIDE | CapabilitySet::FOWNER | CapabilitySet::LEASE,
        Role::Vmm => CapabilitySet::empty(),
        Role::Qemu => CapabilitySet::DAC_OVERRIDE,
    };
    rustix::thread::set_no_new_privs(true)?;
    let kept = rustix::thread::capabilities(None)?.permitted & capabilities;
    let sets = CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() };
    Ok(rustix::thread::set_capabilities(None, sets)?)
}
