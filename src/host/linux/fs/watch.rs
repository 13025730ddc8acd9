//! Reports which entries of some folders have changed.

use super::file_ref::FileRef;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::{Errno, Result};
use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// The user's editor needs watches too, from the same allowance. So this takes at most a quarter, and this many.
const MAX_WATCHES: usize = 30_000;

pub struct Watcher {
    inotify: OwnedFd,
    watched: HashMap<i32, PathBuf>,
    limit: usize,
}

/// All that has happened to one path. It is a reason to look there, and does not say what is there now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WatchEvent {
    /// Something was made there, or moved there.
    pub is_new: bool,
    pub is_folder: bool,
}

#[derive(Default)]
pub struct WatchBatch {
    pub events: BTreeMap<PathBuf, WatchEvent>,
    /// Some events were lost, so anything may have changed.
    pub has_overflowed: bool,
}

impl Watcher {
    /// Fails if the user has too many watchers already.
    pub fn new() -> Result<Self> {
        let allowance = std::fs::read_to_string("/proc/sys/fs/inotify/max_user_watches").unwrap_or_default();
        let limit = MAX_WATCHES.min(allowance.trim().parse().unwrap_or(0) / 4);
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        Ok(Self { inotify, watched: HashMap::new(), limit })
    }

    /// Whether it should be given no more folders.
    pub fn is_full(&self) -> bool {
        self.watched.len() >= self.limit
    }

    /// Watches the entries of `folder`, but not what is beneath them. Its events are reported under `path`.
    pub fn add(&mut self, folder: &FileRef, path: &Path) -> Result<()> {
        let events = WatchFlags::CREATE
            | WatchFlags::DELETE
            | WatchFlags::MOVE
            | WatchFlags::MODIFY
            | WatchFlags::ATTRIB
            | WatchFlags::ONLYDIR;
        let number = inotify::add_watch(&self.inotify, folder.path(), events)?;
        self.watched.insert(number, path.into());
        Ok(())
    }

    /// Until there is an event, `timeout` has passed, or a signal has come.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<()> {
        let timeout = timeout.map(Timespec::try_from).transpose().map_err(|_| Errno::INVAL)?;
        match poll(&mut [PollFd::new(&self.inotify, PollFlags::IN)], timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// The events so far, for about `max_paths` paths at most. It does not wait.
    pub fn read(&mut self, max_paths: usize) -> WatchBatch {
        let mut batch = WatchBatch::default();
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let mut reader = inotify::Reader::new(&self.inotify, &mut buffer);
        // The error is `AGAIN`, once all are read.
        while let Ok(event) = reader.next() {
            let flags = event.events();
            batch.has_overflowed |= flags.contains(ReadFlags::QUEUE_OVERFLOW);
            if flags.contains(ReadFlags::IGNORED) {
                self.watched.remove(&event.wd());
            }
            if let Some((folder, name)) = self.watched.get(&event.wd()).zip(event.file_name()) {
                let merged = batch.events.entry(folder.join(OsStr::from_bytes(name.to_bytes()))).or_default();
                merged.is_new |= flags.intersects(ReadFlags::CREATE | ReadFlags::MOVED_TO);
                merged.is_folder |= flags.contains(ReadFlags::ISDIR);
            }
            // What is in the buffer has left the kernel's queue, and would be lost.
            if batch.events.len() >= max_paths && reader.is_buffer_empty() {
                break;
            }
        }
        batch
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs::{self, File};

    fn watch(folder: &Path) -> Watcher {
        let mut watcher = Watcher::new().unwrap();
        watcher.add(&FileRef::of_open(File::open(folder).unwrap()).unwrap(), Path::new("/top")).unwrap();
        watcher
    }

    #[test]
    fn an_event_says_whether_its_path_is_new_or_a_folder() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("old"), "").unwrap();
        let mut watcher = watch(folder.path());
        fs::write(folder.path().join("old"), "edited").unwrap();
        fs::create_dir(folder.path().join("sub")).unwrap();
        let expected = [
            ("/top/old".into(), WatchEvent { is_new: false, is_folder: false }),
            ("/top/sub".into(), WatchEvent { is_new: true, is_folder: true }),
        ];
        assert_eq!(watcher.read(10).events, BTreeMap::from(expected));
    }

    #[test]
    fn events_past_the_limit_are_not_lost() {
        let folder = tempfile::tempdir().unwrap();
        let mut watcher = watch(folder.path());
        for number in 0..1000 {
            fs::create_dir(folder.path().join(number.to_string())).unwrap();
        }
        let counts = Vec::from_iter((0..5).map(|_| watcher.read(2).events.len()));
        assert!(counts[0] < 1000);
        assert_eq!(counts.iter().sum::<usize>(), 1000);
    }
}
