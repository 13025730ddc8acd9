//! The events that let a guest keep its cache. They must be in the queue as soon as the change is made, and reach a
//! confined process. Only Linux has such events.

use super::FileRef;
use rustix::io::Result;
use std::fs::File;
use std::ops::ControlFlow;
use std::time::Duration;

/// A folder has one, however often it is added.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WatchId(pub i32);

/// Stands for a file. Two have the same only by a rare chance.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LinkWatchId(pub u64);

/// What has happened to an entry, or to the watched file or folder itself.
#[derive(Clone, Copy, Debug, Default)]
pub struct Change {
    /// Something was made under this name, or moved there.
    pub is_new: bool,
    /// Anything but an open.
    pub is_edit: bool,
    pub is_folder: bool,
    pub is_opened: bool,
    /// How often it was closed after being open for writing.
    pub write_closes: u32,
    /// How often it was deleted or moved away.
    pub removals: u32,
    /// The watch is no more.
    pub has_ended: bool,
}

impl Change {
    pub fn merge(&mut self, later: Self) {
        self.is_new |= later.is_new;
        self.is_edit |= later.is_edit;
        self.is_folder |= later.is_folder;
        self.is_opened |= later.is_opened;
        self.write_closes = self.write_closes.saturating_add(later.write_closes);
        self.removals = self.removals.saturating_add(later.removals);
        self.has_ended |= later.has_ended;
    }
}

pub type OnChange<'a> = &'a mut dyn FnMut(WatchId, &[u8], Change) -> ControlFlow<()>;

pub trait FileEvents: Send + Sync {
    /// How many folders it should be given.
    fn folder_limit(&self) -> usize;

    /// Watches the entries of `folder`, but not what is beneath them, for edits, opens and closes. A write through a
    /// mapping raises no other event.
    fn watch_folder(&self, folder: &FileRef) -> Result<WatchId>;

    fn watch_writes(&self, file: &File) -> Result<WatchId>;

    fn unwatch(&self, watch: WatchId);

    /// Until a folder or a written file has an event, `timeout` has passed, or a signal has come.
    fn wait(&self, timeout: Duration) -> Result<()>;

    /// Hands over those events, without waiting. The name is empty for one about the watched thing itself. A few more
    /// may follow a `Break`. Returns whether any were lost.
    fn read(&self, each: OnChange<'_>) -> bool;

    /// How many files it should be given to watch for links. That may be none.
    fn link_limit(&self) -> usize;

    /// Watches for a new hard link, which the file's folder has no event for. A change of mode or times raises it too.
    fn watch_links(&self, file: &File) -> Result<LinkWatchId>;

    /// A watch also ends when its file is deleted.
    fn unwatch_links(&self, file: &File);

    /// Hands over those events, without waiting. Returns whether any were lost.
    fn read_links(&self, each: &mut dyn FnMut(LinkWatchId)) -> bool;

    /// Since this was last asked. A mount hides a folder, or shows it again, with no event in that folder.
    fn have_mounts_changed(&self) -> bool;
}
