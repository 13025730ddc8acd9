//! The file server's events, and their way into its process, which could not open the queues itself.

use super::inotify::{MountTable, Watches};
use super::link_watches::LinkWatches;
use crate::confine::{Launch, Passed};
use crate::fs::{FileEvents, FileRef, LinkWatchId, OnChange, WatchId};
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::time::Duration;

pub struct EventQueues {
    watches: Watches,
    /// Absent if the host has none to give.
    links: Option<LinkWatches>,
    mounts: MountTable,
}

/// Each queue has its limit with it.
#[derive(Serialize, Deserialize)]
pub struct PassedQueues {
    watches: (Passed, usize),
    links: Option<(Passed, usize)>,
    mounts: Passed,
}

impl EventQueues {
    /// `None` on the portable path, and if the user has too many watchers already.
    pub fn open() -> Option<Self> {
        if crate::is_portable() {
            return None;
        }
        let opened = Watches::new().map_err(std::io::Error::from).and_then(|it| Ok((it, MountTable::open()?)));
        let (watches, mounts) = opened
            .inspect_err(|error| tracing::warn!(%error, "cannot watch the shares, so the guest caches little of them"))
            .ok()?;
        let links = LinkWatches::new().inspect_err(
            |error| tracing::warn!(%error, "cannot watch for hard links, so the guest often asks about files"),
        );
        Some(Self { watches, links: links.ok(), mounts })
    }

    /// With room for so many folders, and so many files.
    pub fn limited_to(mut self, limit: usize) -> Self {
        self.watches.limit = limit;
        self.links.iter_mut().for_each(|links| links.limit = limit);
        self
    }

    /// How many files the kernel is watching for links.
    pub fn count_link_watches(&self) -> std::io::Result<usize> {
        self.links.as_ref().map_or(Ok(0), LinkWatches::count)
    }

    pub fn pass(self, launch: &mut Launch) -> PassedQueues {
        PassedQueues {
            watches: (launch.pass(self.watches.queue), self.watches.limit),
            links: self.links.map(|links| (launch.pass(links.queue), links.limit)),
            mounts: launch.pass(self.mounts.0),
        }
    }
}

impl PassedQueues {
    pub fn take(self) -> EventQueues {
        EventQueues {
            watches: Watches { queue: self.watches.0.take(), limit: self.watches.1 },
            links: self.links.map(|(queue, limit)| LinkWatches { queue: queue.take(), limit }),
            mounts: MountTable(self.mounts.take()),
        }
    }
}

impl FileEvents for EventQueues {
    fn folder_limit(&self) -> usize {
        self.watches.limit
    }

    fn watch_folder(&self, folder: &FileRef) -> Result<WatchId> {
        self.watches.add_edits_and_opens(folder)
    }

    fn watch_writes(&self, file: &File) -> Result<WatchId> {
        self.watches.add_writes(file)
    }

    fn unwatch(&self, watch: WatchId) {
        self.watches.remove(watch);
    }

    fn wait(&self, timeout: Duration) -> Result<()> {
        self.watches.wait(Some(timeout))
    }

    fn read(&self, each: OnChange<'_>) -> bool {
        self.watches.read(each)
    }

    fn link_limit(&self) -> usize {
        self.links.as_ref().map_or(0, |links| links.limit)
    }

    fn watch_links(&self, file: &File) -> Result<LinkWatchId> {
        self.links.as_ref().ok_or(Errno::NOTSUP)?.add(file)
    }

    fn unwatch_links(&self, file: &File) {
        self.links.iter().for_each(|links| links.remove(file));
    }

    fn read_links(&self, each: &mut dyn FnMut(LinkWatchId)) -> bool {
        self.links.as_ref().is_some_and(|links| links.read(each))
    }

    fn have_mounts_changed(&self) -> bool {
        self.mounts.has_changed()
    }
}
