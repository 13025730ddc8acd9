//! Keeps the guest's cache true to the host.
//!
//! The guest may keep a name, attributes, a listing or content for long if any change to it would raise an event. On
//! each event the server compares the host's file with what the guest was told, and init fetches the differences as
//! hints. Whatever could change with no event is kept only for a short time.

mod hints;
mod inbox;
mod lifetimes;
mod lock_names;
mod pages;
mod recent;
mod recheck;
mod state;
#[cfg(test)]
mod tests;
mod watches;

pub use inbox::Inbox;
pub use lifetimes::LONG;
pub use state::{CachedNode, Known};

use super::nodes::NodeId;
use hints::Hints;
use sbx_host::fs::{Change, LinkWatchId, WatchId};
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;

/// A folder, and a name in it.
type Entry = (NodeId, Box<[u8]>);

#[derive(Default)]
pub struct GuestCache {
    /// Absent on the portable path, and if the host lets the user have no more watchers.
    pub(super) inbox: Option<Arc<Inbox>>,
    /// A folder that is in two shares has two nodes.
    watched: HashMap<WatchId, Vec<NodeId>>,
    /// The same of the files that are watched for new hard links.
    watched_files: HashMap<LinkWatchId, Vec<NodeId>>,
    /// Those of them to look at again.
    relinked: BTreeSet<NodeId>,
    /// Entries to look at again: a folder, a name in it, and what has happened there.
    changes: VecDeque<(NodeId, Box<[u8]>, Change)>,
    /// Folders to look at again, with all their entries.
    unchecked: BTreeSet<NodeId>,
    /// Files whose pages may be stale with nothing to show for it.
    unsure: BTreeSet<NodeId>,
    /// How far the check of files that raise no events has come.
    swept: NodeId,
    /// How often the guest has freed each name since the events were last taken.
    own_removals: HashMap<Entry, u32>,
    /// No fewer than the names that the guest may remember to be free.
    absent: usize,
    /// Only kept if there is no inbox.
    pub(super) recent: recent::RecentlyTold,
    pub hints: Hints,
}
