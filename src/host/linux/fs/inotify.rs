//! The kernel's events about folders' entries, and about mounts.

use super::path_to;
use crate::fs::{Change, FileRef, WatchId};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::{Errno, Result};
use std::ffi::CStr;
use std::fs::File;
use std::mem::MaybeUninit;
use std::ops::ControlFlow;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::Duration;

/// The user's editor needs watches too, from the same allowance. So each user of this takes at most a quarter, and
/// this many.
const MAX_WATCHES: usize = 30_000;
/// The least that a kernel allows by default.
const DEFAULT_ALLOWANCE: usize = 8192;
const EDITS: WatchFlags = WatchFlags::CREATE
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::MODIFY)
    .union(WatchFlags::ATTRIB)
    .union(WatchFlags::ONLYDIR);

pub struct Watches {
    pub queue: OwnedFd,
    /// How many folders it should be given.
    pub limit: usize,
}

impl Watches {
    /// Fails if the user has too many already.
    pub fn new() -> Result<Self> {
        let allowance = std::fs::read_to_string("/proc/sys/fs/inotify/max_user_watches").unwrap_or_default();
        let limit = MAX_WATCHES.min(allowance.trim().parse().unwrap_or(DEFAULT_ALLOWANCE) / 4);
        Ok(Self { queue: inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?, limit })
    }

    /// Watches the entries of `folder` for edits, but not what is beneath them.
    pub fn add_edits(&self, folder: &Path) -> Result<WatchId> {
        inotify::add_watch(&self.queue, folder, EDITS).map(WatchId)
    }

    /// The same, and for opens and closes.
    pub fn add_edits_and_opens(&self, folder: &FileRef) -> Result<WatchId> {
        let events = EDITS | WatchFlags::OPEN | WatchFlags::CLOSE_WRITE;
        inotify::add_watch(&self.queue, folder.lasting_path().ok_or(Errno::NOTSUP)?, events).map(WatchId)
    }

    pub fn add_writes(&self, file: &File) -> Result<WatchId> {
        inotify::add_watch(&self.queue, path_to(file), WatchFlags::MODIFY).map(WatchId)
    }

    pub fn remove(&self, watch: WatchId) {
        // It fails only if the watch has ended already.
        let _ = inotify::remove_watch(&self.queue, watch.0);
    }

    pub fn wait(&self, timeout: Option<Duration>) -> Result<()> {
        let timeout = timeout.map(Timespec::try_from).transpose().map_err(|_| Errno::INVAL)?;
        match poll(&mut [PollFd::new(&self.queue, PollFlags::IN)], timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(error) => Err(error),
        }
    }

    pub fn read(&self, mut each: impl FnMut(WatchId, &[u8], Change) -> ControlFlow<()>) -> bool {
        let mut has_overflowed = false;
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let mut reader = inotify::Reader::new(&self.queue, &mut buffer);
        // The error is `AGAIN`, once all are read.
        while let Ok(event) = reader.next() {
            let flags = event.events();
            has_overflowed |= flags.contains(ReadFlags::QUEUE_OVERFLOW);
            let change = Change {
                is_new: flags.intersects(ReadFlags::CREATE | ReadFlags::MOVED_TO),
                is_edit: !flags.contains(ReadFlags::OPEN),
                is_folder: flags.contains(ReadFlags::ISDIR),
                is_opened: flags.contains(ReadFlags::OPEN),
                write_closes: flags.contains(ReadFlags::CLOSE_WRITE).into(),
                removals: flags.intersects(ReadFlags::DELETE | ReadFlags::MOVED_FROM).into(),
                has_ended: flags.contains(ReadFlags::IGNORED),
            };
            let next = each(WatchId(event.wd()), event.file_name().map_or(&[], CStr::to_bytes), change);
            // What is in the buffer has left the kernel's queue, and would be lost.
            if next.is_break() && reader.is_buffer_empty() {
                break;
            }
        }
        has_overflowed
    }
}

pub struct MountTable(pub File);

impl MountTable {
    pub fn open() -> std::io::Result<Self> {
        File::open("/proc/self/mountinfo").map(Self)
    }

    /// Since this was last asked.
    pub fn has_changed(&self) -> bool {
        poll(&mut [PollFd::new(&self.0, PollFlags::PRI)], Some(&Timespec::default())) == Ok(1)
    }
}
