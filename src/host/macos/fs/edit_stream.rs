//! The events of a [`crate::fs::Watcher`], from FSEvents. That reports whole trees, by their real paths.

use super::core_services::{Stream, flag};
use super::current_path;
use crate::fs::{FileRef, RawEvent};
use rustix::io::{Errno, Result};
use sbx_base::sync::lock;
use std::collections::{HashMap, VecDeque};
use std::ffi::OsStr;
use std::ops::ControlFlow;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

const MAX_FOLDERS: usize = 200_000;
/// More than this count as lost.
const MAX_QUEUED: usize = 100_000;

#[derive(Default)]
struct Queue {
    /// The path under which each folder was added, by its real one.
    watched: HashMap<PathBuf, PathBuf>,
    events: VecDeque<RawEvent>,
    has_overflowed: bool,
}

impl Queue {
    fn push(&mut self, path: &Path, flags: u32) {
        self.has_overflowed |= flags & (flag::MUST_SCAN_SUBDIRS | flag::MOUNT | flag::UNMOUNT) != 0;
        let folder = path.parent().and_then(|parent| self.watched.get(parent));
        let Some((folder, name)) = folder.zip(path.file_name()) else { return };
        if self.events.len() >= MAX_QUEUED {
            self.has_overflowed = true;
            return;
        }
        self.events.push_back(RawEvent {
            path: folder.join(name),
            may_be_new: flags & (flag::ITEM_CREATED | flag::ITEM_RENAMED | flag::ITEM_CLONED) != 0,
            is_folder: flags & flag::ITEM_IS_DIR != 0,
        });
    }
}

pub struct EditStream {
    queue: Arc<(Mutex<Queue>, Condvar)>,
    /// Absent if there is no root.
    _stream: Option<Stream>,
}

impl EditStream {
    pub fn new(roots: &[&Path]) -> Result<Self> {
        let queue = Arc::<(Mutex<Queue>, Condvar)>::default();
        let filled = queue.clone();
        let handler = Box::new(move |path: &[u8], flags| {
            lock(&filled.0).push(Path::new(OsStr::from_bytes(path)), flags);
            filled.1.notify_all();
        });
        let stream = if roots.is_empty() { None } else { Some(Stream::start(roots, handler).ok_or(Errno::IO)?) };
        Ok(Self { queue, _stream: stream })
    }

    pub fn is_full(&self) -> bool {
        lock(&self.queue.0).watched.len() >= MAX_FOLDERS
    }

    pub fn add(&mut self, folder: &FileRef, path: &Path) -> Result<()> {
        let real = current_path(folder.try_clone()?.into_folder()?).ok_or(Errno::NOENT)?;
        lock(&self.queue.0).watched.insert(real, path.into());
        Ok(())
    }

    pub fn wait(&self, timeout: Option<Duration>) -> Result<()> {
        let (queue, has_changed) = &*self.queue;
        let is_empty = |queue: &mut Queue| queue.events.is_empty() && !queue.has_overflowed;
        match timeout {
            Some(timeout) => drop(has_changed.wait_timeout_while(lock(queue), timeout, is_empty)),
            None => drop(has_changed.wait_while(lock(queue), is_empty)),
        }
        Ok(())
    }

    /// Returns whether any were lost.
    pub(crate) fn read(&mut self, mut each: impl FnMut(RawEvent) -> ControlFlow<()>) -> bool {
        let mut queue = lock(&self.queue.0);
        while queue.events.pop_front().is_some_and(|event| each(event).is_continue()) {}
        std::mem::take(&mut queue.has_overflowed)
    }
}
