//! Goes from a path to a descriptor with `openat2`, and back through `/proc`.

use crate::fs::{Metadata, Symlinks, last_errno};
use rustix::fs::{self, CWD, Dir, Mode, OFlags, ResolveFlags, openat2};
use rustix::io::{Errno, Result};
use std::ffi::{CStr, OsStr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// POSIX's `O_SEARCH`, as musl defines it.
pub const SEARCH: OFlags = OFlags::PATH.union(OFlags::DIRECTORY);
/// The same on every architecture, though libc does not have it for each.
pub const SYS_FCHMODAT2: libc::c_long = 452;
/// Below `PATH_MAX` even if every name is as long as it can be.
const NAMES_PER_CALL: usize = 15;

pub fn open_beneath(folder: BorrowedFd<'_>, path: &Path, flags: OFlags, symlinks: Symlinks) -> Result<OwnedFd> {
    let resolve = match symlinks {
        Symlinks::Refuse => ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS,
        Symlinks::FollowWithin => ResolveFlags::BENEATH,
    };
    openat2(folder, path, flags, Mode::empty(), resolve)
}

pub fn open_root(path: &Path) -> Result<OwnedFd> {
    openat2(CWD, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS)
}

/// A descriptor for what `names` lead to, which is not opened. There must be a name.
pub fn refer_to(root: BorrowedFd<'_>, names: &[&[u8]]) -> Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    let mut reached: Option<OwnedFd> = None;
    for steps in names.chunks(NAMES_PER_CALL) {
        let from = reached.as_ref().map_or(root, AsFd::as_fd);
        reached = Some(openat2(from, steps.join(&b'/'), flags, Mode::empty(), resolve)?);
    }
    reached.ok_or(Errno::NOENT)
}

/// A path that leads to this very file while it stays open, for a call that takes only paths.
pub fn path_to(file: impl AsFd) -> String {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd())
}

/// Where a root is now, after any rename. `None` if it was deleted.
pub fn current_path(root: impl AsFd) -> Option<PathBuf> {
    if crate::is_portable() {
        return climb(root.as_fd()).ok();
    }
    let is_linked = fs::fstat(&root).is_ok_and(|found| found.st_nlink > 0);
    std::fs::read_link(path_to(&root)).ok().filter(|_| is_linked)
}

/// Finds the path of a folder by looking for it in the one above.
fn climb(folder: BorrowedFd<'_>) -> Result<PathBuf> {
    let own = Metadata::of(folder)?;
    let above = fs::openat(folder, c"..", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    if Metadata::of(&above)?.is_same_file(&own) {
        return Ok("/".into());
    }
    let is_own = |entry: &fs::DirEntry| Metadata::at(&above, entry.file_name()).is_ok_and(|it| it.is_same_file(&own));
    let entry = Dir::read_from(&above)?.flatten().find(is_own).ok_or(Errno::NOENT)?;
    Ok(climb(above.as_fd())?.join(OsStr::from_bytes(entry.file_name().to_bytes())))
}

/// POSIX's `fchmodat` with `AT_SYMLINK_NOFOLLOW`. The kernel has it from Linux 6.6, and the C library emulates it before.
#[allow(unsafe_code)]
pub fn set_mode_at(folder: BorrowedFd<'_>, name: &CStr, mode: Mode) -> Result<()> {
    let folder = folder.as_raw_fd();
    // SAFETY: both calls only read `name`, up to its end.
    let is_set = unsafe {
        libc::syscall(SYS_FCHMODAT2, folder, name.as_ptr(), mode.bits(), libc::AT_SYMLINK_NOFOLLOW) == 0
            || (last_errno() == Errno::NOSYS
                && libc::fchmodat(folder, name.as_ptr(), mode.bits(), libc::AT_SYMLINK_NOFOLLOW) == 0)
    };
    if is_set { Ok(()) } else { Err(last_errno()) }
}
