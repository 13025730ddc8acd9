//! Reports which entries of some folders have changed.

use super::file_ref::FileRef;
use super::inotify::{WatchId, Watches};
use rustix::io::Result;
use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::ops::ControlFlow;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub struct Watcher {
    watches: Watches,
    watched: HashMap<WatchId, PathBuf>,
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
        Ok(Self { watches: Watches::new()?, watched: HashMap::new() })
    }

    /// Whether it should be given no more folders.
    pub fn is_full(&self) -> bool {
        self.watched.len() >= self.watches.limit
    }

    /// Watches the entries of `folder`, but not what is beneath them. Its events are reported under `path`.
    pub fn add(&mut self, folder: &FileRef, path: &Path) -> Result<()> {
        self.watched.insert(self.watches.add_edits(folder)?, path.into());
        Ok(())
    }

    /// Until there is an event, `timeout` has passed, or a signal has come.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<()> {
        self.watches.wait(timeout)
    }

    /// The events so far, for about `max_paths` paths at most. It does not wait.
    pub fn read(&mut self, max_paths: usize) -> WatchBatch {
        let mut events = BTreeMap::<PathBuf, WatchEvent>::new();
        let has_overflowed = self.watches.read(|watch, name, change| {
            if change.has_ended {
                self.watched.remove(&watch);
            }
            if let Some(folder) = self.watched.get(&watch).filter(|_| !name.is_empty()) {
                let merged = events.entry(folder.join(OsStr::from_bytes(name))).or_default();
                merged.is_new |= change.is_new;
                merged.is_folder |= change.is_folder;
            }
            if events.len() >= max_paths { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        WatchBatch { events, has_overflowed }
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
