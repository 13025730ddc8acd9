//! Tells one file from another, and whether a file has changed, by metadata alone.

use rustix::fs::FileType;
use sbx_host::fs::{DeviceId, FileTime, Metadata};
use serde::{Deserialize, Serialize};
use std::time::{Duration, UNIX_EPOCH};

/// Tells a file from any other, even one that later gets its inode number, where files have a birth time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Identity {
    pub device: DeviceId,
    inode: u64,
    born: (i64, u32),
    format: u16,
}

/// The coarsest resolution of any file system's timestamps.
pub const COARSEST_TICK: Duration = Duration::from_secs(3);

/// A file as it is now. Unlike its modification time, its change time cannot be set back.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fingerprint {
    identity: Identity,
    changed: FileTime,
    modified: FileTime,
    size: u64,
}

impl Fingerprint {
    pub fn of(metadata: &Metadata) -> Self {
        Self {
            identity: Identity::of(metadata),
            changed: metadata.changed,
            modified: metadata.modified,
            size: metadata.size,
        }
    }

    /// Whether the file's times are old enough that any further write is sure to change its fingerprint.
    pub fn is_stable(&self) -> bool {
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64;
        let tick =
            if self.changed.nanoseconds == 0 || self.modified.nanoseconds == 0 { COARSEST_TICK.as_secs() } else { 1 };
        [self.changed.seconds, self.modified.seconds].iter().all(|time| now.abs_diff(*time) > tick)
    }

    pub fn has_same_content(&self, other: &Self) -> bool {
        (self.identity, self.modified, self.size) == (other.identity, other.modified, other.size)
    }
}

impl Identity {
    pub fn of(metadata: &Metadata) -> Self {
        let born = metadata.born.unwrap_or_default();
        Self {
            device: metadata.device,
            inode: metadata.inode,
            born: (born.seconds, born.nanoseconds),
            format: metadata.mode & 0o170000,
        }
    }

    /// Whether it is the same file after a reboot, which may number the devices anew.
    pub fn outlasts(self, earlier: Self) -> bool {
        self == Self { device: self.device, ..earlier }
    }

    pub fn kind(&self) -> FileType {
        sbx_host::fs::file_type(self.format)
    }
}
