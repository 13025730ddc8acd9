//! Acts out the host's edits, since a file watcher only hears of what its own kernel does.
//!
//! The file server knows these requests by their group id, plays along, and changes nothing.

use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Timespec, Timestamps};
use sbx_protocol::Edit;
use std::path::Path;

/// For a thread of its own, whose group it changes.
pub fn act_out(edits: &[(Edit, String)]) {
    for (edit, path) in edits {
        let _ = act(*edit, Path::new(path));
        let _ = rustix::thread::set_thread_gid(Gid::ROOT);
    }
}

fn act(edit: Edit, path: &Path) -> Option<()> {
    let (folder, name) =
        (fs::open(path.parent()?, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?, path.file_name()?);
    // On any other file system, this would be no play.
    crate::guest_only::is_share(&folder).then_some(())?;
    if edit == Edit::Changed {
        // It may be a file that is mounted there.
        crate::guest_only::is_share(
            fs::openat(&folder, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty()).ok()?,
        )
        .then_some(())?;
    }
    rustix::thread::set_thread_gid(Gid::from_raw(edit.group())).ok()?;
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
        Edit::Changed => touch().and_then(|()| {
            fs::openat(
                &folder,
                name,
                OFlags::WRONLY | OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::CLOEXEC,
                Mode::empty(),
            )
            .map(drop)
        }),
        Edit::Removed => fs::unlinkat(&folder, name, AtFlags::empty()),
        Edit::RemovedFolder => fs::unlinkat(&folder, name, AtFlags::REMOVEDIR),
    }
    .ok()
}
