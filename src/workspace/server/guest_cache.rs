//! What the guest's kernel has cached of one file, so that a program that gets a lock never reads stale data.
//!
//! FUSE drops no cache when a lock is taken, and virtio-fs cannot be told to. But once a file's attributes have
//! expired, each read asks for them, and the file's pages are dropped if its size or modification time is new.

use sbx_host::fs::{FileTime, Metadata};
use std::time::{Duration, Instant, SystemTime};

/// How long the guest may trust what it was told. virtio-fs cannot tell it of a change.
pub const VALID_SECONDS: u64 = 1;
/// The guest starts counting only when it gets to our reply.
const CACHE_LIFETIME: Duration = Duration::from_millis(VALID_SECONDS * 1000 + 500);
/// Two writes this close together may leave the same modification time, on the coarsest file system and on most.
const COARSEST_TICK: Duration = Duration::from_secs(3);
const USUAL_TICK: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct GuestCache {
    /// As the guest was last told.
    modified: FileTime,
    size: u64,
    /// Until then, the guest may go on without asking again.
    expires: Option<Instant>,
    /// Someone else was writing as the guest was told, so the time may hide a later write.
    was_racy: bool,
    own_write: Option<Instant>,
    /// The guest is to ask every time.
    is_uncacheable: bool,
    pages: Pages,
    /// Nanoseconds that are added to the modification time, so that the guest takes it for a new one.
    skew: u16,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Pages {
    /// Any change on the host would show in the modification time.
    #[default]
    Dated,
    Doubtful,
    ToBeDropped,
}

fn is_modified_within(metadata: &Metadata, tick: Duration) -> bool {
    let now = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    let FileTime { seconds, nanoseconds } = metadata.modified;
    u64::try_from(seconds).is_ok_and(|seconds| now.abs_diff(Duration::new(seconds, nanoseconds)) < tick)
}

impl GuestCache {
    /// Notes that the guest is being given `status`. Returns for how many seconds it may keep that, and the
    /// nanoseconds of the modification time to give it.
    pub fn tell(&mut self, metadata: &Metadata) -> (u64, u32) {
        if self.modified != metadata.modified {
            self.skew = 0;
        }
        self.modified = metadata.modified;
        self.size = metadata.size;
        if self.pages == Pages::ToBeDropped {
            self.skew = self.skew % 999 + 1;
            self.pages = Pages::Dated;
        }
        if is_modified_within(metadata, COARSEST_TICK) {
            self.pages = Pages::Doubtful;
        }
        let is_own_write = self.own_write.is_some_and(|time| time.elapsed() < USUAL_TICK);
        self.was_racy = !is_own_write && is_modified_within(metadata, USUAL_TICK);
        self.expires = (!self.is_uncacheable).then(|| Instant::now() + CACHE_LIFETIME);
        let seconds = if self.is_uncacheable { 0 } else { VALID_SECONDS };
        (seconds, (self.modified.nanoseconds + u32::from(self.skew)) % 1_000_000_000)
    }

    pub fn stop_caching(&mut self) {
        self.is_uncacheable = true;
    }

    /// The guest forgets a file's size and times when it writes to it.
    pub fn note_write(&mut self) {
        self.expires = None;
        self.own_write = Some(Instant::now());
    }

    /// The guest takes the times in the reply to a `SETATTR` for its own doing, and keeps its pages.
    pub fn note_setattr(&mut self) {
        self.pages = if self.is_uncacheable { Pages::ToBeDropped } else { Pages::Doubtful };
    }

    /// The guest's clock stood still, so what it was told before the pause counts from now.
    pub fn note_resume(&mut self) {
        if !self.is_uncacheable {
            self.expires = Some(Instant::now() + CACHE_LIFETIME);
            self.pages = Pages::Doubtful;
        }
    }

    pub fn note_lock(&mut self) {
        if self.pages == Pages::Doubtful {
            self.pages = Pages::ToBeDropped;
        }
    }

    fn is_trusted(&self) -> bool {
        self.expires.is_some_and(|time| Instant::now() < time)
    }

    pub fn has_stale_size(&self, now: &Metadata) -> bool {
        self.is_trusted() && self.size != now.size
    }

    /// Whether the guest could read something other than the file's content, without asking first.
    pub fn is_stale(&self, now: &Metadata) -> bool {
        let may_differ = self.was_racy || self.modified != now.modified;
        self.has_stale_size(now) || (self.is_trusted() && may_differ && self.size > 0)
    }
}
