//! What the guest may have in its cache, for each node.

use crate::changes::Owner;
use crate::identity::{COARSEST_TICK, Fingerprint};
use crate::server::nodes::NodeId;
use sbx_host::fs::{FileTime, LinkWatchId, Metadata, WatchId};
use std::collections::{HashMap, HashSet};
use std::time::{Duration, SystemTime};

/// Two writes this close together may leave the same times, on most file systems.
const USUAL_TICK: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq)]
pub struct Attributes {
    fingerprint: Fingerprint,
    pub modified: FileTime,
    mode: u16,
    links: u32,
}

impl Attributes {
    pub fn of(metadata: &Metadata) -> Self {
        let Metadata { modified, mode, links, .. } = *metadata;
        Self { fingerprint: Fingerprint::of(metadata), modified, mode, links }
    }
}

pub fn is_changed_within(metadata: &Metadata, time: Duration) -> bool {
    let now = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    let FileTime { seconds, nanoseconds } = metadata.changed;
    u64::try_from(seconds).is_ok_and(|seconds| now.abs_diff(Duration::new(seconds, nanoseconds)) < time)
}

/// Whether a further write could leave its times as they are.
pub fn is_racy(metadata: &Metadata) -> bool {
    let is_coarse = metadata.changed.nanoseconds.is_multiple_of(10_000_000);
    is_changed_within(metadata, if is_coarse { COARSEST_TICK } else { USUAL_TICK })
}

/// What the guest has of a file's content or a folder's listing. Each is worse than the one before.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pages {
    #[default]
    None,
    /// Any later change would show in the times.
    Dated,
    /// They are from just after a change, so another might not.
    Racy,
    /// Someone on the host was writing.
    Suspect,
    /// The file has changed, and its modification time does not show it.
    Stale,
}

#[derive(Default)]
pub struct CachedNode {
    /// As the server last saw them, and as the guest has them unless a hint is on its way.
    pub(super) attributes: Option<Attributes>,
    pub(super) owner: Option<Owner>,
    /// Whether the guest was allowed to keep them for long.
    pub(super) is_lasting: bool,
    /// Whether the guest is to ask every time.
    pub(super) is_uncacheable: bool,
    /// Whether the last change was the guest's.
    pub(super) is_own_change: bool,
    pub(super) has_host_writer: bool,
    /// How many events of a close after writing are the server's own.
    pub own_closes: u32,
    pub(super) pages: Pages,
    /// Nanoseconds that are added to the modification time, so that the guest takes it for a new one.
    pub(super) skew: u16,
    pub link_watch: Option<LinkWatchId>,
    /// Absent until the guest has looked inside.
    pub folder: Option<Box<CachedFolder>>,
}

impl CachedNode {
    /// Of a folder.
    pub fn watch(&self) -> Option<WatchId> {
        self.folder.as_ref()?.watch
    }

    pub(super) fn move_skew(&mut self) {
        self.skew = self.skew % 999 + 1;
    }
}

/// What the guest knows of a name.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Known {
    Node {
        node: NodeId,
        is_lasting: bool,
    },
    Absent,
    /// Only that it is in the listing.
    Listed,
}

#[derive(Default)]
pub struct CachedFolder {
    pub is_local: bool,
    pub watch: Option<WatchId>,
    /// Only kept while it is watched.
    pub(super) names: HashMap<Box<[u8]>, Known>,
    /// How many of those are absent.
    pub(super) absent: usize,
    /// What the listing left out. A commit can show such a file, with no event here.
    pub(super) hidden: HashSet<Box<[u8]>>,
    /// Whether the last listing has come to its end, so that `names` has all of it.
    pub(super) is_listed_whole: bool,
    pub(super) was_ever_listed: bool,
    pub(super) lookups: u64,
}

impl CachedFolder {
    pub fn set(&mut self, name: &[u8], known: Option<Known>) -> Option<Known> {
        let known = known.filter(|_| self.watch.is_some());
        let old = match (self.names.get_mut(name), known) {
            (Some(slot), Some(known)) => Some(std::mem::replace(slot, known)),
            (None, Some(known)) => self.names.insert(name.into(), known),
            (_, None) => self.names.remove(name),
        };
        self.absent = self.absent + usize::from(known == Some(Known::Absent)) - usize::from(old == Some(Known::Absent));
        old
    }

    pub fn absent_names(&self) -> impl Iterator<Item = &[u8]> {
        self.names.iter().filter(|(_, known)| **known == Known::Absent).map(|(name, _)| &**name)
    }
}

impl CachedNode {
    /// Notes that the guest has forgotten the node `child`, which had this name here.
    pub fn note_forgotten(&mut self, name: &[u8], child: NodeId) {
        let Some(folder) = &mut self.folder else { return };
        if matches!(folder.names.get(name), Some(Known::Node { node, .. }) if *node == child) {
            folder.set(name, (self.pages != Pages::None).then_some(Known::Listed));
        }
    }
}
