//! Keeps a lock that is only a name, as made by `mkdir` or `O_EXCL`, from passing to a guest whose cache is behind.
//!
//! Its new holder would read what it guards as it was before the host's turn. So a name that the host has just freed
//! counts as taken until the guest has caught up, which is as if the host had held it for some milliseconds longer.

use crate::fuse::Name;
use crate::server::Server;
use crate::server::nodes::NodeId;
use rustix::io::{Errno, Result};

impl Server {
    /// To be called before a request that fails if `name` exists.
    pub(in crate::server) fn check_free(&mut self, folder: NodeId, name: Name<'_>) -> Result<()> {
        let Some(watch) = self.watch_of(folder) else { return Ok(()) };
        let entry = (folder, Box::from(name.bytes()));
        let removals = self.cache.inbox.as_ref().map_or(0, |inbox| inbox.removals(watch, name.bytes()));
        if removals <= self.cache.own_removals.get(&entry).copied().unwrap_or(0) && !self.cache.hints.is_freed(&entry) {
            return Ok(());
        }
        // What git's locks guard is never cached, and git does not wait for them.
        if self.overlay.recorder.rules.git_folder_of(self.find(folder)?.path()?).is_some() {
            return Ok(());
        }
        self.follow_host(None);
        if !self.cache.hints.is_freed(&entry) {
            return Ok(());
        }
        self.ring();
        Err(Errno::EXIST)
    }

    /// Notes that the guest's own request has freed a name.
    pub(in crate::server) fn note_own_removal(&mut self, folder: NodeId, name: Name<'_>) {
        if self.watch_of(folder).is_some() {
            *self.cache.own_removals.entry((folder, name.bytes().into())).or_default() += 1;
        }
    }
}
