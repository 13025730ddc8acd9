//! Files and folders: contained opening, metadata, renames, locks and watching.
//!
//! What the file server calls returns a bare `Errno`, allocates no error, and stays within its seccomp allowlist.

mod beneath;
mod contents;
mod entries;
mod file_ref;
mod inotify;
mod link_watches;
mod locks;
mod metadata;
mod sync;
mod volume;
mod watch;

pub use beneath::{Symlinks, kernel_too_old, open_beneath, open_root};
pub use contents::{Allocation, SeekTo, WriteAt, allocate, seek, write_vectored};
pub use entries::{DirEntry, RenameMode, make_node, read_entries, rename, seek_entries};
pub use file_ref::{FileRef, current_path, path_to, reopen};
pub use inotify::{Change, MountTable, WatchId, Watches};
pub use link_watches::{LinkWatchId, LinkWatches};
pub use locks::{LockKind, RangeLock, conflicting_range_lock, has_writer, set_range_lock};
pub use metadata::{DeviceId, FileTime, Metadata};
pub use sync::sync_file_system;
pub use volume::{fix_birth_time, has_stable_inodes, is_local};
pub use watch::{WatchBatch, WatchEvent, Watcher};

/// The error of the system call that has just failed.
fn last_errno() -> rustix::io::Errno {
    errno(std::io::Error::last_os_error())
}

/// `IO` for an error that did not come from the operating system.
pub fn errno(error: std::io::Error) -> rustix::io::Errno {
    rustix::io::Errno::from_io_error(&error).unwrap_or(rustix::io::Errno::IO)
}
