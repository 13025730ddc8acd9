//! Replays the host's edits, since inotify reports only what goes through the guest's own kernel.
//!
//! The file server knows these requests by their group id, reports success, and changes nothing.

use crate::shares::is_share;
use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Timespec, Timestamps};
use sbx_protocol::Edit;
use std::path::Path;

/// For a thread of its own, whose group it changes.
pub fn replay(edits: &[(Edit, String)]) {
    for (edit, path) in edits {
        // It often fails, since the host has changed the path again. A later edit then covers that.
        let _ = replay_one(*edit, Path::new(path));
        if let Err(error) = rustix::thread::set_thread_gid(Gid::ROOT) {
            tracing::warn!("cannot return to root's group: {error}");
        }
    }
}

fn replay_one(edit: Edit, path: &Path) -> rustix::io::Result<()> {
    let Some((parent, name)) = path.parent().zip(path.file_name()) else { return Ok(()) };
    let folder = fs::open(parent, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let open = |flags| fs::openat(&folder, name, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty());
    // On any other file system the edit would really happen. A file of one may also be mounted on the share.
    if !is_share(&folder) || (edit == Edit::Changed && !is_share(open(OFlags::PATH)?)) {
        return Ok(());
    }
    rustix::thread::set_thread_gid(Gid::from_raw(edit.group()))?;
    // The kernel reports a new modification time, by itself, as a write.
    let times = Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT },
        last_modification: Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW },
    };
    let touch = || fs::utimensat(&folder, name, &times, AtFlags::SYMLINK_NOFOLLOW);
    match edit {
        Edit::Created => fs::mknodat(&folder, name, FileType::RegularFile, Mode::empty(), 0),
        Edit::CreatedFolder => fs::mkdirat(&folder, name, Mode::empty()),
        Edit::Replaced => touch(),
        Edit::Changed => touch().and_then(|()| open(OFlags::WRONLY | OFlags::NONBLOCK).map(drop)),
        Edit::Removed => fs::unlinkat(&folder, name, AtFlags::empty()),
        Edit::RemovedFolder => fs::unlinkat(&folder, name, AtFlags::REMOVEDIR),
    }
}
