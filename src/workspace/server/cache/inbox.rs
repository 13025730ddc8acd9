//! Collects the host's events, also while the server is busy with a request.

use sbx_base::sync::lock;
use sbx_host::fs::{Change, FileEvents, LinkWatchId, WatchId};
use std::collections::{HashMap, HashSet};
use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};

/// More entries than this count as an overflow.
const MAX_ENTRIES: usize = 100_000;

pub struct Inbox {
    pub source: Arc<dyn FileEvents>,
    events: Mutex<Events>,
}

#[derive(Default)]
pub(super) struct Events {
    pub by_entry: HashMap<(WatchId, Box<[u8]>), Change>,
    /// Files that may have a new hard link.
    pub relinked: HashSet<LinkWatchId>,
    pub has_overflowed: bool,
}

impl Inbox {
    pub fn new(source: Arc<dyn FileEvents>) -> Self {
        Self { source, events: Mutex::default() }
    }

    /// Empties the kernel's queues. Returns whether anything was edited.
    pub fn collect(&self) -> bool {
        self.collect_links() | self.collect_entries()
    }

    fn collect_links(&self) -> bool {
        let Events { relinked, has_overflowed, .. } = &mut *lock(&self.events);
        let before = relinked.len();
        *has_overflowed |= self.source.read_links(&mut |file| _ = relinked.insert(file));
        relinked.len() > before
    }

    fn collect_entries(&self) -> bool {
        let Events { by_entry, has_overflowed, .. } = &mut *lock(&self.events);
        let mut has_edit = false;
        let has_lost_some = self.source.read(&mut |watch, name, change| {
            has_edit |= change.is_edit && !name.is_empty();
            if change.is_edit || !change.is_folder {
                by_entry.entry((watch, name.into())).or_default().merge(change);
            }
            if by_entry.len() < MAX_ENTRIES { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        let is_full = by_entry.len() >= MAX_ENTRIES;
        if is_full {
            by_entry.retain(|_, change| change.has_ended);
        }
        *has_overflowed |= has_lost_some || is_full;
        has_edit || *has_overflowed
    }

    /// How often this entry was deleted or moved away, by the events that are yet to be taken.
    pub(super) fn removals(&self, watch: WatchId, name: &[u8]) -> u32 {
        self.collect_entries();
        lock(&self.events).by_entry.get(&(watch, name.into())).map_or(0, |change| change.removals)
    }

    pub(super) fn take(&self) -> Events {
        self.collect();
        std::mem::take(&mut lock(&self.events))
    }
}
