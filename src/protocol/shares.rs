//! Init's calls to the file server. Each is an `ioctl` on the root of the shares, so any transport carries it.
//!
//! The guest's kernel tells the file server of no open, close or lock, and cannot be told of a change. These calls make
//! up for that.

use crate::lock_table::{Family, Kind, Span};
use serde::{Deserialize, Serialize};

/// A call is JSON, filled up with spaces to this size. Its answer overwrites it, and the result is the answer's length.
pub const CALL_SIZE: usize = 4096;
/// `_IOWR('s', 1, [u8; CALL_SIZE])`, which is the same on x86-64 and arm64.
pub const CALL_IOCTL: u32 = 3 << 30 | (CALL_SIZE as u32) << 16 | (b's' as u32) << 8 | 1;
/// So many nodes fit in one call.
pub const MAX_CLOSED: usize = 180;
/// Under this group id, init asks about a stale name or node. The reply has the kernel drop what it has cached of that.
pub const REFRESH_GROUP: u32 = 0x7fff_fe00;

/// A megabyte of data, and room for the headers. Each FUSE message starts with its length, in four bytes.
pub const MAX_FUSE_MESSAGE: usize = (1 << 20) + 4096;
pub const REQUEST_HEADER: usize = 40;

/// All FUSE requests have one but `FORGET` and `BATCH_FORGET`.
pub fn has_reply(request: &[u8]) -> bool {
    !matches!(request.get(4..8), Some([2 | 42, 0, 0, 0]))
}

/// The number by which the guest's kernel and the file server know a file.
pub type NodeId = u64;

#[derive(Debug, Serialize, Deserialize)]
pub enum Call {
    /// Asks for all that is stale by now.
    Sync,
    /// Each of these was open for writing, and has been closed.
    Closed(Vec<NodeId>),
    /// Returns once all that was closed is recorded, and applied if it was held and is harmless.
    Settle,
    /// Has the host's file locked at least this strongly. `EAGAIN` if someone outside the guest is in the way.
    Lock(LockTarget, Span, Kind),
    /// Has it locked at most this strongly.
    Unlock(LockTarget, Span, Option<Kind>),
    /// Asks who outside the guest is in the way of a record lock.
    TestLock(NodeId, Span, Kind),
}

/// A file's locks of one family.
pub type LockTarget = (NodeId, Family);

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Answer {
    pub hints: Vec<CacheHint>,
    /// Whether a [`Call::Sync`] would have hints to give.
    pub has_more: bool,
    pub conflict: Option<(Span, Kind)>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum CacheHint {
    /// What this name in this folder leads to is stale, or that it leads to nothing.
    Name(NodeId, Box<[u8]>),
    /// Its attributes are stale, or its content or listing.
    Node(NodeId),
    /// The entries of this folder are being looked up one by one, and to list it would be quicker.
    Prefetch(NodeId),
}

impl CacheHint {
    /// The most that it takes of an answer.
    pub fn max_size(&self) -> usize {
        40 + if let Self::Name(_, name) = self { 4 * name.len() } else { 0 }
    }
}
