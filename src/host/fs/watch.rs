//! Reports which entries of some folders have changed.

use super::file_ref::FileRef;
use super::os::EditStream;
use rustix::io::Result;
use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub struct Watcher(EditStream);

/// As the system reports it.
pub(crate) struct RawEvent {
    pub path: PathBuf,
    /// Something was made there, or moved there. On macOS that may be long ago, or a move away.
    pub may_be_new: bool,
    pub is_folder: bool,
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
    /// For folders at or beneath `roots`. Fails if the user has too many watchers already.
    pub fn new(roots: &[&Path]) -> Result<Self> {
        EditStream::new(roots).map(Self)
    }

    /// Whether it should be given no more folders.
    pub fn is_full(&self) -> bool {
        self.0.is_full()
    }

    /// Watches the entries of `folder`, which is at `path`, but not what is beneath them.
    pub fn add(&mut self, folder: &FileRef, path: &Path) -> Result<()> {
        self.0.add(folder, path)
    }

    /// Until there is an event, `timeout` has passed, or a signal has come.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<()> {
        self.0.wait(timeout)
    }

    /// The events so far, for about `max_paths` paths at most. It does not wait.
    pub fn read(&mut self, max_paths: usize) -> WatchBatch {
        let mut events = BTreeMap::<PathBuf, WatchEvent>::new();
        let has_overflowed = self.0.read(|event| {
            // Otherwise a removal would pass for a file that came and went.
            let is_new = event.may_be_new && (!crate::is_portable() || event.path.symlink_metadata().is_ok());
            let merged = events.entry(event.path).or_default();
            merged.is_new |= is_new;
            merged.is_folder |= event.is_folder;
            if events.len() >= max_paths { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        WatchBatch { events, has_overflowed }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs::{self, File};

    fn folder() -> (tempfile::TempDir, PathBuf) {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().canonicalize().unwrap();
        (folder, path)
    }

    fn watch(folder: &Path) -> Watcher {
        let mut watcher = Watcher::new(&[folder]).unwrap();
        watcher.add(&FileRef::of_open(File::open(folder).unwrap()).unwrap(), folder).unwrap();
        watcher
    }

    /// The batches that come until one has `last`.
    fn read_until(watcher: &mut Watcher, max_paths: usize, last: &Path) -> Vec<BTreeMap<PathBuf, WatchEvent>> {
        let start = std::time::Instant::now();
        let mut batches = Vec::<BTreeMap<_, _>>::new();
        while batches.last().is_none_or(|batch| !batch.contains_key(last)) {
            assert!(start.elapsed() < Duration::from_secs(30), "no event for {last:?}");
            watcher.wait(Some(Duration::from_secs(1))).unwrap();
            batches.push(watcher.read(max_paths).events);
        }
        batches
    }

    #[test]
    fn an_event_says_whether_its_path_is_new_or_a_folder() {
        let (_folder, top) = folder();
        fs::write(top.join("old"), "").unwrap();
        let mut watcher = watch(&top);
        fs::remove_file(top.join("old")).unwrap();
        fs::create_dir(top.join("sub")).unwrap();
        let expected = [
            (top.join("old"), WatchEvent { is_new: false, is_folder: false }),
            (top.join("sub"), WatchEvent { is_new: true, is_folder: true }),
        ];
        let events = BTreeMap::from_iter(read_until(&mut watcher, 10, &top.join("sub")).into_iter().flatten());
        assert_eq!(events, BTreeMap::from(expected));
    }

    #[test]
    fn events_past_the_limit_are_not_lost() {
        let (_folder, top) = folder();
        let mut watcher = watch(&top);
        for number in 0..1000 {
            fs::create_dir(top.join(number.to_string())).unwrap();
        }
        let batches = read_until(&mut watcher, 2, &top.join("999"));
        assert!(batches[0].len() < 1000);
        assert_eq!(BTreeMap::from_iter(batches.into_iter().flatten()).len(), 1000);
    }
}
