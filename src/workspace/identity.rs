//! Which file a name leads to, and whether that has changed.

use rustix::fs::{FileType, Statx};
use serde::{Deserialize, Serialize};
use std::time::{Duration, UNIX_EPOCH};

/// Tells a file from any other, even one that later gets its inode number, where files have a birth time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Identity {
    pub device: (u32, u32),
    inode: u64,
    born: (i64, u32),
    format: u16,
}

/// The longest that a file system's clock stands still.
const COARSEST_TICK: Duration = Duration::from_secs(3);

/// A file as it is now. Unlike its modification time, its change time cannot be set back.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fingerprint {
    identity: Identity,
    changed: (i64, u32),
    modified: (i64, u32),
    size: u64,
}

impl Fingerprint {
    pub fn of(status: &Statx) -> Self {
        Self {
            identity: Identity::of(status),
            changed: (status.stx_ctime.tv_sec, status.stx_ctime.tv_nsec),
            modified: (status.stx_mtime.tv_sec, status.stx_mtime.tv_nsec),
            size: status.stx_size,
        }
    }

    /// Whether any further write is sure to give the file another.
    pub fn is_settled(&self) -> bool {
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64;
        let tick = if self.changed.1 == 0 || self.modified.1 == 0 { COARSEST_TICK.as_secs() } else { 1 };
        [self.changed.0, self.modified.0].iter().all(|time| now.abs_diff(*time) > tick)
    }

    pub fn has_same_content(&self, other: &Self) -> bool {
        (self.identity, self.modified, self.size) == (other.identity, other.modified, other.size)
    }
}

impl Identity {
    pub fn of(status: &Statx) -> Self {
        Self {
            device: (status.stx_dev_major, status.stx_dev_minor),
            inode: status.stx_ino,
            born: (status.stx_btime.tv_sec, status.stx_btime.tv_nsec),
            format: status.stx_mode & 0o170000,
        }
    }

    /// Whether it is the same file after a reboot, which may number the devices anew.
    pub fn outlasts(self, earlier: Self) -> bool {
        self == Self { device: self.device, ..earlier }
    }

    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.format.into())
    }
}
