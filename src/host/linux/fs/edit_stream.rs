//! The events of a [`crate::fs::Watcher`], from inotify.

use super::inotify::Watches;
use crate::fs::{FileRef, RawEvent, WatchId};
use rustix::io::Result;
use std::collections::HashMap;
use std::ffi::OsStr;
use std::ops::ControlFlow;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub struct EditStream {
    watches: Watches,
    watched: HashMap<WatchId, PathBuf>,
}

impl EditStream {
    /// Each folder has a watch of its own, so the roots need none.
    pub fn new(_roots: &[&Path]) -> Result<Self> {
        Ok(Self { watches: Watches::new()?, watched: HashMap::new() })
    }

    pub fn is_full(&self) -> bool {
        self.watched.len() >= self.watches.limit
    }

    pub fn add(&mut self, folder: &FileRef, path: &Path) -> Result<()> {
        let watch = self.watches.add_edits(folder.lasting_path().as_ref().map_or(path, Path::new))?;
        self.watched.insert(watch, path.into());
        Ok(())
    }

    pub fn wait(&self, timeout: Option<Duration>) -> Result<()> {
        self.watches.wait(timeout)
    }

    /// Returns whether any were lost.
    pub(crate) fn read(&mut self, mut each: impl FnMut(RawEvent) -> ControlFlow<()>) -> bool {
        self.watches.read(|watch, name, change| {
            if change.has_ended {
                self.watched.remove(&watch);
            }
            let Some(folder) = self.watched.get(&watch).filter(|_| !name.is_empty()) else {
                return ControlFlow::Continue(());
            };
            // The portable path is told no more than FSEvents would tell.
            let may_be_new = change.is_new || (crate::is_portable() && change.removals > 0);
            each(RawEvent { path: folder.join(OsStr::from_bytes(name)), may_be_new, is_folder: change.is_folder })
        })
    }
}
