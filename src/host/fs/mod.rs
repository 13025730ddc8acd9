//! Files and folders: contained opening, metadata, renames, locks and watching.
//!
//! What the file server calls returns a bare `Errno`, allocates no error, and stays within its seccomp allowlist.
//!
//! The code here is POSIX, and is what runs if [`crate::is_portable`]. Otherwise it takes Linux's short cuts. What POSIX
//! has no call for is in each system's own `fs`.

mod beneath;
mod contents;
mod entries;
mod events;
mod file_ref;
mod locks;
mod metadata;
mod support;
mod walk;
mod watch;

#[cfg(target_os = "linux")]
use crate::linux::fs as os;
#[cfg(target_os = "macos")]
use crate::macos::fs as os;

pub use beneath::{Symlinks, kernel_too_old, open_beneath, open_root};
pub use contents::{Allocation, SeekTo, WriteAt, allocate, write_vectored};
pub use entries::{DirEntry, EntryReader, RenameMode, make_node, rename};
pub use events::{Change, FileEvents, LinkWatchId, OnChange, WatchId};
pub use file_ref::FileRef;
pub use locks::{LockKind, RangeLock, conflicting_range_lock, has_writer, set_range_lock};
pub use metadata::{DeviceId, FileTime, Metadata, file_type, permissions};
#[cfg(target_os = "linux")]
pub use os::{EventQueues, PassedQueues, path_to};
pub use os::{
    birth_time, current_path, fix_birth_time, has_stable_inodes, is_local, seek, sync_file, sync_file_system,
};
pub(crate) use support::Troublesome;
pub use support::{FolderUse, check_file_system};
pub(crate) use watch::RawEvent;
pub use watch::{WatchBatch, WatchEvent, Watcher};

/// The error of the system call that has just failed.
pub(crate) fn last_errno() -> rustix::io::Errno {
    errno(std::io::Error::last_os_error())
}

/// `IO` for an error that did not come from the operating system.
pub fn errno(error: std::io::Error) -> rustix::io::Errno {
    rustix::io::Errno::from_io_error(&error).unwrap_or(rustix::io::Errno::IO)
}
