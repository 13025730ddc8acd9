//! Confines a process with Seatbelt. There is no weaker way to fall back on.
#![allow(unsafe_code)]

use crate::confine::seatbelt::Profile;
use crate::confine::{Access, Confinement, Passed, Role};
use anyhow::{Context, Result, bail, ensure};
use rustix::fs::OFlags;
use std::ffi::{CStr, CString, c_char, c_int};
use std::os::fd::OwnedFd;
use std::ptr;

pub const MECHANISM: &str = "Seatbelt";
pub const REQUIREMENT: &str = "run sbx outside any other sandbox, since Seatbelt cannot be applied twice";
pub const OPEN_FOR_GRANT: OFlags = OFlags::RDONLY.union(OFlags::NONBLOCK).union(OFlags::CLOEXEC);

// They are in libSystem, but in no public header.
unsafe extern "C" {
    fn sandbox_init_with_parameters(
        profile: *const c_char,
        flags: u64,
        parameters: *const *const c_char,
        error: *mut *mut c_char,
    ) -> c_int;
    fn sandbox_check(pid: libc::pid_t, operation: *const c_char, filter_type: c_int, ...) -> c_int;
}

pub fn confinement() -> Confinement {
    Confinement::Enforced
}

pub fn restrict(role: Role, grants: Vec<(Passed, Access)>) -> Result<()> {
    // Seatbelt goes by the path that the kernel gives a file, which has no link in it.
    let locate = |(place, access): (Passed, Access)| Ok((rustix::fs::getpath(place.take::<OwnedFd>())?, access));
    let grants = grants.into_iter().map(locate).collect::<Result<Vec<_>>>().context("cannot locate a granted file")?;
    apply(&Profile::new(role, grants)?).context("cannot apply Seatbelt")
}

fn apply(profile: &Profile) -> Result<()> {
    let text = CString::new(profile.text.as_str())?;
    let pairs = profile.parameters.iter().flat_map(|(name, path)| [name.as_ptr(), path.as_ptr()]);
    let parameters = Vec::from_iter(pairs.chain([ptr::null()]));
    let mut error = ptr::null_mut();
    // SAFETY: the strings outlive the call, and their list ends with a null pointer.
    if unsafe { sandbox_init_with_parameters(text.as_ptr(), 0, parameters.as_ptr(), &raw mut error) } != 0 {
        ensure!(!error.is_null(), "it gave no reason");
        // SAFETY: it is a C string. It is not freed, since the process is about to exit.
        bail!("{}", unsafe { CStr::from_ptr(error) }.to_string_lossy());
    }
    // SAFETY: with no operation it reads no memory, and tells whether the process is in a sandbox.
    ensure!(unsafe { sandbox_check(libc::getpid(), ptr::null(), 0) } != 0, "the process is still unconfined");
    Ok(())
}
